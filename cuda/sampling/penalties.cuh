// Copies logits to fp32, with the penalties and biases of the tokens that each row lists.
#pragma once

#include "../common/common.cuh"

namespace sglang {

// Entries starts[row] to starts[row + 1] list distinct tokens. `last_tokens` may be null; it counts
// one more token for each row. A row of `settings` is frequency, presence and repetition.
// A block takes kColumns columns of row blockIdx.x.
template <typename T, int kColumns, int kThreads>
__global__ void __launch_bounds__(kThreads)
    penalties(float* out, const T* logits, const float* settings, const int* starts,
              const int* tokens, const int* counts, const float* biases, const int* last_tokens,
              int64_t out_stride, int64_t row_stride, int64_t settings_stride, int vocabulary,
              int entries) {
  const int64_t row = blockIdx.x;
  const int begin = block_in_y_and_z() * kColumns, end = min(begin + kColumns, vocabulary);
  out += row * out_stride, logits += row * row_stride, settings += row * settings_stride;

  await_predecessor();
#pragma unroll 8
  for (int column = begin + threadIdx.x; column < end; column += kThreads) {
    out[column] = static_cast<float>(logits[column]);
  }
  __syncthreads();

  auto write = [&](int token, int count, float bias) {
    if (token < begin || token >= end) return;
    float logit = static_cast<float>(logits[token]);
    if (count > 0) {
      logit -= settings[0] * count + settings[1];
      logit = logit < 0 ? logit * settings[2] : logit / settings[2];
    }
    out[token] = logit + bias;
  };
  const int last = last_tokens ? last_tokens[row] : -1, stop = min(starts[row + 1], entries);
  bool lists_last = false;
  for (int64_t i = int64_t{max(starts[row], 0)} + threadIdx.x; i < stop; i += kThreads) {
    lists_last |= tokens[i] == last;
    write(tokens[i], counts[i] + (tokens[i] == last), biases[i]);
  }
  if (!__syncthreads_or(lists_last) && threadIdx.x == 0) write(last, 1, 0.f);
}

}  // namespace sglang
