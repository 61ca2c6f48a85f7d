// The shared memory of Hopper's linear layer, and the warps that fill it.
#pragma once

#include "../common/cluster.cuh"
#include "../common/fp8.cuh"
#include "../common/tensor_core.cuh"
#include "../common/wgmma.cuh"

namespace sglang {

constexpr int kTileRows = 64, kBoxRows = kTileRows / 2;

// The scales and the zero points of a step's packed weights, for each word of a row. If each block
// of columns has only one, they are in the first two places.
template <typename T>
struct alignas(16) StepGroups {
  T scales[8][kTileRows], zeros[8][kTileRows];
};

struct NoGroups {};

// T is the type of the inputs, and W that of the weights. Packed weights are plain bytes.
template <typename T, typename W, int kTokens, int kSplit, int kStages>
struct LinearStages {
  static constexpr bool kIsPacked = std::is_same_v<W, uint8_t>;
  // Packed weights need the registers of the other two warps.
  static constexpr int kThreads = kWarpgroup + (kIsPacked ? 2 : 4) * kWarp;
  // Each of these warps has stages of its own.
  static constexpr int kLoaders = kIsPacked ? 2 : kStages % 4 ? 3 : 4;
  // The warps that apply the gains.
  static constexpr int kNormalisers = kIsPacked ? 4 : kLoaders;
  // If so, the biases and the output's addresses wait until after the products, or they would
  // spill.
  static constexpr bool kLacksRegisters = kIsPacked && kTokens > 8;
  // In place of a __syncthreads(), at which the loaders would wait while the other warps pass named
  // barriers. racecheck reports a hazard across that one.
  static constexpr bool kGathersByArrivals = kIsPacked && kSplit == 1;
  static constexpr int kOwnPairs = ceil_div(kTokens / 2, kSplit);
  static constexpr int kStepColumns = kPanelRowBytes / sizeof(W) << kIsPacked;
  // Narrower weights are widened for 16-bit inputs, of which a step then has several panels.
  static constexpr int kPanels = kStepColumns * sizeof(T) / kPanelRowBytes;
  static constexpr bool kWidens = kPanels > 1;

  Panel<kTileRows> weights[kStages];
  Panel<kTokens> inputs[kStages * kPanels];
  Vec<__nv_bfloat16, 8> gains[kStages * kPanels][kPanelColumns / 8];
  // Pair p of tokens is finished by the block p % kSplit, to which every block sends its part. A
  // float4 is as wgmma gives it: two tokens of a row, and of the row 8 further on. Two are padding.
  float4 sums[kSplit][kOwnPairs][kTileRows / 2 + 2];
  float squares[kSplit][kOwnPairs][2];
  float warp_squares[4][kTokens];
  Ring<kStages> ring;
  Barrier normalised[kStages], gathered;
  std::conditional_t<kIsPacked, StepGroups<T>, NoGroups> groups[kStages];

  // Arithmetic after a wait delays the whole model. A block with many tokens to finish has no
  // registers to spare for doing it earlier.
  template <typename Value>
  __device__ __forceinline__ static Value early(Value value) {
    return kOwnPairs <= 8 && !kLacksRegisters ? computed_now(value) : value;
  }

  // An unsplit block reads its warps' sums of squares where they are.
  static constexpr int kSquareParts = kSplit > 1 ? kSplit : kNormalisers;
  __device__ __forceinline__ const float* squares_of(int part, int own_pair) const {
    return kSplit > 1 ? squares[part][own_pair] : &warp_squares[part][2 * own_pair];
  }

  template <typename Value>
  __device__ __forceinline__ void hand_over(int pair, Value& to, Value value) {
    if constexpr (kSplit > 1) {
      send(pair % kSplit, to, gathered, value);
    } else {
      to = value;
    }
  }

  // For the first `pairs` pairs of tokens. The warpgroup that has written warp_squares calls this.
  __device__ __forceinline__ void hand_over_squares(int rank, int pairs) {
    if (kSplit == 1) return;
    named_sync(1, kWarpgroup);
    if (const int token = threadIdx.x % kWarpgroup; token < 2 * pairs) {
      float sum = 0;
#pragma unroll
      for (int i = 0; i < kNormalisers; ++i) sum += warp_squares[i][token];
      hand_over(token / 2, squares[rank][token / 2 / kSplit][token % 2], sum);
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

// A lane's share of copying the inputs and the gains: 16 bytes of every fourth token. They do
// not go by TMA, where they would queue behind the weights of the next kernels' blocks.
template <typename T, int kTokens, typename Stages>
class InputCopier {
 public:
  // `input` and `gains` are at the block's first token and column.
  __device__ __forceinline__ InputCopier(Stages& stages, const T* input, const T* gains,
                                         int64_t stride, int tokens, int columns) {
    const int lane = threadIdx.x % kWarp, token = lane / 8, chunk = lane % 8;
    input_ = Stages::early(input + token * stride + kChunkColumns * chunk);
    gains_ = Stages::early(gains && token == 0 ? gains + kChunkColumns * chunk : nullptr);
    stride_ = Stages::early(4 * stride);
    inputs_to_ = Stages::early(shared_address(&stages.inputs[0].chunk(token, chunk)));
    gains_to_ = Stages::early(shared_address(&stages.gains[0][chunk]));
    tokens_ = Stages::early(tokens - token);
    columns_ = Stages::early(columns - kChunkColumns * chunk);
  }

  __device__ __forceinline__ void prefetch(int /* step */) const {}

  __device__ __forceinline__ void copy(int step, int stage) const {
#pragma unroll
    for (int i = 0; i < Stages::kPanels; ++i) {
      copy_panel(step * Stages::kPanels + i, stage * Stages::kPanels + i);
    }
  }

 private:
  __device__ __forceinline__ void copy_panel(int panel, int place) const {
    const int column = panel * 8 * kChunkColumns;
#pragma unroll
    for (int i = 0; i < kTokens; i += 4) {
      // Four rows further on, the swizzle has the row's halves exchanged.
      const uint32_t to = (inputs_to_ ^ i % 8 * 16) + (place * kTokens + i) * kPanelRowBytes;
      copy_async(to, input_ + i / 4 * stride_ + column, i < tokens_ && column < columns_);
    }
    if (gains_) copy_async(gains_to_ + place * kPanelRowBytes, gains_ + column, column < columns_);
  }

  static constexpr int kChunkColumns = 16 / sizeof(T);
  const T *input_, *gains_;
  int64_t stride_;
  uint32_t inputs_to_, gains_to_;
  int tokens_, columns_;
};

// A block's share of the product: two boxes of rows, and one panel of weights for each step.
template <typename T, typename W, int kTokens, int kSplit, int kStages, typename Copier>
struct LinearLoader {
  using Stages = LinearStages<T, W, kTokens, kSplit, kStages>;

  Stages& stages;
  const CUtensorMap& weight;
  Copier inputs;
  const T* gains;
  int first_rows[2], first_step, steps, width;
  // This warp's number among the loaders, which is negative in the other warpgroup.
  int loader;

  __device__ __forceinline__ bool loads() const { return loader >= 0 && loader < Stages::kLoaders; }
  __device__ __forceinline__ int column_of(int step) const {
    return (first_step + step) * Stages::kStepColumns;
  }
  __device__ __forceinline__ int own_step_after(int step) const {
    const int stage = step % kStages;
    const bool ends_lap = kStages % Stages::kLoaders && stage + Stages::kLoaders >= kStages;
    return step + (ends_lap ? kStages - stage + loader : Stages::kLoaders);
  }
  // As the tensor map counts.
  __device__ __forceinline__ int element_of(int step) const {
    return column_of(step) >> Stages::kIsPacked;
  }

  __device__ __forceinline__ void load_weights(int step) const {
    Barrier& barrier = stages.ring.filled[step % kStages];
    barrier.arrive_expecting(kTileRows * kPanelRowBytes);
#pragma unroll
    for (int box = 0; box < 2; ++box) {
      stream_box(stages.weights[step % kStages].rows[box * kBoxRows], barrier, weight,
                 element_of(step), first_rows[box]);
    }
  }

  __device__ __forceinline__ void load_inputs(int step) const {
    const unsigned stage = unsigned(step) % kStages;
    inputs.copy(step, stage);
    stages.ring.filled[stage].arrive_after_copies();
  }

  template <typename Load>
  __device__ __forceinline__ void for_first_lap(Load load) const {
#pragma unroll 1
    for (int step = loader; step < min(steps, kStages) && loads(); step += Stages::kLoaders) {
      load(step);
    }
  }

  // Up to a few steps past the ring go to the L2 cache. That is coherent, so this is safe even
  // while another kernel writes the weights.
  __device__ __forceinline__ void prefetch_weights(int first) const {
    constexpr int kAhead = Stages::kIsPacked ? 0 : 4;  // packed weights were slower with any
    if (loader == -4 && elect_one_lane()) {            // the first warp
#pragma unroll 1
      for (int step = first; step < min(kStages + kAhead, steps); ++step) {
        prefetch_box(weight, element_of(step), first_rows[0]);
        prefetch_box(weight, element_of(step), first_rows[1]);
      }
    }
    __syncwarp();
  }

  // What can be done before the inputs exist.
  __device__ __forceinline__ void start_weights() const {
    for_first_lap([&](int step) {
      if (elect_one_lane()) load_weights(step);
      __syncwarp();
      inputs.prefetch(step);
    });
    if (gains && threadIdx.x < 2 * Stages::kPanels * steps) {
      prefetch_line(gains + min(column_of(0) + threadIdx.x * 32, width - 1));
    }
  }

  __device__ __forceinline__ void start_inputs() const {
    for_first_lap([&](int step) { load_inputs(step); });
  }

  // Keeps the ring full. Unless the weights are packed, it also applies any gains, and hands over
  // the sums of squares of the first `pairs` pairs of tokens.
  __device__ __forceinline__ void run(int rank, int pairs) const {
    const int lane = threadIdx.x % kWarp;
    const bool normalises = gains && !Stages::kIsPacked;
    float squares[kTokens / 8] = {};
#pragma unroll 1
    for (int step = loader; step < steps && loads(); step = own_step_after(step)) {
      if (normalises) normalise(step, squares);
      if (const int next = step + kStages; next < steps) {
        stages.ring.claim(Cursor<kStages>::at(next));
        if (elect_one_lane()) load_weights(next);
        __syncwarp();
        load_inputs(next);
      }
    }
    if (!normalises) return;
#pragma unroll
    for (int i = 0; i < kTokens / 8; ++i) {
      squares[i] += __shfl_xor_sync(kAllLanes, squares[i], 8);
      squares[i] += __shfl_xor_sync(kAllLanes, squares[i], 16);
      if (lane < 8) stages.warp_squares[loader][8 * i + lane] = squares[i];
    }
    stages.hand_over_squares(rank, pairs);
  }

  // Four lanes share a token.
  __device__ __forceinline__ void normalise(int step, float (&squares)[kTokens / 8]) const {
    if constexpr (std::is_same_v<T, __nv_bfloat16>) {
      const int lane = threadIdx.x % kWarp;
      const auto at = Cursor<kStages>::at(step);
      stages.ring.await(at);
#pragma unroll
      for (int half = 0; half < 2 * Stages::kPanels; ++half) {
        const int panel = at.stage * Stages::kPanels + half / 2, chunk = half % 2 * 4 + lane / 8;
        const Vec<T, 8> own_gains = stages.gains[panel][chunk];
#pragma unroll
        for (int i = 0; i < kTokens / 8; ++i) {
          squares[i] += apply_gains(stages.inputs[panel].chunk(8 * i + lane % 8, chunk), own_gains);
        }
      }
      Barrier& done = stages.normalised[at.stage];
      Stages::kWidens ? done.arrive() : done.arrive_as_warp();
    }
  }
};

}  // namespace sglang
