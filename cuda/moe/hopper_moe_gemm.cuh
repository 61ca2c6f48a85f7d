// The grouped matrix product of an MoE layer on Hopper.
//
// A tile's rows are an expert's weights, which TMA loads. Its columns are one block of pairs, whose
// inputs the first warpgroup gathers. Only the columns up to the block's last pair are multiplied,
// so padding costs next to nothing. The blocks of a cluster split one tile's depth.
#pragma once

#include "../gemm/tile_writer.cuh"

namespace sglang {

// With `pair_weights`, the weights have `n` gate rows and then `n` up rows, and the result is
// silu(gate) * up * pair_weights[pair]. FP8 inputs have a scale for each row.
template <typename T, typename X, int kSharedBytes>
__global__ void __launch_bounds__(kGemmThreads, 1)
    hopper_moe_gemm(const __grid_constant__ CUtensorMap weights, T* out, const X* input,
                    const float* pair_weights, const int* sorted_ids, const int* expert_ids,
                    const int* total, const float* input_scales, const float* weight_scales,
                    int64_t out_stride, int64_t input_stride, int64_t pair_weights_stride,
                    int64_t scales_expert_stride, int64_t weight_row_stride,
                    int64_t weight_group_stride, int weight_row_shift, int n, int k, int pairs,
                    int pairs_per_row, int experts, int block_size, int tile_columns,
                    int stage_count, int staged_strips, int tiles_down, int most_across, int band,
                    int streams_weight) {
  constexpr bool kScaled = std::is_same_v<X, Fp8>;
  constexpr int kDepth = kPanelRowBytes / sizeof(X), kVector = kDepth / 8;
  auto& memory = dynamic_shared<GemmMemory, kSharedBytes>();
  const Split split(cluster_rank(), cluster_size(), ceil_div(k, kDepth));
  if (threadIdx.x == 0) {
    prefetch_map(weights);
    memory.init(kWarpgroup + 1, 1, split.blocks);
  }
  __syncthreads();
  if (split.blocks > 1) await_cluster();
  TileStages stages(memory, tile_columns, stage_count);
  const bool gated = pair_weights;
  await_predecessor();

  const unsigned across = min(ceil_div<unsigned>(max(*total, 0), tile_columns), most_across);
  const unsigned tiles = tiles_down * across;
  unsigned index = cluster_index();
  if (index >= tiles) return;
  // Each role looks the next tile up while it finishes this one.
  Tile next;
  int next_expert;
  auto look_up = [&](auto& ids, auto column_of) {
    const int2 place = place_of_tile(min(index, tiles - 1), tiles_down, across, band);
    next = {place.x * kGemmRows, place.y * tile_columns};
    next_expert = expert_ids[unsigned(next.first_column) / block_size];
#pragma unroll
    for (int i = 0; i < sizeof(ids) / sizeof(int); ++i) {
      ids[i] = column_of(i) < tile_columns ? sorted_ids[next.first_column + column_of(i)] : -1;
    }
  };
  // A block of filtered pairs takes no steps, and so gives zeros.
  auto end_step_of = [&](unsigned expert) { return expert < experts ? split.end_step : 0; };
  auto is_real = [&](unsigned pair) { return pair < pairs; };

  const int warpgroup = warpgroup_index(), lane = threadIdx.x % kWarp;
  if (warpgroup == 0) {
    shrink_registers<40>();
    // Eight threads copy every sixteenth row, and hold the ids of those rows between them.
    const int own_row = threadIdx.x / 8, chunk = threadIdx.x % 8;
    auto column_of = [&](int i) { return own_row + 16 * (8 * i + chunk); };
    const uint64_t policy = cache_policy(streams_weight);
    int ids[2];
    for (look_up(ids, column_of); index < tiles;) {
      const int first_row = next.first_row, expert = next_expert;
      // In vectors of 16 bytes, which the plan has checked to fit.
      int starts[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        starts[i] = is_real(ids[i]) ? ids[i] / pairs_per_row * int(input_stride / kVector) : -1;
      }
      index += cluster_count();
      look_up(ids, column_of);
#pragma unroll 1
      for (int step = split.first_step; step < end_step_of(expert); ++step, stages.advance()) {
        Barrier& barrier = stages.claim();
        if (threadIdx.x < kWarp && elect_one_lane()) {
          barrier.arrive_expecting(sizeof(Panel<kGemmRows>));
          load_box(&stages.rows(), barrier, weights,
                   operand_box(step * kDepth, first_row, gated, expert), policy, false);
        }
        __syncwarp();
        const int depth = step * kDepth + chunk * kVector;
        const auto* from =
            computed_now(reinterpret_cast<const uint4*>(input + min(depth, k - kVector)));
        const uint32_t to = shared_address(&stages.columns(own_row).chunk(own_row % 8, chunk));
#pragma unroll
        for (int i = 0; i < kMostColumns / 16; ++i) {
          if (i % 4 == 0 && 16 * i >= tile_columns) break;
          const int start = __shfl_sync(kAllLanes, starts[i / 8], i % 8, 8);
          // Padding keeps whatever the stage had, since its sums are dropped.
          if (start >= 0) copy_async(to + 16 * i * kPanelRowBytes, from + start, depth < k);
        }
        barrier.arrive_after_copies();
      }
    }
    commit_copies();
    await_copies<0>();
    return;
  }

  grow_registers<232>();
  const int consumer = warpgroup - 1, warp = threadIdx.x / kWarp % 4;
  TileWriter<T, true> writer(
      memory, stages, {out, nullptr, out_stride, 0, pairs, n, gated ? kGatedRows : kWeightRows},
      split, staged_strips, consumer);
  auto column_of = [&](int i) { return kWarp * i + lane; };
  int ids[kMostColumns / kWarp];
  for (look_up(ids, column_of); index < tiles;) {
    Tile tile = next;
    const int end_step = __shfl_sync(kAllLanes, end_step_of(next_expert), 0);
    TileFactors factors{{{1, 0}, {1, 0}}, {{1, 0}, {1, 0}}, kScaled, {-1, -1}};
#pragma unroll
    for (int i = 0; i < kMostColumns / kWarp; ++i) {
      if (is_real(ids[i])) tile.columns = column_of(i) + 1;
      if (is_real(ids[i]) && i % 4 == warp) factors.tokens[i / 4] = ids[i];
    }
    tile.columns = __reduce_max_sync(kAllLanes, tile.columns);
    const Scales of_rows{weight_scales + (end_step ? next_expert : 0) * scales_expert_stride,
                         weight_row_stride, weight_group_stride, weight_row_shift};
    const int2 own = rows_of_sums(tile, n, gated);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const unsigned pair = max(factors.tokens[i], 0), row = pair / pairs_per_row;
      if (kScaled && end_step) {
        factors.rows[i].x = of_rows.of_row(i ? own.y : own.x);
        factors.columns[i].x = input_scales[row];
      }
      if (gated) {
        factors.columns[i].y = pair_weights[row * pair_weights_stride + pair % pairs_per_row];
      }
    }

    TileSums totals = {};
    multiply_tile<X, true>(totals, {stages, split.first_step, end_step, false}, 64 * consumer,
                           tile.columns, {of_rows, own}, [&] { writer.store_a_strip(); });
    index += cluster_count();
    look_up(ids, column_of);
    writer.write(tile, totals, factors);
  }
  writer.flush();
}

}  // namespace sglang
