// The grouped matrix product of an MoE layer on Hopper, for blocks of 128 pairs.
//
// One block stays on each SM, and takes tiles of 128 pairs by 256 rows of an expert's weights. Its
// first warpgroup gathers the pairs' inputs and has TMA load the weights. The others take 64 pairs
// each.
#pragma once

#include "../common/tensor_core.cuh"
#include "../common/wgmma.cuh"

namespace sglang {

constexpr int kMoePairs = 128, kMoeRows = 256, kMoeStages = 4;

struct MoeStages {
  Panel<kMoePairs> inputs[kMoeStages];
  Panel<kMoeRows> weights[kMoeStages];
  Panel<16> results[8][2];  // for each consumer warp
  Ring<kMoeStages> ring;
};

// If gated, the weights have `n` gate rows and then `n` up rows, and the result is
// silu(gate) * up * pair_weights[pair]. A tile then has 128 rows of each kind.
template <typename T, bool kGated, int kTilePairs, int kTileColumns, int kSharedBytes>
__global__ void __launch_bounds__(3 * kWarpgroup, 1)
    hopper_moe_gemm(const __grid_constant__ CUtensorMap weights, T* out, const T* input,
                    const float* pair_weights, const int* sorted_ids, const int* expert_ids,
                    const int* total, int64_t out_stride, int64_t input_stride,
                    int64_t pair_weights_stride, int n, int k, int pairs, int pairs_per_row,
                    int experts, int block_size, int max_row_tiles) {
  constexpr int kHalf = kMoeRows / 2;
  static_assert(kTilePairs == kMoePairs && kTileColumns == (kGated ? kHalf : kMoeRows),
                "the plan sizes the grid by these");
  auto& stages = dynamic_shared<MoeStages, kSharedBytes>();
  if (threadIdx.x == 0) {
    prefetch_map(weights);
    stages.ring.init(kWarpgroup + 1, 8);
  }
  __syncthreads();
  await_predecessor();

  // Columns vary fastest, so that the tiles of one expert run together and share the L2 cache.
  const unsigned column_tiles = ceil_div(n, kTileColumns);
  const int row_tiles = min(ceil_div<unsigned>(max(*total, 0), kMoePairs), max_row_tiles);
  const unsigned tiles = row_tiles * column_tiles;
  struct Tile {
    const int* pairs;
    int first_column, expert, steps;
  };
  auto tile_at = [&](unsigned index) -> Tile {
    const unsigned first_slot = min(index, tiles - 1) / column_tiles * kMoePairs;
    const int expert = expert_ids[first_slot / block_size];
    // A block of filtered pairs takes no steps, and so gives zeros.
    return {sorted_ids + first_slot, int(index % column_tiles * kTileColumns), expert,
            expert >= 0 && expert < experts ? ceil_div(k, kPanelColumns) : 0};
  };
  auto is_real = [&](int pair) { return pair >= 0 && pair < pairs; };
  if (blockIdx.x >= tiles) return;
  Cursor<kMoeStages> at;

  const int warpgroup = warpgroup_index(), lane = threadIdx.x % kWarp;
  if (warpgroup == 0) {
    shrink_registers<72>();
    // Eight threads copy a row. The next tile's ids are loaded a tile ahead.
    const int own_row = threadIdx.x / 8, chunk = threadIdx.x % 8;
    Tile next = tile_at(blockIdx.x);
    int next_pair = next.pairs[own_row + 16 * chunk];
    for (unsigned index = blockIdx.x; index < tiles; index += gridDim.x) {
      const Tile tile = next;
      const int input_row = is_real(next_pair) ? next_pair / pairs_per_row : -1;
      next = tile_at(index + gridDim.x);
      next_pair = next.pairs[own_row + 16 * chunk];
      const T* rows[8];
      bool real[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int row = __shfl_sync(kAllLanes, input_row, i, 8);
        real[i] = row >= 0;
        rows[i] = input + max(row, 0) * input_stride;
      }
      for (int step = 0; step < tile.steps; ++step, at.advance()) {
        Barrier& barrier = stages.ring.claim(at);
        const int depth = step * kPanelColumns;
        if (threadIdx.x == 0) {
          auto& halves = stages.weights[at.stage].rows;
          barrier.arrive_expecting(sizeof(halves));
          load_box(halves[0], barrier, weights, depth, tile.first_column, tile.expert);
          load_box(halves[kHalf], barrier, weights, depth, tile.first_column + (kGated ? n : kHalf),
                   tile.expert);
        }
        const int column = depth + 8 * chunk;
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          copy_async(shared_address(&stages.inputs[at.stage].chunk(own_row + 16 * i, chunk)),
                     rows[i] + min(column, k - 8), real[i] && column < k);
        }
        barrier.arrive_after_copies();
      }
    }
    commit_copies();
    await_copies<0>();
  } else {
    grow_registers<216>();
    const int first_row = 64 * (warpgroup - 1), warp = threadIdx.x / kWarp - 4;
    // A lane holds the id of one of its warp's 16 pairs.
    Tile next = tile_at(blockIdx.x);
    int next_pair = next.pairs[16 * warp + lane % 16];
    int next_half[2] = {next.pairs[first_row + lane], next.pairs[first_row + kWarp + lane]};
    for (unsigned index = blockIdx.x; index < tiles; index += gridDim.x) {
      const Tile tile = next;
      const int pair = is_real(next_pair) ? next_pair : -1;
      const bool all_padding =
          !__any_sync(kAllLanes, is_real(next_half[0]) || is_real(next_half[1]));
      next = tile_at(index + gridDim.x);
      next_pair = next.pairs[16 * warp + lane % 16];
      next_half[0] = next.pairs[first_row + lane];
      next_half[1] = next.pairs[first_row + kWarp + lane];
      if (all_padding) {
        for (int step = 0; step < tile.steps; ++step, at.advance()) {
          stages.ring.await(at);
          stages.ring.release(at.stage);
        }
        continue;
      }
      float pair_weight = 0;
      if (kGated && pair >= 0 && tile.steps) {
        pair_weight =
            pair_weights[pair / pairs_per_row * pair_weights_stride + pair % pairs_per_row];
      }

      float sums[kMoeRows / 2] = {};
      uint32_t last_stage = 0;
      pin(sums);
      for (int step = 0; step < tile.steps; ++step, at.advance()) {
        stages.ring.await(at);
        fence_async_proxy();  // for the inputs
        begin_products();
        multiply_panels<T>(sums, {stages.inputs[at.stage], first_row}, stages.weights[at.stage],
                           true);
        commit_products();
        await_products<1>();
        if (step) stages.ring.release(last_stage);
        last_stage = at.stage;
      }
      await_products<0>();
      pin(sums);
      if (tile.steps) stages.ring.release(last_stage);

      const float row_weights[2] = {__shfl_sync(kAllLanes, pair_weight, lane / 4),
                                    __shfl_sync(kAllLanes, pair_weight, lane / 4 + 8)};
      T* rows[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int own = __shfl_sync(kAllLanes, pair, 4 * i + lane / 8);
        rows[i] = own < 0 ? nullptr : out + own * out_stride + tile.first_column + lane % 8 * 8;
      }
#pragma unroll
      for (int panel = 0; panel < kTileColumns / kPanelColumns; ++panel) {
        Panel<16>& staged = stages.results[warp][panel % 2];
        stage_result<T>(staged, [&](int i) {
          const float sum = sums[32 * panel + i];
          if constexpr (kGated) {
            return fast_silu(sum) * sums[32 * panel + i + kHalf / 2] * row_weights[i / 2 % 2];
          } else {
            return sum;
          }
        });
        __syncwarp();
        const bool in_width = tile.first_column + panel * kPanelColumns + lane % 8 * 8 < n;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const uint4 values = staged.chunk(4 * i + lane / 8, lane % 8);
          if (rows[i] && in_width)
            *reinterpret_cast<uint4*>(rows[i] + panel * kPanelColumns) = values;
        }
      }
    }
  }
}

}  // namespace sglang
