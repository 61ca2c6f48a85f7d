// A product with packed weights, of a dense layer or of an MoE layer's experts:
//   out = residual + scale * pair_weight * gate(weight @ input + bias)
//
// The blocks along y and z each take some rows of `out`. With `expert_ids`, a row is a pair, and
// each block has an expert. Its pairs are then in `sorted_ids`, or else it has only the pair of its
// own number. What is no expert gives zeros.
#pragma once

#include "../common/packed_weights.cuh"

// A kernel's parameters are flat. These are those of a PackedJob.
#define SGLANG_PACKED_PARAMETERS(T)                                                              \
  T *out, const T *input, const uint8_t *weight, const T *bias, const T *residual,               \
      const int *sorted_ids, const int *expert_ids, const int *total, const float *pair_weights, \
      int64_t out_stride, int64_t input_stride, int64_t weight_stride, int64_t residual_stride,  \
      int64_t weight_expert_stride, int64_t groups_expert_stride, int64_t bias_expert_stride,    \
      int experts, int pairs_per_row, int tokens, int outputs, int width, int gated, int gelu,   \
      float gate_alpha, float limit, float up_offset, float scale, SGLANG_GROUP_PARAMETERS(T)
#define SGLANG_PACKED_ARGUMENTS(T)                                                                 \
  out, input, weight, bias, residual, sorted_ids, expert_ids, total, pair_weights, out_stride,     \
      input_stride, weight_stride, residual_stride, weight_expert_stride, groups_expert_stride,    \
      bias_expert_stride, experts, pairs_per_row, tokens, outputs, width, gated, gelu, gate_alpha, \
      limit, up_offset, scale, SGLANG_GROUPS(T)

namespace sglang {

// A block takes kRows rows of weights and kTokens rows of `out`. If gated, the first half of its
// weights are gate rows, and the second half are the matching up rows.
template <typename T, int kRows, int kTokens>
struct PackedJob {
  T* out;
  const T* input;
  const uint8_t* weight;
  const T *bias, *residual;
  const int *sorted_ids, *expert_ids, *total;
  const float* pair_weights;
  int64_t out_stride, input_stride, weight_stride, residual_stride;
  int64_t weight_expert_stride, groups_expert_stride, bias_expert_stride;
  int experts, pairs_per_row, tokens, outputs, width, gated, gelu;
  float gate_alpha, limit, up_offset, scale;
  Groups<T> groups;
  int first_output;
  bool is_expert = true;

  // Which row of the weights the block's `place` is. Past the last output, the last `run` of them
  // are taken again.
  __device__ __forceinline__ int row_at(int place, int run = 1) const {
    const bool is_up = gated && place >= kRows / 2;
    return min(first_output + place - is_up * kRows / 2, outputs - run) + is_up * outputs;
  }

  // It is `tokens` or more for padding.
  __device__ __forceinline__ int token_at(int place) const {
    const int block = block_in_y_and_z();
    if (sorted_ids) return sorted_ids[block * kTokens + place];
    return !expert_ids ? block * kTokens + place : place ? tokens : block;
  }

  __device__ __forceinline__ bool has_tokens() const {
    return sorted_ids ? int(block_in_y_and_z()) * kTokens < *total : token_at(0) < tokens;
  }

  // After this, the weights and the bias are those of the block's expert.
  __device__ __forceinline__ void select_expert() {
    const int listed = expert_ids ? expert_ids[block_in_y_and_z()] : 0;
    is_expert = listed >= 0 && listed < experts;
    const int expert = is_expert ? listed : 0;
    weight += expert * weight_expert_stride;
    groups.scales += expert * groups_expert_stride;
    if (groups.zeros) groups.zeros += expert * groups_expert_stride;
    if (bias) bias += expert * bias_expert_stride;
  }

  __device__ __forceinline__ float factor_of(int token) const {
    return pair_weights ? scale * pair_weights[token] : scale;
  }

  __device__ __forceinline__ float activate(float gate, float up) const {
    // Not with fminf, which would drop a NaN.
    gate = gate > limit ? limit : gate;
    return gate * fast_sigmoid(sigmoid_input(gate_alpha * gate, gelu)) *
           ((fabsf(up) > limit ? copysignf(limit, up) : up) + up_offset);
  }

  __device__ __forceinline__ float scaled(float value, float factor) const {
    return is_expert ? value * factor : 0;
  }
};

}  // namespace sglang
