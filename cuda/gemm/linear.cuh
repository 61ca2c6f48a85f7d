// A linear layer for a few tokens, which is memory-bound, fused with the ops before and after it:
//   out = residual + scale * gate(weight @ rmsnorm(input) + bias)
#pragma once

#include "../common/fp8.cuh"
#include "../common/tensor_core.cuh"

namespace sglang {

constexpr int kLinearRows = 16, kLinearTokens = 8;

// A block takes 16 rows of weights (if gated, 8 gate rows and the matching 8 up rows) and kTokens
// tokens, and its warps divide the columns. Weights are loaded straight into tensor-core fragments.
//
// RMSNorm's weights multiply the input, and its 1 / rms multiplies the result. The values in
// between could overflow fp16, so this is for bf16 only. With `constant_weight`, the first weights
// are loaded while the previous kernel is still running.
template <typename T, typename W, bool kTensorCores, bool kNorm, int kRows, int kTokens,
          int kChunks, int kThreads>
__global__ void __launch_bounds__(kThreads, 2)
    linear(T* out, const T* input, const W* weight, const T* bias, const T* gains,
           const T* residual, int64_t out_stride, int64_t input_stride, int64_t weight_stride,
           int64_t residual_stride, int tokens, int outputs, int width, int gated, int gelu,
           int constant_weight, float eps, float scale, const float* weight_scales,
           int64_t weight_row_stride, int64_t weight_group_stride, int weight_row_shift) {
  static_assert(kRows == kLinearRows && kTokens == kLinearTokens,
                "the plan sizes the grid by these");
  static_assert(!kNorm || (kTensorCores && std::is_same_v<T, __nv_bfloat16>));
  constexpr int kWarps = kThreads / kWarp, kRound = kWarps * kChunks * 32;
  __shared__ float sums[kWarps][kLinearRows + 1][kTokens];  // the last row has the sums of squares
  const int warp = threadIdx.x / kWarp, g = threadIdx.x % kWarp / 4, t = threadIdx.x % 4;
  const int first_output = blockIdx.x * (gated ? kLinearRows / 2 : kLinearRows);
  const int first_token = block_in_y_and_z() * kTokens;
  const int64_t upper_row = min(first_output + g, outputs - 1);
  const int64_t lower_row = gated ? upper_row + outputs : min(first_output + g + 8, outputs - 1);
  const W *upper = weight + upper_row * weight_stride, *lower = weight + lower_row * weight_stride;
  constexpr bool kScaled = std::is_same_v<W, Fp8>;
  // For element i of a thread's four products.
  auto scale_of = [&](int i, int column) {
    const Scales scales{weight_scales, weight_row_stride, weight_group_stride, weight_row_shift};
    return scales.at(i < 2 ? upper_row : lower_row, min(column, width - 1) / kScaleGroup);
  };

  // The output element that this thread writes, if any.
  const int own_row = threadIdx.x % kLinearRows, own_token = threadIdx.x / kLinearRows;
  const int output = first_output + own_row;
  const int64_t token = first_token + own_token;
  const bool finishes = own_token < kTokens && token < tokens && output < outputs &&
                        (!gated || own_row < kLinearRows / 2);

  // A warp takes whole cache lines: two chunks of 32 columns side by side.
  auto column_of = [&](int start, int chunk) {
    return start + (chunk / 2 * kWarps + warp) * 64 + chunk % 2 * 32 + t * 8;
  };
  [[maybe_unused]] uint4 uppers[kChunks], lowers[kChunks];
  auto request_weights = [&](int start) {
#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
      const int column = column_of(start, c);
      uppers[c] = stream_in<8 * sizeof(W)>(upper + column, column < width);
      lowers[c] = stream_in<8 * sizeof(W)>(lower + column, column < width);
    }
  };

  if (!kTensorCores || !constant_weight) await_predecessor();
  if constexpr (kTensorCores) request_weights(0);
  if (kNorm && threadIdx.x * 16 < width) prefetch_line(gains + threadIdx.x * 16);
  if (kTensorCores && constant_weight) await_predecessor();

  T own_bias{}, up_bias{}, own_residual{};
  if (finishes && bias) own_bias = bias[output];
  if (finishes && bias && gated) up_bias = bias[outputs + output];
  if (finishes && residual) own_residual = residual[token * residual_stride + output];

  float products[4] = {}, squares[4] = {};
  if constexpr (kTensorCores) {
    // Lanes past the last token reload that token, which is cheaper than masking them.
    const T* row = input + min(first_token + g, tokens - 1) * input_stride;
    for (int start = 0; start < width; start += kRound) {
      uint4 values[kChunks] = {};
#pragma unroll
      for (int c = 0; c < kChunks; ++c) {
        const int column = column_of(start, c);
        if (column < width) values[c] = *reinterpret_cast<const uint4*>(row + column);
      }
#pragma unroll
      for (int c = 0; c < kChunks; ++c) {
        uint4 x = values[c];
        if constexpr (kNorm) {
          // The diagonal of x times its own transpose holds each token's sum of squares.
          mma<T>(squares, x.x, 0, x.y, 0, x.x, x.y);
          mma<T>(squares, x.z, 0, x.w, 0, x.z, x.w);
          const uint4 gain =
              *reinterpret_cast<const uint4*>(gains + min(column_of(start, c), width - 8));
          x = {multiply_bf16_pairs(x.x, gain.x), multiply_bf16_pairs(x.y, gain.y),
               multiply_bf16_pairs(x.z, gain.z), multiply_bf16_pairs(x.w, gain.w)};
        }
        if constexpr (kScaled) {
          float unscaled[4] = {};
          mma_eight<T>(unscaled, widen_eight<T>(uppers[c]), widen_eight<T>(lowers[c]), x);
#pragma unroll
          for (int i = 0; i < 4; ++i) products[i] += unscaled[i] * scale_of(i, column_of(start, c));
        } else {
          mma_eight<T>(products, uppers[c], lowers[c], x);
        }
      }
      if (start + kRound < width) request_weights(start + kRound);
    }
  } else {
    for (int column = warp; column < width; column += kWarps) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const T* row = input + min(first_token + 2 * t + i % 2, tokens - 1) * input_stride;
        float value = static_cast<float>((i < 2 ? upper : lower)[column]);
        if constexpr (kScaled) value *= scale_of(i, column);
        products[i] += value * static_cast<float>(row[column]);
      }
    }
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) sums[warp][g + i / 2 * 8][2 * t + i % 2] = products[i];
  if (kNorm && t == g / 2) sums[warp][kLinearRows][g] = g % 2 ? squares[1] : squares[0];
  __syncthreads();

  if (!finishes) return;
  auto total = [&](int row) {
    float sum = 0;
#pragma unroll
    for (int w = 0; w < kWarps; ++w) sum += sums[w][row][own_token];
    return sum;
  };
  const float rstd = kNorm ? rsqrtf(total(kLinearRows) / width + eps) : 1.f;
  float y = total(own_row) * rstd + static_cast<float>(own_bias);
  if (gated)
    y = y / (1 + expf(-sigmoid_input(y, gelu))) *
        (total(own_row + 8) * rstd + static_cast<float>(up_bias));
  out[token * out_stride + output] = static_cast<T>(static_cast<float>(own_residual) + scale * y);
}

}  // namespace sglang
