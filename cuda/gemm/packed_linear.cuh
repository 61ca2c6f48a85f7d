// A product with packed weights for any GPU, of a dense layer or of an MoE layer's experts:
//   out = residual + scale * pair_weight * gate(weight @ input + bias)
#pragma once

#include "../common/packed_weights.cuh"
#include "../common/tensor_core.cuh"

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
        pairs[i] = widener(word_of(words[i], word));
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

// A block takes 32 rows of weights (if gated, 16 gate rows and the matching up rows) and kTokens
// rows of `out`, and its warps divide the columns.
//
// With `expert_ids`, a row of `out` is a pair, and each block has an expert. Its pairs are then in
// `sorted_ids`, or else it has only the pair of its own number. What is no expert gives zeros.
template <typename T, int kRows, int kTokens, int kThreads>
__global__ void __launch_bounds__(kThreads, kTokens == 8 ? 4 : 3)
    packed_linear(T* out, const T* input, const uint8_t* weight, const T* bias, const T* residual,
                  const int* sorted_ids, const int* expert_ids, const int* total,
                  const float* pair_weights, int64_t out_stride, int64_t input_stride,
                  int64_t weight_stride, int64_t residual_stride, int64_t weight_expert_stride,
                  int64_t groups_expert_stride, int64_t bias_expert_stride, int experts,
                  int pairs_per_row, int tokens, int outputs, int width, int gated,
                  float gate_alpha, float limit, float up_offset, float scale,
                  SGLANG_GROUP_PARAMETERS(T)) {
  static_assert(kRows == 32);
  constexpr int kWarps = kThreads / kWarp, kEights = kTokens / 8, kHalf = kRows / 2;
  __shared__ float parts[kWarps][kTokens][kRows + 4];
  const int warp = threadIdx.x / kWarp, g = threadIdx.x % kWarp / 4, t = threadIdx.x % 4;
  const int block = block_in_y_and_z(), first_output = blockIdx.x * (kRows >> gated);
  // It is `tokens` or more for padding.
  auto token_at = [&](int place) {
    if (sorted_ids) return sorted_ids[block * kTokens + place];
    return !expert_ids ? block * kTokens + place : place ? tokens : block;
  };
  int rows[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int output = first_output + (gated ? i % 2 : i) * 8 + g;
    rows[i] = min(output, outputs - 1) + (gated ? i / 2 * outputs : 0);
  }

  await_predecessor();
  if (sorted_ids ? block * kTokens >= *total : token_at(0) >= tokens) return;
  const int listed = expert_ids ? expert_ids[block] : 0;
  const bool is_expert = listed >= 0 && listed < experts;
  const int expert = is_expert ? listed : 0;
  auto groups = SGLANG_GROUPS(T);
  groups.scales += expert * groups_expert_stride;
  if (groups.zeros) groups.zeros += expert * groups_expert_stride;
  weight += expert * weight_expert_stride;
  PackedStep<T> next;
  next.request(weight, weight_stride, groups, rows, warp * kPackedBlock, width);
  const T* own_inputs[kEights];
#pragma unroll
  for (int eight = 0; eight < kEights; ++eight) {
    const int token = token_at(8 * eight + g);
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
    next.request(weight, weight_stride, groups, rows, first + kWarps * kPackedBlock, width);
    is_mxfp4 ? step.template multiply<true>(sums, inputs)
             : step.template multiply<false>(sums, inputs);
  }
#pragma unroll
  for (int i = 0; i < 8 * kEights; ++i) {
    const int half = i / 4 % 2, eight = i / 8;
    parts[warp][8 * eight + 2 * t + i % 2][kHalf * half + g + i / 2 % 2 * 8] =
        sums[half][eight][i % 4];
  }
  __syncthreads();

  const int own_row = threadIdx.x % kRows, output = first_output + own_row;
  if (output >= outputs || (gated && own_row >= kHalf)) return;
#pragma unroll
  for (int place = threadIdx.x / kRows; place < kTokens; place += kThreads / kRows) {
    const int64_t token = token_at(place);
    if (token >= tokens) continue;
    auto sum_of = [&](int half) {
      float sum = bias ? float(bias[expert * bias_expert_stride + half * outputs + output]) : 0;
#pragma unroll
      for (int w = 0; w < kWarps; ++w) sum += parts[w][place][own_row + half * kHalf];
      return sum;
    };
    float y = sum_of(0);
    if (gated) {
      // Not with fminf, which would drop a NaN.
      const float gate = y > limit ? limit : y, up = sum_of(1);
      y = gate / (1 + expf(-gate_alpha * gate)) *
          ((fabsf(up) > limit ? copysignf(limit, up) : up) + up_offset);
    }
    y = is_expert ? y * scale * (pair_weights ? pair_weights[token] : 1) : 0;
    if (residual) y += float(residual[token * residual_stride + output]);
    out[token * out_stride + output] = static_cast<T>(y);
  }
}

}  // namespace sglang
