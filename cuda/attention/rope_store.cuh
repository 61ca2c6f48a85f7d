// The steps between a fused QKV projection and attention: an optional RMSNorm of each query and key
// head, NeoX rotary embedding, and storing keys and values in the paged cache.
#pragma once

#include "paged_cache.cuh"
#include "rope_head.cuh"

namespace sglang {

// One warp handles one head of one token. Queries and keys are also updated in place.
template <typename T, typename Element, int kVec, int kPairs, int kThreads>
__global__ void __launch_bounds__(kThreads)
    rope_store(T* qkv, const void* positions, const float* cos_sin,
               SGLANG_CACHE_PARAMETERS(Element), const void* slots, const T* query_gains,
               const T* key_gains, int positions_are_int64, int slots_are_int64,
               int64_t qkv_token_stride, int64_t qkv_head_stride, int64_t cos_sin_stride,
               int64_t cached_positions, int query_heads, int kv_heads, int head_dim, float eps,
               float gain_offset, float key_scale, float value_scale) {
  using Head = Halves<T, kVec, kPairs>;
  const int64_t token = blockIdx.x;
  const int head = block_in_y_and_z() * (kThreads / kWarp) + threadIdx.x / kWarp;
  const bool is_query = head < query_heads, is_value = head >= query_heads + kv_heads;
  const T* gains = is_query ? query_gains : is_value ? nullptr : key_gains;
  T* row = qkv + token * qkv_token_stride + head * qkv_head_stride;

  await_predecessor();
  if (head >= query_heads + 2 * kv_heads) return;
  const int64_t position = load_index(positions, positions_are_int64, token);
  const int64_t slot = load_index(slots, slots_are_int64, token);
  Head values = Head::read(row, head_dim);
  const Head own_gains = Head::read(gains, head_dim);
  if (!is_value) {
    const bool rotates = position >= 0 && position < cached_positions;
    const auto angles = Halves<float, kVec, kPairs>::read(
        rotates ? cos_sin + position * cos_sin_stride : nullptr, head_dim);
    values = rotate_head(values, gains, own_gains, rotates, angles, head_dim, eps, gain_offset);
    values.write(row, head_dim);
  }
  const auto cache = SGLANG_CACHE(Element).at_head((head - query_heads) % kv_heads);
  if (!is_query && cache.has_slot(slot)) {
    values.template cached<Element>(is_value ? value_scale : key_scale)
        .write((is_value ? cache.values : cache.keys) + cache.offset_of_slot(slot), head_dim);
  }
}

}  // namespace sglang
