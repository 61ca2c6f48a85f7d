// The shared memory of Hopper's tiled product with packed weights, and the warpgroup that fills it.
#pragma once

#include "../common/tensor_core.cuh"
#include "../common/wgmma.cuh"
#include "packed_job.cuh"

namespace sglang {

constexpr int kBlockWords = kPackedBlock / kPackedWord;

// One block of 128 columns.
template <typename T, int kRows, int kTokens>
struct PackedStage {
  Panel<kTokens> inputs[2];
  // For each lane of a quad.
  uint4 words[kRows][4];
  // For each word, or only in the first place if all four are in one group.
  T scales[kBlockWords][kRows], zeros[kBlockWords][kRows];
};

template <typename T, int kRows, int kTokens, int kStages>
struct PackedMemory {
  union {
    PackedStage<T, kRows, kTokens> stages[kStages];
    // Once all is multiplied. The padding keeps a warp's stores in different banks.
    float sums[kTokens][kRows + 4];
  };
  // Each column's row of the output, and of the input. Both are -1 for padding.
  int tokens[kTokens], input_rows[kTokens];
  float factors[kTokens];
  Ring<kStages> ring;
};

// A thread's share of copying a stage. Without TMA, the inputs may be any rows. The plan has
// checked that the rows' starts fit 31 bits, in units of 16 bytes.
template <typename T, int kRows, int kTokens>
class PackedCopier {
 public:
  using Job = PackedJob<T, kRows, kTokens>;

  __device__ __forceinline__ PackedCopier(const Job& job, const int (&input_rows)[kTokens])
      : job_(job), policy_(cache_policy(gridDim.y == 1 || (job.expert_ids && kTokens < 64))) {
#pragma unroll
    for (int i = 0; i < kRows / 32; ++i) {
      weights_[i] =
          computed_now(job.row_at(threadIdx.x / 4 + 32 * i) * int(job.weight_stride / 16));
    }
#pragma unroll
    for (int i = 0; i < kTokens / 8; ++i) {
      const int row = input_rows[threadIdx.x / 16 + 8 * i];
      inputs_[i] = computed_now(row < 0 ? -1 : row * int(job.input_stride / 8));
    }
  }

  __device__ __forceinline__ void copy(PackedStage<T, kRows, kTokens>& stage, int first) const {
    const unsigned thread = threadIdx.x;
    const uint32_t words = shared_address(&stage.words[thread / 4][thread % 4]);
    each_row(weights_, job_.weight + first / 2 + thread % 4 * 16, [&](int i, const void* from) {
      copy_async(words + i * 32 * sizeof(stage.words[0]), from, true, policy_);
    });
    copy_groups(stage, first);
    const int column = first + thread % 16 * 8;
    const uint32_t inputs =
        shared_address(&stage.inputs[thread / 8 % 2].chunk(thread / 16, thread % 8));
    each_row(inputs_, job_.input + min(column, job_.width - 8), [&](int i, const void* from) {
      // Padding keeps whatever the stage had, since its sums are dropped.
      if (inputs_[i] >= 0) copy_async(inputs + i * 8 * kPanelRowBytes, from, column < job_.width);
    });
  }

 private:
  // Several addresses come first, or each copy would wait for the last one's registers.
  template <int kCount, typename Copy>
  __device__ __forceinline__ static void each_row(const int (&starts)[kCount], const void* base,
                                                  Copy copy) {
    constexpr int kBatch = kCount < 4 ? kCount : 4;
    const uint4* vectors = computed_now(static_cast<const uint4*>(base));
#pragma unroll
    for (int first = 0; first < kCount; first += kBatch) {
      const uint4* rows[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) rows[i] = computed_now(vectors + starts[first + i]);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) copy(first + i, rows[i]);
    }
  }

  // A thread takes eight rows of one word.
  __device__ __forceinline__ void copy_groups(PackedStage<T, kRows, kTokens>& stage,
                                              int first) const {
    const int word = threadIdx.x * 8 / kRows, place = threadIdx.x * 8 % kRows;
    const Groups<T>& groups = job_.groups;
    if (word >= (groups.is_by_word ? kBlockWords : 1)) return;
    const int64_t offset =
        groups.offset_of(min(first + word * kPackedWord, job_.width - 1)) + job_.row_at(place, 8);
    copy_async(shared_address(&stage.scales[word][place]), groups.scales + offset, true);
    if (!groups.zeros) return;
    copy_async(shared_address(&stage.zeros[word][place]), groups.zeros + offset, true);
  }

  const Job& job_;
  uint64_t policy_;
  int weights_[kRows / 32], inputs_[kTokens / 8];
};

}  // namespace sglang
