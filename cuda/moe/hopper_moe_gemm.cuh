// The grouped matrix product of an MoE layer on Hopper.
//
// A tile's rows are an expert's weights, and its columns are one block of pairs. Only the columns
// up to the block's last pair are multiplied, so padding costs next to nothing. The first warpgroup
// loads, and the other two multiply and store.
#pragma once

#include "../gemm/tile_loader.cuh"
#include "grouped_job.cuh"
#include "pair_gatherer.cuh"

namespace sglang {

// The input has a row for every `pairs_per_row` pairs. If `input` is null, `sorted_input` has a row
// for each slot instead, and TMA loads it. With `sorts_output`, so has `out`. FP8 inputs have a
// scale for each row. With `pair_weights`, the result is silu(gate) * up * pair_weights[pair].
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
                    int most_across, SGLANG_TILE_PARAMETERS) {
  const Tiling tiling{SGLANG_TILE_ARGUMENTS};
  auto& memory = held_in_register(dynamic_shared<GemmMemory, kSharedBytes>());
  const int warp = warp_index(), lane = threadIdx.x % kWarp;
  if (warp < 2 && elect_one_lane()) prefetch_map(warp == 0 ? weights : sorted_input);
  if (warp == 4) memory.init(input ? 1 + kWarpgroup : 2, tiling);
  const Split split(tiling);
  const Slots slots{sorted_ids, pairs, tile_columns};
  cluster_size() > 1 ? sync_cluster() : __syncthreads();
  await_predecessor();

  const unsigned across = min(ceil_div<unsigned>(max(*total, 0), tile_columns), most_across);
  unsigned index = cluster_index();
  if (index >= down * across) return;

  if (warp >= 4) {
    grow_registers<224>();
    const int consumer = warp / 4 - 1;
    consume_tiles<X>(
        memory, tiling, split, consumer,
        GroupedJob<T, X>{split,
                         slots,
                         memory.results[consumer],
                         out,
                         pair_weights,
                         input_scales,
                         {weight_scales, weight_row_stride, weight_group_stride, weight_row_shift},
                         out_stride,
                         pair_weights_stride,
                         scales_expert_stride,
                         consumer,
                         n,
                         pairs_per_row,
                         !input,
                         sorts_output != 0});
    return;
  }

  shrink_registers<56>();
  auto next_tile = [&] {
    const Tile tile = tile_at(tiling, across, index);
    index += cluster_count();
    return tile;
  };
  auto look_up = [&](Tile& tile) {
    const int expert = expert_ids[unsigned(tile.first_column) / block_size];
    int own[kWideColumns / kWarp], columns = 1;
#pragma unroll
    for (int i = 0; i < kWideColumns / kWarp; ++i) own[i] = slots.unchecked(tile, i * kWarp + lane);
#pragma unroll
    for (int i = 0; i < kWideColumns / kWarp; ++i) {
      if (slots.checked(own[i]) >= 0) columns = i * kWarp + lane + 1;
    }
    tile.columns = __reduce_max_sync(kAllLanes, columns);
    tile.expert = uniform(expert >= 0 && expert < experts ? expert : -1);
  };
  const OperandLoader<X> loader(tiling, warp == 0 ? weights : sorted_input, warp == 0);
  TileStages stages(memory, tiling);
  Tile tile;
  if (!input) {
    if (warp > 1) return;
    do {
      look_up(tile = next_tile());
      // Any lane may be the one that is elected next.
      TileStages own = stages;
      if (elect_one_lane()) loader.load_tile(own, split, tile);
      __syncwarp();
      stages.advance_by(split.steps_of(tile));
    } while (!tile.is_last);
    outlive_partners(stages, tiling);
    return;
  }
  do {
    tile = next_tile();
    const PairGatherer<X> gatherer(input, input_stride, k, [&](int column) {
      const int pair = slots.pair_at(tile, column);
      return pair < 0 ? -1 : int(unsigned(pair) / pairs_per_row);
    });
    look_up(tile);
#pragma unroll 1
    for (int step = 0; step < split.steps_of(tile); ++step, stages.advance()) {
      Barrier& barrier = stages.claim();
      if (warp == 0 && elect_one_lane()) {
        if (step == 0) stages.tile() = tile;
        loader.load_step(stages, barrier, tile, split.first_step + step);
      }
      __syncwarp();
      gatherer.copy(stages, tile.columns, split.first_step + step);
      barrier.arrive_after_copies();
    }
  } while (!tile.is_last);
  commit_copies();
  await_copies<0>();
}

}  // namespace sglang
