// A PackedJob for any GPU.
#pragma once

#include "../common/tensor_core.cuh"
#include "packed_job.cuh"

namespace sglang {

// A lane's share of 128 columns of a tile: the rows g and g + 8 of both its halves.
template <typename T>
struct PackedStep {
  uint4 words[4];
  // Lane t of a quad holds those of word t.
  T scales[4], zeros[4];

  __device__ __forceinline__ void request(const uint8_t* weight, int64_t stride,
                                          const Groups<T>& groups, const int (&rows)[4], int column,
                                          int width) {
    const int t = threadIdx.x % 4;
    const int64_t group = groups.offset_of(min(column + t * kPackedWord, width - 1));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      words[i] = stream_in<16>(weight + rows[i] * stride + column / 2 + 16 * t, column < width);
      scales[i] = groups.scales[group + rows[i]];
      zeros[i] = groups.zeros ? groups.zeros[group + rows[i]] : T(kDefaultZero);
    }
  }

  // `inputs` has, for each eight tokens and each word, the lane's eight adjacent columns.
  template <bool kIsMxfp4, int kEights>
  __device__ __forceinline__ void multiply(float (&sums)[2][kEights][4],
                                           const uint4 (&inputs)[kEights][4]) const {
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      uint4 pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        auto of_word = [&](T held) { return __shfl_sync(kAllLanes, held, word, 4); };
        const Widener<T, kIsMxfp4> widener(of_word(scales[i]), kIsMxfp4 ? T{} : of_word(zeros[i]));
        pairs[i] = widener.weights(word_of(words[i], word));
      }
#pragma unroll
      for (int eight = 0; eight < kEights; ++eight) {
        const uint4 x = transpose_in_quad(inputs[eight][word]);
        mma_eight<T>(sums[0][eight], pairs[0], pairs[1], x);
        mma_eight<T>(sums[1][eight], pairs[2], pairs[3], x);
      }
    }
  }
};

// A block's warps divide the columns.
template <typename T, int kRows, int kTokens, int kThreads>
__global__ void __launch_bounds__(kThreads, kTokens == 8 && !std::is_same_v<T, __half> ? 4 : 3)
    packed_linear(SGLANG_PACKED_PARAMETERS(T)) {
  static_assert(kRows == 32);
  constexpr int kWarps = kThreads / kWarp, kEights = kTokens / 8, kHalf = kRows / 2;
  __shared__ float parts[kWarps][kTokens][kRows + 4];
  const int warp = threadIdx.x / kWarp, g = threadIdx.x % kWarp / 4, t = threadIdx.x % 4;
  PackedJob<T, kRows, kTokens> job{SGLANG_PACKED_ARGUMENTS(T), int(blockIdx.x) * (kRows >> gated)};
  int rows[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) rows[i] = job.row_at(8 * i + g);

  await_predecessor();
  if (!job.has_tokens()) return;
  job.select_expert();
  PackedStep<T> next;
  next.request(job.weight, weight_stride, job.groups, rows, warp * kPackedBlock, width);
  const T* own_inputs[kEights];
#pragma unroll
  for (int eight = 0; eight < kEights; ++eight) {
    const int token = job.token_at(8 * eight + g);
    own_inputs[eight] = token < tokens ? input + token / pairs_per_row * input_stride : nullptr;
  }

  float sums[2][kEights][4] = {};
#pragma unroll 1
  for (int first = warp * kPackedBlock; first < width; first += kWarps * kPackedBlock) {
    uint4 inputs[kEights][4] = {};
#pragma unroll
    for (int i = 0; i < 4 * kEights; ++i) {
      if (const int column = first + i % 4 * kPackedWord + 8 * t;
          own_inputs[i / 4] && column < width) {
        inputs[i / 4][i % 4] = *reinterpret_cast<const uint4*>(own_inputs[i / 4] + column);
      }
    }
    const PackedStep<T> step = next;
    next.request(job.weight, weight_stride, job.groups, rows, first + kWarps * kPackedBlock, width);
    is_mxfp4 ? step.template multiply<true>(sums, inputs)
             : step.template multiply<false>(sums, inputs);
  }
#pragma unroll
  for (int i = 0; i < 8 * kEights; ++i) {
    const int half = i / 4 % 2, eight = i / 8;
    parts[warp][8 * eight + 2 * t + i % 2][kHalf * half + g + i / 2 % 2 * 8] =
        sums[half][eight][i % 4] * weights_factor<T>(is_mxfp4);
  }
  __syncthreads();

  const int own_row = threadIdx.x % kRows, output = job.first_output + own_row;
  if (output >= outputs || (gated && own_row >= kHalf)) return;
#pragma unroll
  for (int place = threadIdx.x / kRows; place < kTokens; place += kThreads / kRows) {
    const int64_t token = job.token_at(place);
    if (token >= tokens) continue;
    auto sum_of = [&](int half) {
      float sum = bias ? float(job.bias[half * outputs + output]) : 0;
#pragma unroll
      for (int w = 0; w < kWarps; ++w) sum += parts[w][place][own_row + half * kHalf];
      return sum;
    };
    float y =
        job.scaled(gated ? job.activate(sum_of(0), sum_of(1)) : sum_of(0), job.factor_of(token));
    if (residual) y += float(residual[token * residual_stride + output]);
    out[token * out_stride + output] = static_cast<T>(y);
  }
}

}  // namespace sglang
