// The online softmax of two rows, whose scores for a block of keys are a wgmma result.
#pragma once

#include <cfloat>

#include "../common/reduce.cuh"

namespace sglang {

constexpr int kBlockKeys = 128, kBlockScores = kBlockKeys / 2;
// TMA copies a block in this many keys at a time, each box from one page.
constexpr int kBoxKeys = 16;

// Which of a block's keys may be seen. A mask has a bit for each of a thread's 32 columns.
struct BlockKeys {
  // Clear for a box whose page is missing.
  uint32_t present;
  // How many keys the tile's first token sees, and how many the sequence has, from this block on.
  int seen, remaining;

  __device__ __forceinline__ bool all_visible() const {
    return present == ~0u && seen >= kBlockKeys;
  }

  // The slots after a sequence's end may hold NaN, which a weight of zero would not remove. So the
  // last box is copied from further back in its page, and ends with the sequence's last key.
  __device__ __forceinline__ uint32_t visible_to(int token) const {
    const int limit = seen + token;
    const int last_box = remaining & -kBoxKeys, shift = last_box + kBoxKeys - remaining;
    const uint32_t shifted = before(limit + shift) & ~before(last_box + shift);
    return (before(min(limit, last_box)) | shifted) & present;
  }

 private:
  __device__ __forceinline__ static uint32_t before(int column) {
    column = min(max(column, 0), kBlockKeys);
    const int own = column / 8 * 2 + min(max(column % 8 - int(threadIdx.x % 4) * 2, 0), 2);
    return __funnelshift_lc(~0u, 0, own);
  }
};

struct Softmax {
  // A peak may lag the row's true maximum by so many powers of two. The weights then exceed 1,
  // which does no harm, and most blocks need not rescale what has been summed.
  static constexpr float kSlack = 8;

  float peak[2] = {-FLT_MAX, -FLT_MAX};
  // This thread's part of the sum of the weights.
  float mass[2] = {};
  // What the last update multiplied earlier weights by.
  float decay[2] = {1, 1};

  __device__ __forceinline__ static int row_of(int element) { return element / 2 % 2; }

  __device__ __forceinline__ static void mask(float (&scores)[kBlockScores], int row,
                                              uint32_t visible) {
#pragma unroll
    for (int bit = 0; bit < 32; ++bit) {
      if (!(visible & 1u << bit)) scores[bit / 2 * 4 + row * 2 + bit % 2] = -INFINITY;
    }
  }

  // Turns scores into weights. `scale` is positive, and includes log2(e).
  __device__ __forceinline__ void update(float (&scores)[kBlockScores], float scale) {
    float tops[4] = {scores[0], scores[1], scores[2], scores[3]}, sums[4];
#pragma unroll
    for (int i = 4; i < kBlockScores; ++i) tops[i % 4] = fmaxf(tops[i % 4], scores[i]);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float top = scale * warp_reduce<4>(fmaxf(tops[2 * row], tops[2 * row + 1]), Max{});
      const float raised = top > peak[row] + kSlack ? top : peak[row];
      decay[row] = fast_exp2(peak[row] - raised);
      peak[row] = raised;
    }
#pragma unroll
    for (int i = 0; i < kBlockScores; ++i) {
      scores[i] = fast_exp2(fmaf(scores[i], scale, -peak[row_of(i)]));
      sums[i % 4] = i < 4 ? scores[i] : sums[i % 4] + scores[i];
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      mass[row] = fmaf(mass[row], decay[row], sums[2 * row] + sums[2 * row + 1]);
    }
  }

  template <int kSize>
  __device__ __forceinline__ void rescale(float (&total)[kSize]) const {
    if (__all_sync(kAllLanes, decay[0] == 1 && decay[1] == 1)) return;
#pragma unroll
    for (int i = 0; i < kSize; ++i) total[i] *= decay[row_of(i)];
  }
};

}  // namespace sglang
