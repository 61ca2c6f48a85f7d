// A consumer warpgroup: multiplies its 64 rows of each tile, and rounds the results into strips.
#pragma once

#include <initializer_list>

#include "tile_splits.cuh"
#include "tile_storer.cuh"

namespace sglang {

// What a consumer thread needs for a tile besides its operands.
struct RowFactors {
  StepScales scales;
  // Those of its two rows, if the rows are the weights'.
  float2 biases;
  // If not, they and the columns' scales are skipped.
  bool matter;
};

// The rows of an operand in which the calling consumer thread's upper and lower sums lie. Those
// past the `count` rows, or the `count` gate rows, become the last one.
__device__ __forceinline__ int2 rows_of_sums(const Tile& tile, int count, bool gated) {
  const int first = tile.first_row + (threadIdx.x / kWarp - 4) * 16;
  const int upper = min((first >> gated) + int(threadIdx.x % kWarp / 4), count - 1);
  return {upper, gated ? upper + count : min(upper + 8, count - 1)};
}

// Each part of this is a pass of its own over the strips, so that the code that runs is contiguous.
template <Form kForm, typename T, bool kGrouped>
__device__ __forceinline__ void stage_batch(const TileStorer<T, kGrouped>& storer, TileSums& totals,
                                            uint32_t batch, const RowFactors& factors) {
  auto factors_of = [&](int strip, int i) {
    const int column = strip * kStripColumns + i / 4 * 8 + threadIdx.x % 4 * 2;
    const auto both = load<4>(&storer.handover.factors[column].x);
    return float2{both[i % 2 * 2], both[i % 2 * 2 + 1]};
  };
  if (factors.matter) {
    each_strip(totals, batch, [&](int strip, float* sums) {
#pragma unroll
      for (int i = 0; i < kStripColumns / 2; ++i) {
        const float2 column = factors_of(strip, i);
        const float of_row = i / 2 % 2 ? factors.biases.y : factors.biases.x;
        sums[i] = sums[i] * column.x + (kForm == kTokenRows ? column.y : of_row);
      }
    });
  }
  if (kForm == kGatedRows) {
    each_strip(totals, batch, [&](int strip, float* sums) {
#pragma unroll
      for (int j = 0; j < kStripColumns / 4; ++j) {
        const int i = j / 2 * 4 + j % 2;
        sums[j] = fast_silu(sums[i]) * sums[i + 2] * factors_of(strip, i).y;
      }
    });
  }

  // Calls visit(eight sums, the row of their matrices that this lane points at).
  auto each_eight = [&](auto visit) {
    const int warp = threadIdx.x / kWarp % 4, lane = threadIdx.x % kWarp;
    const int line = lane % 8, half = lane / 8 % 2;
    Strip* strip = storer.strips;
    each_strip(totals, batch, [&](int, float* sums) {
#pragma unroll
      for (int i = 0; i < (kForm == kGatedRows ? 1 : 2); ++i) {
        const int eight = 2 * i + lane / 16;
        const int vector = kForm == kTokenRows    ? (16 * warp + 8 * half + line) * 4 + eight
                           : kForm == kWeightRows ? (8 * eight + line) * 8 + 2 * warp + half
                                                  : lane * 4 + warp;
        visit(sums + 8 * i, vector_of(*strip, vector));
      }
      ++strip;
    });
  };
  constexpr bool kTransposed = kForm != kTokenRows;
  if (!kGrouped && storer.residual) {
    each_eight([](float* sums, uint4& row) {
      Vec<T, 8> residuals;
      load_matrices<kTransposed>(residuals.pairs, shared_address(&row));
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[i] += residuals[i];
    });
  }
  each_eight([](const float* sums, uint4& row) {
    store_matrices<kTransposed>(row, Vec<T, 8>::from([&](int i) { return sums[i]; }));
  });
}

// `factors_of(tile)` gives its RowFactors. With `whole_tiles` no narrower instruction is used.
template <typename X, typename T, bool kGrouped, typename Factors>
__device__ __forceinline__ void consume_tiles(GemmMemory& memory, const Tiling& tiling,
                                              const Split& split,
                                              const TileStorer<T, kGrouped>& storer, bool gathered,
                                              bool whole_tiles, Factors factors_of) {
  TileStages stages(memory, tiling);
  Tile tile;
  uint32_t parity = 0, batch = 0;
  do {
    TileSums totals = {};
    STAMP(2);
    stages.await();
    STAMP(3);
    tile = stages.tile();
    for (int* field :
         {&tile.columns, &tile.expert, &tile.row_skip, &tile.column_skip, &tile.is_last}) {
      *field = uniform(*field);
    }
    const RowFactors factors = factors_of(tile);
    TileMultiplier(memory, stages, tile, storer.consumer, tiling.sharing, gathered)
        .multiply<X>(totals, whole_tiles ? tiling.columns : tile.columns, split.steps_of(tile),
                     factors.scales);
    STAMP(4);
    if (split.blocks > 1) add_splits(memory, split, tile, totals);
    STAMP(5);
    batch = 0;
    for (uint32_t left = split.strips_of(tile); left; parity ^= 1) {
      batch = take_batch(left, tiling.staged_strips);
      storer.handover.prepared.wait(parity);
      if (tiling.form == kGatedRows) {
        stage_batch<kGatedRows>(storer, totals, batch, factors);
      } else if (kGrouped || tiling.form == kWeightRows) {
        stage_batch<kWeightRows>(storer, totals, batch, factors);
      } else {
        stage_batch<kTokenRows>(storer, totals, batch, factors);
      }
      if (left || !tile.is_last) storer.handover.staged.arrive();
    }
    STAMP(6);
  } while (!tile.is_last);
  named_sync(1 + storer.consumer, kWarpgroup);
  storer.template store<kWarpgroup>(tile, batch);
  STAMP(7);
}

}  // namespace sglang
