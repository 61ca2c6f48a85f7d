// Chooses each token's experts, by softmax or by sigmoid.
#pragma once

#include <climits>
#include <cmath>

#include "../common/reduce.cuh"

namespace sglang {

// One warp per token. Each lane keeps kCached scores in registers, and recomputes any others in
// each round. Ties go to the lower id and a NaN ranks last, so ids are distinct and in range.
template <typename T, bool kSigmoid, int kCached, int kThreads>
__global__ void __launch_bounds__(kThreads)
    moe_routing(float* weights, int* ids, const T* logits, const float* bias, int64_t tokens,
                int64_t weights_stride, int64_t ids_stride, int64_t logits_stride, int experts,
                int top_k, int renormalize, float soft_cap) {
  const int64_t token = int64_t{blockIdx.x} * (kThreads / kWarp) + threadIdx.x / kWarp;
  const int lane = threadIdx.x % kWarp;
  weights += token * weights_stride;
  ids += token * ids_stride;
  logits += token * logits_stride;

  auto unbiased = [&](float x) {
    if constexpr (kSigmoid) return 1 / (1 + expf(-x));
    return soft_cap != 0 ? tanhf(x / soft_cap) * soft_cap : x;
  };
  auto score = [&](float x, int expert) {
    return fmaxf(unbiased(x) + (bias ? bias[expert] : 0.f), -INFINITY);
  };

  await_predecessor();
  if (token >= tokens) return;
  float cached[kCached];
#pragma unroll
  for (int i = 0; i < kCached; ++i) {
    cached[i] = static_cast<float>(logits[min(i * kWarp + lane, experts - 1)]);
  }
#pragma unroll
  for (int i = 0; i < kCached; ++i) {
    if (i * kWarp + lane < experts) cached[i] = score(cached[i], i * kWarp + lane);
  }
  auto for_each_score = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < kCached; ++i) {
      if (i * kWarp + lane < experts) visit(cached[i], i * kWarp + lane);
    }
    for (int expert = kCached * kWarp + lane; expert < experts; expert += kWarp) {
      visit(score(static_cast<float>(logits[expert]), expert), expert);
    }
  };

  // Each round picks the best expert that ranks below the previous pick.
  uint32_t last_key = UINT_MAX;
  int last_id = -1;
  float peak = 0, chosen_sum = 0;
  for (int round = 0; round < top_k; ++round) {
    uint32_t best_key = 0;
    int best_id = INT_MAX;
    for_each_score([&](float value, int expert) {
      const uint32_t key = to_key(value);
      if (key > best_key && (key < last_key || (key == last_key && expert > last_id))) {
        best_key = key;
        best_id = expert;
      }
    });
    last_key = __reduce_max_sync(kAllLanes, best_key);
    last_id = __reduce_min_sync(kAllLanes, best_key == last_key ? best_id : INT_MAX);
    if (round == 0) peak = from_key(last_key);
    if (round % kWarp == lane) {
      const float weight = kSigmoid ? unbiased(static_cast<float>(logits[last_id]))
                                    : expf(from_key(last_key) - peak);
      ids[round] = last_id;
      weights[round] = weight;
      chosen_sum += weight;
    }
  }

  if (kSigmoid && !renormalize) return;
  float sum = renormalize ? chosen_sum : 0;
  if (!renormalize) for_each_score([&](float value, int) { sum += expf(value - peak); });
  sum = warp_reduce(sum, Sum{});
  for (int round = lane; round < top_k && sum != 0; round += kWarp) weights[round] /= sum;
}

}  // namespace sglang
