// The grouped matrix product of an MoE layer on Hopper, for full blocks of pairs. Its tiles load
// less for each product than hopper_moe_gemm's do when they gather, but it multiplies more padding.
//
// One block stays on each SM, and takes tiles of kTilePairs pairs by 256 rows of an expert's
// weights. Its first warpgroup gathers the pairs' inputs and has TMA load the weights. The others
// take 64 pairs each.
#pragma once

#include "../common/tensor_core.cuh"
#include "../common/wgmma.cuh"

namespace sglang {

constexpr int kMoeRows = 256, kMoeStages = 4;

template <int kPairs>
struct MoeStages {
  Panel<kPairs> inputs[kMoeStages];
  Panel<kMoeRows> weights[kMoeStages];
  Ring<kMoeStages> ring;
};

// If gated, the weights have `n` gate rows and then `n` up rows, and the result is
// silu(gate) * up * pair_weights[pair]. A tile then has 128 rows of each kind.
template <typename T, bool kGated, int kTilePairs, int kTileColumns, int kSharedBytes>
__global__ void __launch_bounds__(kWarpgroup + 2 * kTilePairs, 1)
    hopper_moe_wide_gemm(const __grid_constant__ CUtensorMap weights, T* out, const T* input,
                         const float* pair_weights, const int* sorted_ids, const int* expert_ids,
                         const int* total, int64_t out_stride, int64_t input_stride,
                         int64_t pair_weights_stride, int n, int k, int pairs, int pairs_per_row,
                         int experts, int block_size, int max_row_tiles) {
  constexpr int kHalf = kMoeRows / 2;
  static_assert(kTileColumns == (kGated ? kHalf : kMoeRows), "the plan sizes the grid by this");
  auto& stages = dynamic_shared<MoeStages<kTilePairs>, kSharedBytes>();
  if (threadIdx.x == 0) {
    prefetch_map(weights);
    stages.ring.init(kWarpgroup + 1, kTilePairs / 16);
  }
  __syncthreads();
  await_predecessor();

  // Columns vary fastest, so that the tiles of one expert run together and share the L2 cache.
  const unsigned column_tiles = ceil_div(n, kTileColumns);
  const int row_tiles = min(ceil_div<unsigned>(max(*total, 0), kTilePairs), max_row_tiles);
  const unsigned tiles = row_tiles * column_tiles;
  const int panels = ceil_div(k, kPanelColumns);
  // Each round is rotated by one more row. Otherwise a block could get every expert's short last
  // tile.
  auto index_in = [&](unsigned round) {
    return round * gridDim.x + (blockIdx.x + round * column_tiles) % gridDim.x;
  };
  auto first_slot_in = [&](unsigned round) {
    return min(index_in(round), tiles - 1) / column_tiles * kTilePairs;
  };
  auto first_column_in = [&](unsigned round) -> int {
    return index_in(round) % column_tiles * kTileColumns;
  };
  // A block of filtered pairs takes no steps, and so gives zeros.
  auto steps_of = [&](int expert) { return expert >= 0 && expert < experts ? panels : 0; };
  auto is_real = [&](int pair) { return pair >= 0 && pair < pairs; };
  if (blockIdx.x >= tiles) return;
  Cursor<kMoeStages> at;

  const int warpgroup = warpgroup_index(), lane = threadIdx.x % kWarp;
  if (warpgroup == 0) {
    shrink_registers<kTilePairs == 128 ? 72 : 32>();
    // Eight threads copy a row, and hold the ids of their rows between them.
    constexpr int kOwnRows = kTilePairs / 16, kIds = ceil_div(kOwnRows, 8);
    const int own_row = threadIdx.x / 8, chunk = threadIdx.x % 8;
    for (unsigned round = 0; index_in(round) < tiles; ++round) {
      const unsigned first_slot = first_slot_in(round);
      const int expert = expert_ids[first_slot / block_size], first_column = first_column_in(round);
      int rows[kIds];
#pragma unroll
      for (int i = 0; i < kIds; ++i) {
        rows[i] = sorted_ids[first_slot + own_row + 16 * min(8 * i + chunk, kOwnRows - 1)];
      }
#pragma unroll
      for (int i = 0; i < kIds; ++i) rows[i] = is_real(rows[i]) ? rows[i] / pairs_per_row : -1;
#pragma unroll 1
      for (int step = 0; step < steps_of(expert); ++step, at.advance()) {
        Barrier& barrier = stages.ring.claim(at);
        const int depth = step * kPanelColumns;
        if (threadIdx.x < kWarp && elect_one_lane()) {
          auto& halves = stages.weights[at.stage].rows;
          barrier.arrive_expecting(sizeof(halves));
          load_box(halves[0], barrier, weights, depth, first_column, expert);
          load_box(halves[kHalf], barrier, weights, depth, first_column + (kGated ? n : kHalf),
                   expert);
        }
        __syncwarp();
        const int column = depth + 8 * chunk;
        const T* first = input + min(column, k - 8);
#pragma unroll
        for (int i = 0; i < kOwnRows; ++i) {
          const int row = __shfl_sync(kAllLanes, rows[i / 8], i % 8, 8);
          copy_async(shared_address(&stages.inputs[at.stage].chunk(own_row, chunk)) +
                         16 * i * kPanelRowBytes,
                     first + max(row, 0) * input_stride, row >= 0 && column < k);
        }
        barrier.arrive_after_copies();
      }
    }
    commit_copies();
    await_copies<0>();
  } else {
    grow_registers<kTilePairs == 128 ? 216 : 160>();
    const int first_row = 64 * (warpgroup - 1);
    const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp - 4, 0);
    // A lane holds the ids of two of the warpgroup's pairs, which it loads a tile ahead.
    int next_expert;
    int2 next_pairs;
    auto look_up = [&](unsigned round) {
      const unsigned first_slot = first_slot_in(round);
      next_expert = expert_ids[first_slot / block_size];
      const int* ids = sorted_ids + first_slot + first_row + lane;
      next_pairs = {ids[0], ids[kWarp]};
    };
    look_up(0);
    for (unsigned round = 0; index_in(round) < tiles; ++round) {
      const int steps = __shfl_sync(kAllLanes, steps_of(next_expert), 0);
      const int first_column = first_column_in(round);
      const bool all_padding =
          !__any_sync(kAllLanes, is_real(next_pairs.x) || is_real(next_pairs.y));
      // Now one of its warp's 16.
      int pair =
          __shfl_sync(kAllLanes, warp & 2 ? next_pairs.y : next_pairs.x, warp % 2 * 16 + lane % 16);
      if (!is_real(pair)) pair = -1;
      look_up(round + 1);
      if (all_padding || !steps) {
        for (int column = first_column + lane / 16 * 8;
             pair >= 0 && column < min(first_column + kTileColumns, n); column += 16) {
          *reinterpret_cast<uint4*>(out + pair * out_stride + column) = {};
        }
#pragma unroll 1
        for (int step = 0; step < steps; ++step, at.advance()) {
          stages.ring.await(at);
          stages.ring.release(at.stage);
        }
        continue;
      }
      float pair_weight = 0;
      if (kGated && pair >= 0) {
        pair_weight =
            pair_weights[pair / pairs_per_row * pair_weights_stride + pair % pairs_per_row];
      }

      // ptxas refuses an instruction with more registers than a thread starts with.
      constexpr int kParts = kTilePairs == 128 ? 1 : 2, kPartSums = kMoeRows / 2 / kParts;
      float sums[kParts][kPartSums] = {};
      auto sum_at = [&](int i) { return sums[i / kPartSums][i % kPartSums]; };
      pin(sums[0]), pin(sums[kParts - 1]);
#pragma unroll 1
      for (int step = 1;; ++step, at.advance()) {
        stages.ring.await(at);
        fence_async_proxy();  // for the inputs
        begin_products();
#pragma unroll
        for (int part = 0; part < kParts; ++part) {
          multiply_panels<T>(sums[part], {stages.inputs[at.stage], first_row},
                             {stages.weights[at.stage], part * kHalf}, true);
        }
        commit_products();
        await_products<0>();
        if (step == steps) break;
        stages.ring.release(at.stage);
      }
      pin(sums[0]), pin(sums[kParts - 1]);

      // The result goes out through the warp's own rows of the last inputs.
      named_sync(warpgroup, kWarpgroup);
      auto& staged = reinterpret_cast<Panel<16>&>(stages.inputs[at.stage].rows[16 * warp]);
      const float row_weights[2] = {__shfl_sync(kAllLanes, pair_weight, lane / 4),
                                    __shfl_sync(kAllLanes, pair_weight, lane / 4 + 8)};
#pragma unroll
      for (int panel = 0; panel < kTileColumns / kPanelColumns; ++panel) {
        __syncwarp();
        stage_result<T>(staged, [&](int i) {
          const float sum = sum_at(32 * panel + i);
          if constexpr (kGated) {
            return fast_silu(sum) * sum_at(32 * panel + i + kHalf / 2) * row_weights[i / 2 % 2];
          } else {
            return sum;
          }
        });
        __syncwarp();
        const int column = first_column + panel * kPanelColumns + lane % 8 * 8;
#pragma unroll
        for (int row = 0; row < 16; row += 4) {
          const int own = __shfl_sync(kAllLanes, pair, row + lane / 8);
          const uint4 values = staged.chunk(row + lane / 8, lane % 8);
          if (own >= 0 && column < n) {
            __stcs(reinterpret_cast<uint4*>(out + own * out_stride + column), values);
          }
        }
      }
      stages.ring.release(at.stage);
      at.advance();
    }
  }
}

}  // namespace sglang
