// For each row of logits, the log-probability of a given token and of the likeliest ones.
#pragma once

#include "threshold.cuh"

namespace sglang {

// A block for each row. A row of `out` has the given token's value, and then those of `top_ids`.
// Ties go to the lower id. A NaN among the logits, or a token that is out of range, gives NaN.
template <typename T, int kVec, int kThreads>
__global__ void __launch_bounds__(kThreads)
    logprobs(float* out, int* top_ids, const T* logits, const int* tokens, int64_t out_stride,
             int64_t ids_stride, int64_t row_stride, int vocabulary, int top) {
  const int64_t request = blockIdx.x;
  const BlockRow<T, kVec, kThreads> row{logits + request * row_stride, vocabulary};
  out += request * out_stride;

  // A rank orders the values, and then the ids backwards. 0 is below every rank.
  auto own_best_below = [&](uint64_t limit) {
    uint64_t best = 0;
    row.template each_vector<kThreads>(0, vocabulary, [&](const Vec<T, kVec>& values, int first) {
#pragma unroll
      for (int i = 0; i < kVec; ++i) {
        const uint64_t rank = uint64_t{to_key(values[i])} << 32 | ~uint32_t(first + i);
        if (rank < limit) best = max(best, rank);
      }
    });
    return best;
  };

  await_predecessor();
  uint64_t own_best = own_best_below(UINT64_MAX);
  uint64_t best = group_reduce<kThreads, kThreads>(own_best, Max{});
  const float largest = from_key(best >> 32);
  float mass = 0;
  row.template each_vector<kThreads>(0, vocabulary, [&](const Vec<T, kVec>& values, int) {
#pragma unroll
    for (int i = 0; i < kVec; ++i) mass += __expf(values[i] - largest);
  });
  const float log_mass = logf(group_reduce<kThreads, kThreads>(mass, Sum{}));
  if (threadIdx.x == 0) {
    const int token = tokens[request];
    const bool known = token >= 0 && token < vocabulary;
    out[0] = known ? static_cast<float>(row.data[token]) - largest - log_mass : NAN;
  }

  for (int place = 0; place < top; ++place) {
    if (place > 0) {
      __syncthreads();
      best = group_reduce<kThreads, kThreads>(own_best, Max{});
    }
    if (own_best != best) continue;
    top_ids[request * ids_stride + place] = ~static_cast<uint32_t>(best);
    out[1 + place] = from_key(best >> 32) - largest - log_mass;
    if (place + 1 < top) own_best = own_best_below(best);
  }
}

}  // namespace sglang
