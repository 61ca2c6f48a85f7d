// A consumer warpgroup: multiplies its 64 rows of each tile, and rounds the results into strips.
#pragma once

#include <initializer_list>

#include "../common/tensor_core.cuh"
#include "tile_splits.cuh"

namespace sglang {

// What is applied to a thread's sums besides the columns' factors.
struct RowFactors {
  // If not, those and the biases are skipped.
  bool matter;
  // Those of its two rows, if the rows are the weights'.
  float2 biases;
};

// The rows of an operand in which the calling consumer thread's upper and lower sums lie. Those
// past the `count` rows, or the `count` gate rows, become the last one.
__device__ __forceinline__ int2 rows_of_sums(const Tile& tile, int count, bool gated) {
  const int first = tile.first_row + (threadIdx.x / kWarp - 4) * 16;
  const int upper = min((first >> gated) + int(threadIdx.x % kWarp / 4), count - 1);
  return {upper, gated ? upper + count : min(upper + 8, count - 1)};
}

// Each part of this is a pass of its own over the strips, so that the code that runs is contiguous.
template <Form kForm, typename T, int kSize>
__device__ __forceinline__ void stage_results(float (&totals)[kSize], const ResultPlaces& places,
                                              const RowFactors& factors,
                                              const ResultHandover& handover, bool has_residual,
                                              bool gelu = false, unsigned thread = threadIdx.x) {
  auto factors_of = [&](int strip, int i) {
    const int column = strip * kStripColumns + i / 4 * 8 + thread % 4 * 2;
    const auto both = load<4>(&handover.factors[column].x);
    return float2{both[i % 2 * 2], both[i % 2 * 2 + 1]};
  };
  if (factors.matter) {
    each_strip(totals, places.strips, [&](int strip, float* sums) {
#pragma unroll
      for (int i = 0; i < kStripColumns / 2; ++i) {
        const float2 column = factors_of(strip, i);
        const float of_row = i / 2 % 2 ? factors.biases.y : factors.biases.x;
        sums[i] = sums[i] * column.x + (kForm == kTokenRows ? column.y : of_row);
      }
    });
  }
  if (kForm == kGatedRows) {
    each_strip(totals, places.strips, [&](int strip, float* sums) {
#pragma unroll
      for (int j = 0; j < kStripColumns / 4; ++j) {
        const int i = j / 2 * 4 + j % 2;
        sums[j] = fast_gate(sums[i], gelu) * sums[i + 2] * factors_of(strip, i).y;
      }
    });
  }

  // Calls visit(eight sums, the row of their matrices that this lane points at).
  auto each_eight = [&](auto visit) {
    const int warp = thread / kWarp % 4, lane = thread % kWarp;
    const int line = lane % 8, half = lane / 8 % 2;
    int place = 0;
    each_strip(totals, places.strips, [&](int, float* sums) {
#pragma unroll
      for (int i = 0; i < (kForm == kGatedRows ? 1 : 2); ++i) {
        const int eight = 2 * i + lane / 16;
        const int vector = kForm == kTokenRows    ? (16 * warp + 8 * half + line) * 4 + eight
                           : kForm == kWeightRows ? (8 * eight + line) * 8 + 2 * warp + half
                                                  : lane * 4 + warp;
        visit(sums + 8 * i, places[place].at(vector, kForm == kWeightRows));
      }
      ++place;
    });
  };
  constexpr bool kTransposed = kForm != kTokenRows;
  if (has_residual) {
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

// `job` has what differs between dense and grouped products. It gives each tile's StepScales, and
// takes its results from the sums to the output.
template <typename X, typename Job>
__device__ __forceinline__ void consume_tiles(GemmMemory& memory, const Tiling& tiling,
                                              const Split& split, int consumer, Job job) {
  TileStages stages(memory, tiling);
  const StageReleaser releaser(memory, tiling);
  Tile tile{};
  uint32_t read_parity = 0;
  do {
    float totals[Job::kColumns / 2] = {};
    stages.await();
    if (threadIdx.x % kWarp == 0) tile = stages.tile();  // the lane that releases the stage
    for (int* field : {&tile.first_row, &tile.first_column, &tile.columns, &tile.expert,
                       &tile.row_skip, &tile.column_skip, &tile.is_last}) {
      *field = uniform(*field);
    }
    const StepScales scales = job.start(tile);
    TileMultiplier(memory, stages, tile, consumer, releaser, job.gathers())
        .multiply<X>(totals, job.columns_to_multiply(tile), split.steps_of(tile), scales);
    const ResultPlaces places(memory, tiling, stages, split.strips_of(tile), consumer);
    releaser.release(stages.stage(), !places.borrowed);
    if (places.borrowed) {
      memory.stage_read.arrive_as_warp();
      memory.stage_read.wait(read_parity), read_parity ^= 1;
    }
    if (split.blocks > 1) add_splits(memory, split, tile, totals);
    if (places.strips) job.finish(tile, totals, places);
    releaser.release(stages.stage(), places.borrowed && Job::kStoresAtOnce);
    stages.advance();
  } while (!tile.is_last);
}

}  // namespace sglang
