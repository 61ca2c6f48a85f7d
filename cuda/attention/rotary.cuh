// Rotary position embedding, in place, for queries and keys in one launch.
#pragma once

#include "../common/common.cuh"

namespace sglang {

// A thread rotates kVec pairs of one head. NeoX pairs element i with i + pairs, GPT-J 2i with
// 2i + 1. A token whose position is not in the cache is left as it is.
template <typename T, typename Angle, int kVec, bool kNeox, int kThreads>
__global__ void __launch_bounds__(kThreads)
    rotary(const void* positions, T* query, T* key, const Angle* cos_sin, int positions_are_int64,
           int64_t query_token_stride, int64_t query_head_stride, int64_t key_token_stride,
           int64_t key_head_stride, int64_t cos_sin_stride, int64_t cached_positions,
           int query_heads, int key_heads, int pairs) {
  const int64_t token = blockIdx.x;
  const int item = block_in_y_and_z() * kThreads + threadIdx.x;
  const int head = item / (pairs / kVec), pair = item % (pairs / kVec) * kVec;
  T* row = head < query_heads
               ? query + token * query_token_stride + head * query_head_stride
               : key + token * key_token_stride + (head - query_heads) * key_head_stride;
  T* parts[2] = {row + (kNeox ? pair : 2 * pair), row + (kNeox ? pairs + pair : 2 * pair + kVec)};

  await_predecessor();
  if (head >= query_heads + key_heads) return;
  const int64_t position = load_index(positions, positions_are_int64, token);
  const Vec<T, kVec> values[2] = {load<kVec>(parts[0]), load<kVec>(parts[1])};
  if (position < 0 || position >= cached_positions) return;
  const auto cos = load<kVec>(cos_sin + position * cos_sin_stride + pair);
  const auto sin = load<kVec>(cos_sin + position * cos_sin_stride + pairs + pair);
  // Index i runs over the first vector and then the second.
  auto old = [&](int i) { return values[i / kVec][i % kVec]; };
  auto rotated = [&](int i) {
    const int angle = kNeox ? i % kVec : i / 2, partner = kNeox ? i ^ kVec : i ^ 1;
    return old(i) * cos[angle] + (i < partner ? -old(partner) : old(partner)) * sin[angle];
  };
  store(parts[0], Vec<T, kVec>::from(rotated));
  store(parts[1], Vec<T, kVec>::from([&](int i) { return rotated(kVec + i); }));
}

}  // namespace sglang
