// The steps between a fused QKV projection and attention: an optional RMSNorm of each query and key
// head, NeoX rotary embedding, and storing keys and values in the paged cache.
#pragma once

#include "../common/reduce.cuh"

namespace sglang {

// One warp handles one head of one token, and each lane takes kPairs pairs of kVec elements.
// Queries and keys are also updated in place.
template <typename T, int kVec, int kPairs, int kThreads>
__global__ void __launch_bounds__(kThreads)
    rope_store(T* qkv, const void* positions, const float* cos_sin, T* key_cache, T* value_cache,
               const void* slots, const T* query_gains, const T* key_gains, int positions_are_int64,
               int slots_are_int64, int64_t qkv_token_stride, int64_t qkv_head_stride,
               int64_t cos_sin_stride, int64_t page_stride, int64_t token_stride,
               int64_t head_stride, int64_t cached_positions, int64_t pages, int page_size,
               int query_heads, int kv_heads, int head_dim, float eps) {
  using V = Vec<T, kVec>;
  const int64_t token = blockIdx.x;
  const int head = block_in_y_and_z() * (kThreads / kWarp) + threadIdx.x / kWarp,
            half = head_dim / 2;
  const bool is_query = head < query_heads, is_value = head >= query_heads + kv_heads;
  const T* gains = is_query ? query_gains : is_value ? nullptr : key_gains;
  T* row = qkv + token * qkv_token_stride + head * qkv_head_stride;
  auto column_of = [](int i) { return static_cast<int>(i * kWarp + threadIdx.x % kWarp) * kVec; };

  await_predecessor();
  if (head >= query_heads + 2 * kv_heads) return;
  const int64_t position = load_index(positions, positions_are_int64, token);
  const int64_t slot = load_index(slots, slots_are_int64, token);
  V xs[kPairs] = {}, ys[kPairs] = {}, x_gains[kPairs] = {}, y_gains[kPairs] = {};
#pragma unroll
  for (int i = 0; i < kPairs; ++i) {
    if (column_of(i) >= half) continue;
    xs[i] = load<kVec>(row + column_of(i));
    ys[i] = load<kVec>(row + half + column_of(i));
    if (!gains) continue;
    x_gains[i] = load<kVec>(gains + column_of(i));
    y_gains[i] = load<kVec>(gains + half + column_of(i));
  }
  const bool rotates = !is_value && position >= 0 && position < cached_positions;
  Vec<float, kVec> cos[kPairs], sin[kPairs];
  float squares = 0;
#pragma unroll
  for (int i = 0; i < kPairs; ++i) {
    cos[i] = Vec<float, kVec>::from([](int) { return 1.f; });
    sin[i] = {};
    if (rotates && column_of(i) < half) {
      cos[i] = load<kVec>(cos_sin + position * cos_sin_stride + column_of(i));
      sin[i] = load<kVec>(cos_sin + position * cos_sin_stride + half + column_of(i));
    }
#pragma unroll
    for (int j = 0; j < kVec; ++j) squares += xs[i][j] * xs[i][j] + ys[i][j] * ys[i][j];
  }
  const float rstd = gains ? rsqrtf(warp_reduce(squares, Sum{}) / head_dim + eps) : 1.f;

  T* cached = nullptr;
  if (!is_query && slot >= 0 && slot < pages * page_size) {
    cached = (is_value ? value_cache : key_cache) + (head - query_heads) % kv_heads * head_stride +
             RowIndex(slot, page_size).offset(page_stride, token_stride);
  }
#pragma unroll
  for (int i = 0; i < kPairs; ++i) {
    if (column_of(i) >= half) continue;
    V first = xs[i], second = ys[i];
    if (!is_value) {
      auto x = [&](int j) { return gains ? xs[i][j] * rstd * x_gains[i][j] : xs[i][j]; };
      auto y = [&](int j) { return gains ? ys[i][j] * rstd * y_gains[i][j] : ys[i][j]; };
      first = V::from([&](int j) { return x(j) * cos[i][j] - y(j) * sin[i][j]; });
      second = V::from([&](int j) { return y(j) * cos[i][j] + x(j) * sin[i][j]; });
      store(row + column_of(i), first);
      store(row + half + column_of(i), second);
    }
    if (!cached) continue;
    store(cached + column_of(i), first);
    store(cached + half + column_of(i), second);
  }
}

}  // namespace sglang
