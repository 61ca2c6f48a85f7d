// The shared memory of Hopper's linear layer, and the warps that fill it.
#pragma once

#include "../common/cluster.cuh"
#include "../common/tensor_core.cuh"
#include "../common/wgmma.cuh"

namespace sglang {

constexpr int kTileRows = 64, kBoxRows = kTileRows / 2;

template <typename T, int kTokens, int kSplit, int kStages>
struct LinearStages {
  // Each of these warps has stages of its own.
  static constexpr int kLoaders = kStages % 4 ? 3 : 4;
  static constexpr int kOwnPairs = ceil_div(kTokens / 2, kSplit);
  static_assert(kStages % kLoaders == 0);

  Panel<kTileRows> weights[kStages];
  Panel<kTokens> inputs[kStages];
  Vec<T, 8> gains[kStages][kPanelColumns / 8];
  // Pair p of tokens is finished by the block p % kSplit, to which every block sends its part. A
  // float4 is as wgmma gives it: two tokens of a row, and of the row 8 further on. Two are padding.
  float4 sums[kSplit][kOwnPairs][kTileRows / 2 + 2];
  float squares[kSplit][kOwnPairs][2];
  float loader_squares[4][kTokens];
  Ring<kStages> ring;
  Barrier normalised[kStages], gathered;

  template <typename Value>
  __device__ __forceinline__ void hand_over(int pair, Value& to, Value value) {
    if constexpr (kSplit > 1) {
      send(pair % kSplit, to, gathered, value);
    } else {
      to = value;
    }
  }
};

// Multiplies eight inputs by their gains in place, and returns the sum of their squares.
__device__ __forceinline__ float apply_gains(uint4& inputs, Vec<__nv_bfloat16, 8> gains) {
  auto values = reinterpret_cast<Vec<__nv_bfloat16, 8>&>(inputs);
  float squares = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) squares += values[i] * values[i];
#pragma unroll
  for (int i = 0; i < 4; ++i)
    values.pairs[i] = multiply_bf16_pairs(values.pairs[i], gains.pairs[i]);
  reinterpret_cast<Vec<__nv_bfloat16, 8>&>(inputs) = values;
  return squares;
}

// A block's share of the product: two boxes of rows, and one panel of columns for each step.
template <typename T, int kTokens, int kSplit, int kStages>
struct LinearLoader {
  using Stages = LinearStages<T, kTokens, kSplit, kStages>;

  Stages& stages;
  const CUtensorMap& weight;
  const T *input, *gains;  // `input` is at the block's first token
  int64_t input_stride;
  int tokens, first_rows[2], first_panel, steps, width;
  // This warp's number among the loaders, which is negative in the other warpgroup.
  int loader;

  __device__ __forceinline__ bool loads() const { return loader >= 0 && loader < Stages::kLoaders; }
  __device__ __forceinline__ int column_of(int step) const {
    return (first_panel + step) * kPanelColumns;
  }

  __device__ __forceinline__ void load_weights(int step) const {
    Barrier& barrier = stages.ring.filled[step % kStages];
    barrier.arrive_expecting(kTileRows * kPanelRowBytes);
#pragma unroll
    for (int box = 0; box < 2; ++box) {
      stream_box(stages.weights[step % kStages].rows[box * kBoxRows], barrier, weight,
                 column_of(step), first_rows[box]);
    }
  }

  // Not by TMA, where they would queue behind the weights of the next kernels' blocks.
  __device__ __forceinline__ void load_inputs(int step) const {
    const int stage = step % kStages, lane = threadIdx.x % kWarp, chunk = lane % 8;
    const int column = column_of(step) + 8 * chunk;
    const T* from = input + lane / 8 * input_stride + column;
#pragma unroll
    for (int i = 0; i < kTokens; i += 4, from += 4 * input_stride) {
      const bool wanted = i + lane / 8 < tokens && column < width;
      copy_async(shared_address(&stages.inputs[stage].chunk(i % 8 + lane / 8, chunk)) +
                     i / 8 * 8 * kPanelRowBytes,
                 wanted ? from : input, wanted);
    }
    if (gains && lane < 8) {
      copy_async(shared_address(&stages.gains[stage][chunk]), gains + min(column, width - 8),
                 column < width);
    }
    stages.ring.filled[stage].arrive_after_copies();
  }

  template <typename Load>
  __device__ __forceinline__ void for_first_lap(Load load) const {
#pragma unroll 1
    for (int step = loader; step < min(steps, kStages) && loads(); step += Stages::kLoaders) {
      load(step);
    }
  }

  // What can be done before the inputs exist. Past the ring, a few more steps go to the L2 cache.
  __device__ __forceinline__ void start_weights() const {
    constexpr int kAhead = 4;
    for_first_lap([&](int step) {
      if (elect_one_lane()) load_weights(step);
      __syncwarp();
    });
    if (threadIdx.x < kWarp && elect_one_lane()) {
#pragma unroll 1
      for (int step = kStages; step < min(kStages + kAhead, steps); ++step) {
        prefetch_box(weight, column_of(step), first_rows[0]);
        prefetch_box(weight, column_of(step), first_rows[1]);
      }
    }
    __syncwarp();
    if (gains && threadIdx.x < 2 * steps) {
      prefetch_line(gains + min(column_of(0) + threadIdx.x * 32, width - 1));
    }
  }

  __device__ __forceinline__ void start_inputs() const {
    for_first_lap([&](int step) { load_inputs(step); });
  }

  // Keeps the ring full. With gains it also applies them, and hands over the sums of squares of the
  // first `pairs` pairs of tokens.
  __device__ __forceinline__ void run(int rank, int pairs) const {
    const int lane = threadIdx.x % kWarp;
    float squares[kTokens / 8] = {};
#pragma unroll 1
    for (int step = loader; step < steps && loads(); step += Stages::kLoaders) {
      if (gains) normalise(step, squares);
      if (const int next = step + kStages; next < steps) {
        stages.ring.claim(Cursor<kStages>::at(next));
        if (elect_one_lane()) load_weights(next);
        __syncwarp();
        load_inputs(next);
      }
    }
    if (!gains) return;
#pragma unroll
    for (int i = 0; i < kTokens / 8; ++i) {
      squares[i] += __shfl_xor_sync(kAllLanes, squares[i], 8);
      squares[i] += __shfl_xor_sync(kAllLanes, squares[i], 16);
      if (lane < 8) stages.loader_squares[loader][8 * i + lane] = squares[i];
    }
    named_sync(1, kWarpgroup);
    if (const int token = threadIdx.x % kWarpgroup; token < 2 * pairs) {
      float sum = 0;
#pragma unroll
      for (int i = 0; i < Stages::kLoaders; ++i) sum += stages.loader_squares[i][token];
      stages.hand_over(token / 2, stages.squares[rank][token / 2 / kSplit][token % 2], sum);
    }
  }

  // Four lanes share a token.
  __device__ __forceinline__ void normalise(int step, float (&squares)[kTokens / 8]) const {
    if constexpr (std::is_same_v<T, __nv_bfloat16>) {
      const int lane = threadIdx.x % kWarp;
      const auto at = Cursor<kStages>::at(step);
      stages.ring.await(at);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int chunk = 4 * half + lane / 8;
        const Vec<T, 8> own_gains = stages.gains[at.stage][chunk];
#pragma unroll
        for (int i = 0; i < kTokens / 8; ++i) {
          squares[i] +=
              apply_gains(stages.inputs[at.stage].chunk(8 * i + lane % 8, chunk), own_gains);
        }
      }
      stages.normalised[at.stage].arrive_as_warp();
    }
  }
};

}  // namespace sglang
