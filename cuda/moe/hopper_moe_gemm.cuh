// The grouped matrix product of an MoE layer on Hopper.
//
// A tile's rows are an expert's weights, and its columns are one block of pairs. Only the columns
// up to the block's last pair are multiplied, so padding costs next to nothing. The first warpgroup
// has two warps that load and two that store, and the other two warpgroups multiply.
#pragma once
#ifndef STAMP
#define STAMP(i)
#endif

#include "../gemm/tile_consumer.cuh"
#include "../gemm/tile_loader.cuh"

namespace sglang {

// Two warps copy the input's rows for a block of pairs. Eight lanes copy a panel of four rows in
// every 32, and hold the starts of all those rows between them.
template <typename X>
class PairGatherer {
 public:
  // `row_of(column)` is negative for padding. The plan has checked that the starts fit 31 bits.
  template <typename Row>
  __device__ __forceinline__ PairGatherer(const X* input, int64_t stride, int width, Row row_of)
      : input_(input), width_(width) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = row_of(32 * chunk() + first_column() + i);
      starts_[i] = row < 0 ? -1 : row * int(stride / kVector);
    }
  }

  __device__ __forceinline__ void copy(const TileStages& stages, int columns, int step) const {
    const int depth = (8 * step + chunk()) * kVector;
    const auto* from =
        computed_now(reinterpret_cast<const uint4*>(input_ + min(depth, width_ - kVector)));
    uint32_t to =
        shared_address(&stages.columns(first_column()).chunk(first_column() % 8, chunk()));
#pragma unroll 1
    for (int round = 0; 32 * round < columns; ++round, to += 32 * kPanelRowBytes) {
      int starts[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) starts[i] = __shfl_sync(kAllLanes, starts_[i], round, 8);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        // Padding keeps whatever the stage had, since its sums are dropped.
        if (starts[i] >= 0)
          copy_async((to ^ 16 * i) + i * kPanelRowBytes, from + starts[i], depth < width_);
      }
    }
  }

 private:
  static constexpr int kVector = 16 / sizeof(X);
  __device__ __forceinline__ static int chunk() { return threadIdx.x % 8; }
  __device__ __forceinline__ static int first_column() { return threadIdx.x / 8 * 4; }

  const X* input_;
  int width_, starts_[4];
};

// The input has a row for every `pairs_per_row` pairs. If `input` is null, `sorted_input` has a row
// for each slot instead, and TMA loads it. With `sorts_output`, so has `out`. FP8 inputs have a
// scale for each row. If gated, the result is silu(gate) * up * pair_weights[pair].
// The parameters from `form` on are those of Tiling.
template <typename T, typename X, int kSharedBytes>
__global__ void __launch_bounds__((1 + kGemmConsumers) * kWarpgroup, 1)
    hopper_moe_gemm(const __grid_constant__ CUtensorMap weights,
                    const __grid_constant__ CUtensorMap sorted_input, T* out, const X* input,
                    const float* pair_weights, const int* sorted_ids, const int* expert_ids,
                    const int* total, const float* input_scales, const float* weight_scales,
                    int64_t out_stride, int64_t input_stride, int64_t pair_weights_stride,
                    int64_t scales_expert_stride, int64_t weight_row_stride,
                    int64_t weight_group_stride, int weight_row_shift, int n, int k, int pairs,
                    int pairs_per_row, int experts, int block_size, int sorts_output,
                    int most_across, int form, int sharing, int tile_columns, int stage_count,
                    int staged_strips, int down, int band, int steps, int streams_weight,
                    int loaded_rows, int last_row_start, int last_column_start) {
  constexpr bool kScaled = std::is_same_v<X, Fp8>;
  const Tiling tiling{form,           sharing,     tile_columns,   stage_count,
                      staged_strips,  down,        band,           steps,
                      streams_weight, loaded_rows, last_row_start, last_column_start};
  auto& memory = held_in_register(dynamic_shared<GemmMemory, kSharedBytes>());
  const int warp = warp_index(), lane = threadIdx.x % kWarp;
  const bool gathers = input, gated = form == kGatedRows;
  if (threadIdx.x == kWarp) prefetch_map(weights), prefetch_map(sorted_input);
  if (warp == 4) memory.init(gathers ? 1 + 2 * kWarp : 1, tiling);
  const Split split(tiling);
  auto storer_for = [&](int consumer) -> TileStorer<T, true> {
    return {out,
            nullptr,
            out_stride,
            0,
            pairs,
            n,
            form,
            consumer,
            memory.results[consumer],
            memory.strips(tiling, consumer)};
  };
  cluster_size() > 1 ? sync_cluster() : __syncthreads();
  await_predecessor();

  const unsigned across = min(ceil_div<unsigned>(max(*total, 0), tile_columns), most_across);
  unsigned index = cluster_index();
  if (index >= down * across) return;

  if (warp >= 4) {
    grow_registers<232>();
    consume_tiles<X>(
        memory, tiling, split, storer_for(warp / 4 - 1), gathers, false, [&](const Tile& tile) {
          RowFactors factors{{}, {}, kScaled};
          if (kScaled) {
            factors.scales.rows = {{weight_scales + max(tile.expert, 0) * scales_expert_stride,
                                    weight_row_stride, weight_group_stride, weight_row_shift},
                                   rows_of_sums(tile, n, gated),
                                   split.first_step};
          }
          return factors;
        });
    return;
  }

  shrink_registers<40>();
  auto pair_at = [&](const Tile& tile, int column) {
    const int pair = column < tile_columns ? sorted_ids[tile.first_column + column] : -1;
    return pair >= 0 && pair < pairs ? pair : -1;
  };
  // Calls visit(column, pair) for this lane's columns.
  auto look_up = [&](Tile& tile, auto visit) {
    const int expert = expert_ids[unsigned(tile.first_column) / block_size];
    int own[kMostColumns / kWarp], columns = 1;
#pragma unroll
    for (int i = 0; i < kMostColumns / kWarp; ++i) own[i] = pair_at(tile, i * kWarp + lane);
#pragma unroll
    for (int i = 0; i < kMostColumns / kWarp; ++i) {
      if (own[i] >= 0) columns = i * kWarp + lane + 1;
      visit(i * kWarp + lane, own[i]);
    }
    tile.columns = __reduce_max_sync(kAllLanes, columns);
    tile.expert = uniform(expert >= 0 && expert < experts ? expert : -1);
  };

  Tile tile;
  if (warp < 2) {
    if (warp == 1 && !gathers) return;
    const BoxLoader<X> boxes(tiling, weights, gathers ? nullptr : &sorted_input);
    TileStages stages(memory, tiling);
    do {
      tile = tile_at(tiling, across, index), index += cluster_count();
      const PairGatherer<X> gatherer(input, input_stride, k, [&](int column) {
        const int pair = gathers ? pair_at(tile, column) : -1;
        return pair < 0 ? -1 : int(unsigned(pair) / pairs_per_row);
      });
      look_up(tile, [](int, int) {});
      load_tile(stages, boxes, split, tile, [&](Barrier& barrier, int step) {
        if (!gathers) return;
        gatherer.copy(stages, tile.columns, step);
        barrier.arrive_after_copies();
      });
    } while (!tile.is_last);
    commit_copies();
    await_copies<0>();
    outlive_partner(stages, tiling);
  } else {
    const auto storer = storer_for(warp - 2);
    ResultHandover& handover = storer.handover;
    uint32_t parity = 0;
    do {
      tile = tile_at(tiling, across, index), index += cluster_count();
      look_up(tile, [&](int column, int pair) { handover.tokens[column] = pair; });
#pragma unroll 2
      for (int i = lane; (kScaled || gated || sorts_output) && i < tile.columns; i += kWarp) {
        const int pair = handover.tokens[i], slot = tile.first_column + i;
        if (pair < 0) continue;
        const int row = unsigned(pair) / pairs_per_row, rank = pair - row * pairs_per_row;
        handover.factors[i] = {kScaled ? input_scales[gathers ? row : slot] : 1,
                               gated ? pair_weights[row * pair_weights_stride + rank] : 0};
        if (sorts_output) handover.tokens[i] = slot;
      }
      __syncwarp();
      storer.serve(tile, split.strips_of(tile), staged_strips, parity);
    } while (!tile.is_last);
  }
}

}  // namespace sglang
