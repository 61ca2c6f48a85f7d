// What Hopper's linear layer does differently for weights of four bits.
//
// A step has four times as many weights as in 16 bits, so each instruction counts. The gains are
// applied in registers. If a whole block of columns has one scale, that is applied to its sum.
#pragma once

#include "../common/packed_weights.cuh"
#include "linear_stages.cuh"

namespace sglang {

template <typename T, int kTokens, int kSplit, int kStages>
using PackedLinearStages = LinearStages<T, uint8_t, kTokens, kSplit, kStages>;

// A lane's share of a step: 16 bytes of each token and of the gains, and eight rows' scales and
// zero points. Padding tokens keep whatever the stage had, since their sums are dropped.
template <typename T, int kTokens, typename Stages>
class PackedInputCopier {
 public:
  // `input` and `gains` are at the block's first token and column.
  __device__ __forceinline__ PackedInputCopier(Stages& stages, const T* input, const T* gains,
                                               int64_t stride, int tokens, int first_column,
                                               int width, const Groups<T>& groups, int2 first_rows,
                                               int rows)
      : groups_(groups), stride_(stride), tokens_(tokens), width_(width) {
    const int lane = threadIdx.x % kWarp, panel = lane / 8, chunk = lane % 8;
    input_ = computed_now(input + 8 * lane);
    gains_ = computed_now(gains ? gains + 8 * lane : nullptr);
    columns_ = computed_now(width - first_column - 8 * lane);
    inputs_to_ = computed_now(shared_address(&stages.inputs[panel].chunk(0, chunk)));
    gains_to_ = computed_now(shared_address(&stages.gains[panel][chunk]));
    groups_to_ = computed_now(shared_address(stages.groups[0].scales[panel] + 8 * chunk));
    // What is past the last row or column takes the last one's, since it must be finite.
    row_ = computed_now(min((chunk < 4 ? first_rows.x : first_rows.y) + chunk % 4 * 8, rows - 8));
    group_column_ =
        computed_now(first_column + panel * (groups.is_by_word ? kPackedWord : kPackedBlock));
  }

  __device__ __forceinline__ void prefetch(int step) const {
    each_group(step, [](const T* from, int) { prefetch_line(from); });
  }

  __device__ __forceinline__ void copy(int step, int stage) const {
    const int column = step * Stages::kStepColumns;
    const bool exists = column < columns_;
    const uint32_t to = inputs_to_ + stage * Stages::kPanels * sizeof(Panel<kTokens>);
    const T* from = input_ + column;
#pragma unroll
    for (int token = 0; token < kTokens; ++token, from += stride_) {
      if ((token == 1 || token % 4 == 0) && token >= tokens_) break;
      if (token < tokens_) copy_async((to ^ token % 8 * 16) + token * kPanelRowBytes, from, exists);
    }
    if (gains_) {
      copy_async(gains_to_ + stage * Stages::kPanels * kPanelRowBytes, gains_ + column, exists);
    }
    each_group(step, [&](const T* own, int bytes) {
      copy_async(groups_to_ + stage * sizeof(StepGroups<T>) + bytes, own, true);
    });
  }

 private:
  // Calls visit(eight values, their offset from the lane's first place in a StepGroups).
  template <typename Visit>
  __device__ __forceinline__ void each_group(int step, Visit visit) const {
    auto of_block = [&](int block) {
      const int column = group_column_ + step * Stages::kStepColumns + block * kPackedBlock;
      const int64_t offset = groups_.offset_of(min(column, width_ - 1)) + row_;
      const int bytes = block * 4 * kTileRows * sizeof(T);
      visit(groups_.scales + offset, bytes);
      if (groups_.zeros) visit(groups_.zeros + offset, bytes + sizeof(StepGroups<T>) / 2);
    };
    if (groups_.is_by_word || threadIdx.x % kWarp < 16) of_block(0);
    if (groups_.is_by_word) of_block(1);
  }

  Groups<T> groups_;
  const T *input_, *gains_;
  int64_t stride_;
  uint32_t inputs_to_, gains_to_, groups_to_;
  int tokens_, width_, columns_, row_, group_column_;
};

// A warp takes one of a step's two blocks of columns, and half of its rows: two of mma's tiles.
// It then reads the inputs half as often as it would with one tile and both blocks.
template <typename T, int kTokens, int kSplit, int kStages>
class PackedMultiplier {
  using Stages = PackedLinearStages<T, kTokens, kSplit, kStages>;
  static constexpr int kEights = kTokens / 8;

 public:
  __device__ __forceinline__ explicit PackedMultiplier(Stages& stages) : stages_(stages) {}

  template <bool kIsMxfp4, bool kIsByWord, bool kHasGains>
  __device__ __forceinline__ void run(int steps) {
    const int row = 32 * half_ + lane_ / 4;
    const uint32_t weights_at =
        computed_now(shared_address(&stages_.weights[0].chunk(row, 4 * block_ + lane_ % 4)));
    const uint32_t inputs_at =
        computed_now(shared_address(&stages_.inputs[2 * block_].chunk(lane_ % 8, lane_ / 8)));
    const uint32_t gains_at = computed_now(shared_address(&stages_.gains[2 * block_][lane_ / 8]));
    const uint32_t groups_at =
        computed_now(shared_address(&stages_.groups[0].scales[block_ * (kIsByWord ? 4 : 1)][row]));
    Cursor<kStages> at;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, at.advance()) {
      const uint4* own = &shared_at<uint4>(weights_at + at.stage * sizeof(Panel<kTileRows>));
      const T* groups = &shared_at<T>(groups_at + at.stage * sizeof(StepGroups<T>));
      const uint32_t inputs = inputs_at + at.stage * Stages::kPanels * sizeof(Panel<kTokens>);
      const uint32_t gains = gains_at + at.stage * Stages::kPanels * kPanelRowBytes;
      stages_.ring.await(at);
      const uint4 words[4] = {own[0], own[64], own[128], own[192]};
      Widener<T, kIsMxfp4> wideners[4];
      float sums[2][kEights][4] = {};
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        const T* scales = groups + kIsByWord * word * kTileRows;
        uint32_t x[kEights][4], own_gains[4];
        if (kHasGains) load_matrices<false>(own_gains, gains + 64 * word);
#pragma unroll
        for (int eight = 0; eight < kEights; ++eight) {
          const int offset = word / 2 * sizeof(Panel<kTokens>) + eight * sizeof(Panel<8>);
          load_matrices<false>(x[eight], (inputs ^ word % 2 * 64) + offset);
          if (kHasGains) apply_gains(x[eight], own_gains, squares_[eight]);
        }
#pragma unroll
        for (int tile = 0; tile < 2; ++tile) {
          auto widen = [&](int i) {
            if (kIsByWord || !word) wideners[i] = {scales[8 * i], scales[8 * i + 8 * kTileRows]};
            const uint32_t codes = word_of(words[i], word);
            return kIsByWord ? wideners[i].weights(codes) : wideners[i].numbers(codes);
          };
          const uint4 upper = widen(2 * tile), lower = widen(2 * tile + 1);
#pragma unroll
          for (int eight = 0; eight < kEights; ++eight) {
            float (&part)[4] = (kIsByWord ? totals_ : sums)[tile][eight];
            mma_eight<T>(part, upper, lower, {x[eight][0], x[eight][1], x[eight][2], x[eight][3]});
#pragma unroll
            for (int i = 0; i < 4 * (!kIsByWord && word == 3); ++i) {
              totals_[tile][eight][i] += part[i] * float(scales[16 * tile + i / 2 * 8]);
            }
          }
        }
      }
      if (step + kStages < steps) {  // nothing is loaded after the last lap
        fence_async_proxy();         // TMA will overwrite the weights that were just read
        stages_.ring.release_as_thread(at.stage);
      }
    }
    factor_ = kIsByWord ? weights_factor<T>(kIsMxfp4) : Widener<T, false>::kNumbersFactor;
  }

  // The two warps of a half trade a tile, after which each has 16 rows, as wgmma would give them.
  __device__ __forceinline__ void finish(float (&products)[kTokens / 2]) {
    auto* traded = reinterpret_cast<Vec<float, 4>(*)[kWarpgroup]>(stages_.inputs);
    named_sync(1, kWarpgroup);
#pragma unroll
    for (int eight = 0; eight < kEights; ++eight) {
      traded[eight][threadIdx.x ^ kWarp] = Vec<float, 4>::from(
          [&](int i) { return block_ ? totals_[0][eight][i] : totals_[1][eight][i]; });
    }
    named_sync(1, kWarpgroup);
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i) {
      const float own = block_ ? totals_[1][i / 4][i % 4] : totals_[0][i / 4][i % 4];
      products[i] = (traded[i / 4][threadIdx.x][i % 4] + own) * factor_;
    }
  }

  __device__ __forceinline__ void write_squares() const {
    const int token = lane_ / 4;
    if (lane_ % 4 != token / 2) return;
#pragma unroll
    for (int eight = 0; eight < kEights; ++eight) {
      const float (&own)[4] = squares_[eight];
      stages_.warp_squares[threadIdx.x / kWarp][8 * eight + token] =
          token % 2 ? (half_ ? own[3] : own[1]) : (half_ ? own[2] : own[0]);
    }
  }

 private:
  // The inputs' products with themselves have their squares on the diagonals. Each of the two warps
  // that read the same inputs takes half of their columns.
  __device__ __forceinline__ void apply_gains(uint32_t (&x)[4], const uint32_t (&gains)[4],
                                              float (&squares)[4]) const {
    mma<T>(squares, x[0], x[1], x[2], x[3], half_ ? x[1] : x[0], half_ ? x[3] : x[2]);
#pragma unroll
    for (int i = 0; i < 4; ++i) x[i] = multiply_bf16_pairs(x[i], gains[i]);
  }

  template <typename Value>
  __device__ __forceinline__ static const Value& shared_at(uint32_t address) {
    return *static_cast<const Value*>(__cvta_shared_to_generic(address));
  }

  Stages& stages_;
  const int lane_ = threadIdx.x % kWarp, block_ = threadIdx.x / kWarp % 2;
  const int half_ = threadIdx.x / kWarp / 2;
  float totals_[2][kEights][4] = {}, squares_[kEights][4] = {}, factor_;
};

// As multiply_stages. With gains, it also hands over the squares of the first `pairs` pairs.
template <typename T, int kTokens, int kSplit, int kStages>
__device__ __forceinline__ void multiply_packed(
    float (&products)[kTokens / 2], PackedLinearStages<T, kTokens, kSplit, kStages>& stages,
    int steps, const Groups<T>& groups, bool has_gains, int rank, int pairs) {
  PackedMultiplier<T, kTokens, kSplit, kStages> multiplier(stages);
  auto run = [&](auto gains) {
    if (!groups.is_by_word) {
      multiplier.template run<false, false, gains.value>(steps);
    } else if (groups.is_mxfp4) {
      multiplier.template run<true, true, gains.value>(steps);
    } else {
      multiplier.template run<false, true, gains.value>(steps);
    }
  };
  if (std::is_same_v<T, __nv_bfloat16> && has_gains) {
    run(std::true_type{});
    multiplier.write_squares();
    stages.hand_over_squares(rank, pairs);
  } else {
    run(std::false_type{});
  }
  multiplier.finish(products);
}

}  // namespace sglang
