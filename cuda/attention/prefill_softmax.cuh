// The online softmax of two rows, whose scores for a block of keys are a wgmma result.
#pragma once

#include <cfloat>

#include "../common/reduce.cuh"

namespace sglang {

// Which of a block's keys may be seen. A mask has a bit for each of a thread's columns.
template <int kKeys>
struct BlockKeys {
  static constexpr uint32_t kAll = ~0u >> (32 - kKeys / 4);

  // Clear for a key whose page is missing.
  uint32_t present;
  // How many keys the tile's first token sees, from this block on. Each later token sees one more,
  // but only the last `window` of them.
  int seen, window;

  // The key that a bit stands for, in the threads whose number is `quarter` modulo 4.
  __device__ __forceinline__ static int key_of(int bit, int quarter) {
    return bit / 2 * 8 + quarter * 2 + bit % 2;
  }

  __device__ __forceinline__ bool all_visible_to(int first_token, int tokens) const {
    return present == kAll && seen + first_token >= kKeys &&
           seen + first_token + tokens - 1 <= window;
  }

  __device__ __forceinline__ uint32_t visible_to(int token) const {
    return before(seen + token) & ~before(seen + token - window) & present;
  }

  __device__ __forceinline__ static uint32_t before(int key) {
    const int end = min(max(key, 0), kKeys);
    const int own = end / 8 * 2 + min(max(end % 8 - int(threadIdx.x % 4) * 2, 0), 2);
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

  template <int kBlockScores>
  __device__ __forceinline__ static void mask(float (&scores)[kBlockScores], int row,
                                              uint32_t visible) {
#pragma unroll
    for (int bit = 0; bit < kBlockScores / 2; ++bit) {
      if (!(visible & 1u << bit)) scores[bit / 2 * 4 + row * 2 + bit % 2] = -INFINITY;
    }
  }

  // Turns scores into weights. `scale` is positive, and includes log2(e).
  template <int kBlockScores>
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
