// Copies each token's keys and values to its slot of a paged cache.
#pragma once

#include "paged_cache.cuh"

namespace sglang {

// Sizes and strides count words of kVec elements. Unless the cache is FP8, only bits are moved, so
// T is an integer of any size. A token whose slot is not in the cache is skipped.
template <typename T, typename Element, int kVec, int kThreads>
__global__ void __launch_bounds__(kThreads)
    kv_store(const void* key, const void* value, SGLANG_CACHE_PARAMETERS(void), const void* slots,
             int slots_are_int64, int64_t key_token_stride, int64_t key_head_stride,
             int64_t value_token_stride, int64_t value_head_stride, int heads, int head_words,
             float key_scale, float value_scale) {
  using Word = Vec<T, kVec>;
  using CachedWord = Vec<Element, kVec>;
  const auto cache = SGLANG_CACHE(CachedWord);
  const int64_t token = blockIdx.x;
  const int item = block_in_y_and_z() * kThreads + threadIdx.x;
  const int head = item / head_words, word = item % head_words;

  await_predecessor();
  if (head >= heads) return;
  const int64_t slot = load_index(slots, slots_are_int64, token);
  const Word k =
      static_cast<const Word*>(key)[token * key_token_stride + head * key_head_stride + word];
  const Word v =
      static_cast<const Word*>(value)[token * value_token_stride + head * value_head_stride + word];
  if (!cache.has_slot(slot)) return;
  const int64_t to = cache.offset_of_slot(slot) + word;
  cache.at_head(head).keys[to] = as_cached<Element>(k, key_scale);
  cache.at_head(head).values[to] = as_cached<Element>(v, value_scale);
}

}  // namespace sglang
