// The shared memory of Hopper's linear layer, and the warps that fill it.
#pragma once

#include "../common/cluster.cuh"
#include "../common/fp8.cuh"
#include "../common/packed_weights.cuh"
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
  // Each of these warps has stages of its own.
  static constexpr int kLoaders = kStages % 4 ? 3 : 4;
  static constexpr int kOwnPairs = ceil_div(kTokens / 2, kSplit);
  static_assert(kStages % kLoaders == 0);
  static constexpr bool kIsPacked = std::is_same_v<W, uint8_t>;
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
  float loader_squares[4][kTokens];
  Ring<kStages> ring;
  Barrier normalised[kStages], gathered;
  std::conditional_t<kIsPacked, StepGroups<T>, NoGroups> groups[kStages];

  // Arithmetic after a wait delays the whole model. A block with many tokens to finish has no
  // registers to spare for doing it earlier.
  template <typename Value>
  __device__ __forceinline__ static Value early(Value value) {
    return kOwnPairs <= 8 ? computed_now(value) : value;
  }

  // An unsplit block reads its loaders' sums of squares where they are.
  static constexpr int kSquareParts = kSplit > 1 ? kSplit : kLoaders;
  __device__ __forceinline__ const float* squares_of(int part, int own_pair) const {
    return kSplit > 1 ? squares[part][own_pair] : &loader_squares[part][2 * own_pair];
  }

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

// A lane's share of copying the inputs and the gains: 16 bytes of every fourth token. They do
// not go by TMA, where they would queue behind the weights of the next kernels' blocks.
template <typename T, int kTokens>
class InputCopier {
 public:
  // `input` and `gains` are at the block's first token and column.
  template <typename Stages>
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

  __device__ __forceinline__ void copy(int panel, int place) const {
    const int column = panel * 8 * kChunkColumns;
#pragma unroll
    for (int i = 0; i < kTokens; i += 4) {
      // Four rows further on, the swizzle has the row's halves exchanged.
      const uint32_t to = (inputs_to_ ^ i % 8 * 16) + (place * kTokens + i) * kPanelRowBytes;
      copy_async(to, input_ + i / 4 * stride_ + column, i < tokens_ && column < columns_);
    }
    if (gains_) copy_async(gains_to_ + place * kPanelRowBytes, gains_ + column, column < columns_);
  }

 private:
  static constexpr int kChunkColumns = 16 / sizeof(T);
  const T *input_, *gains_;
  int64_t stride_;
  uint32_t inputs_to_, gains_to_;
  int tokens_, columns_;
};

// A block's share of the product: two boxes of rows, and one panel of weights for each step.
template <typename T, typename W, int kTokens, int kSplit, int kStages>
struct LinearLoader {
  using Stages = LinearStages<T, W, kTokens, kSplit, kStages>;

  Stages& stages;
  const CUtensorMap& weight;
  InputCopier<T, kTokens> inputs;
  const T* gains;
  Groups<T> groups;
  int first_rows[2], rows, first_step, steps, width;
  // This warp's number among the loaders, which is negative in the other warpgroup.
  int loader;

  __device__ __forceinline__ bool loads() const { return loader >= 0 && loader < Stages::kLoaders; }
  __device__ __forceinline__ int column_of(int step) const {
    return (first_step + step) * Stages::kStepColumns;
  }
  // As the tensor map counts.
  __device__ __forceinline__ int element_of(int step) const {
    return column_of(step) >> Stages::kIsPacked;
  }

  // Calls visit(the place in a StepGroups, the offset, whether there is one) for a lane's share of
  // a step's scales, which is eight rows at a time.
  template <typename Visit>
  __device__ __forceinline__ void each_group(int step, Visit visit) const {
    const int lane = threadIdx.x % kWarp;
    const int row = (lane % 8 < 4 ? first_rows[0] : first_rows[1]) + lane % 4 * 8;
    const int places = groups.is_by_word ? 8 : 2,
              columns = groups.is_by_word ? kPackedWord : kPackedBlock;
#pragma unroll
    for (int first = 0; first < 8; first += 4) {
      const int place = first + lane / 8, column = column_of(step) + place * columns;
      const bool exists = row < rows && column < width;
      if (place < places) {
        visit(place * kTileRows + lane % 8 * 8, exists ? groups.offset_of(column) + row : 0,
              exists);
      }
    }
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
#pragma unroll
    for (int i = 0; i < Stages::kPanels; ++i) {
      inputs.copy(step * Stages::kPanels + i, stage * Stages::kPanels + i);
    }
    if constexpr (Stages::kIsPacked) {
      auto& own = stages.groups[stage];
      each_group(step, [&](int place, int64_t offset, bool exists) {
        copy_async(shared_address(own.scales) + 2 * place, groups.scales + offset, exists);
        if (!groups.zeros) return;
        copy_async(shared_address(own.zeros) + 2 * place, groups.zeros + offset, exists);
      });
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

  // Up to a few steps past the ring go to the L2 cache. That is coherent, so this is safe even
  // while another kernel writes the weights.
  __device__ __forceinline__ void prefetch_weights(int first) const {
    constexpr int kAhead = 4;
    if (loader == -4 && elect_one_lane()) {  // the first warp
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
      if constexpr (Stages::kIsPacked) {
        each_group(step, [&](int, int64_t offset, bool) {
          prefetch_line(groups.scales + offset);
          if (groups.zeros) prefetch_line(groups.zeros + offset);
        });
      }
    });
    if (gains && threadIdx.x < 2 * Stages::kPanels * steps) {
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
    if (kSplit == 1) return;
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
