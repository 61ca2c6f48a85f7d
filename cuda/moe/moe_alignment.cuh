// MoE alignment at any size: a stable counting sort of the (token, slot) pairs into a bucket for
// each expert, in one launch.
#pragma once

#include "../common/reduce.cuh"

namespace sglang {

// Blocks do not communicate. Each counts all the pairs itself, which gives it the offsets for its
// own share of them. It then writes that share, and pads some of the buckets.
//
// Dynamic shared memory holds three ints for each bucket. Bucket 0 takes the pairs with an invalid
// expert id, and `first_bucket` is 1 to drop them. `sorted_ids` is padded up to `fill_to` if that
// is past the total.
template <int kMaxExperts, int kThreads>
__global__ void __launch_bounds__(kThreads)
    moe_align_buckets(const void* topk_ids, int* sorted_ids, int* expert_ids, int* total_out,
                      int64_t row_stride, int top_k, int pairs, int experts, int block_size,
                      int fill_to, int first_bucket, int ids_are_int64) {
  constexpr int kNone = kThreads, kCountBits = 5;
  static_assert(kNone << kCountBits <= UINT16_MAX, "a thread index and a count must fit 16 bits");
  extern __shared__ int tables[];
  __shared__ uint16_t links[kThreads];
  // While counting, `cursors` counts each bucket's pairs before this block's share, and `ends` the
  // rest. Afterwards they hold the next slot to write, and the slot after the bucket's last pair.
  int* cursors = tables;
  int* ends = cursors + kMaxExperts + 1;
  int* heads = ends + kMaxExperts + 1;
  const int buckets = experts + 1, thread = threadIdx.x, lane = thread % kWarp;
  const int share = ceil_div<int>(pairs, gridDim.x);
  const int begin = min(blockIdx.x * share, pairs), end = min(begin + share, pairs);

  // -1 for a pair that is dropped, or is past `limit`.
  auto bucket_of = [&](int pair, int limit) {
    if (pair >= limit) return -1;
    const int64_t at = row_stride == top_k ? pair : pair / top_k * row_stride + pair % top_k;
    const int64_t id = load_index(topk_ids, ids_are_int64, at);
    const int bucket = id >= 0 && id < experts ? id + 1 : 0;
    return bucket >= first_bucket ? bucket : -1;
  };

  for (int bucket = thread; bucket < buckets; bucket += kThreads) {
    cursors[bucket] = ends[bucket] = 0;
    heads[bucket] = kNone;
  }
  __syncthreads();
  await_predecessor();

  int bucket = bucket_of(begin + thread, end);
  constexpr int kBatch = 4;
  for (int first = thread; first < pairs; first += kBatch * kThreads) {
    int found[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) found[i] = bucket_of(first + i * kThreads, pairs);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (found[i] >= 0) atomicAdd((first + i * kThreads < begin ? cursors : ends) + found[i], 1);
    }
  }
  __syncthreads();

  const int owned = ceil_div(buckets, kThreads);
  const int first_owned = thread * owned, last_owned = min(first_owned + owned, buckets);
  auto padded = [&](int size) { return ceil_div(size, block_size) * block_size; };
  int room = 0;
  for (int b = first_owned; b < last_owned; ++b) room += padded(cursors[b] + ends[b]);
  auto [start, total] = block_prefix_sum<kThreads>(room);
  for (int b = first_owned; b < last_owned; ++b) {
    const int size = cursors[b] + ends[b];
    cursors[b] += start;
    ends[b] = start + size;
    start += padded(size);
  }
  __syncthreads();

  const int everyone = gridDim.x * kThreads, me = blockIdx.x * kThreads + thread;
  if (me == 0) *total_out = total;
  for (int slot = total + me; slot < fill_to; slot += everyone) sorted_ids[slot] = pairs;
  for (int b = me / kWarp; b < buckets; b += everyone / kWarp) {
    for (int slot = ends[b] + lane, stop = padded(ends[b]); slot < stop; slot += kWarp) {
      sorted_ids[slot] = pairs;
    }
  }

  // A warp's lanes with the same bucket form a group. A bucket's groups add themselves to a linked
  // list, in any order. Each then walks the list and sums the sizes of the groups in lower warps to
  // get its offset, which keeps the sort stable.
  for (int first = begin; first < end; first += kThreads) {
    const unsigned peers = __match_any_sync(kAllLanes, bucket);
    const int leader = __ffs(peers) - 1;
    const bool leads = bucket >= 0 && lane == leader;
    if (leads) links[thread] = atomicExch(&heads[bucket], thread) << kCountBits | __popc(peers) - 1;
    __syncthreads();
    int slot = 0, after = 0;
    if (leads) {
      slot = after = cursors[bucket];
      for (int group = heads[bucket]; group != kNone; group = links[group] >> kCountBits) {
        const int count = links[group] % kWarp + 1;
        slot += group < thread ? count : 0;
        after += count;
      }
    }
    const bool last_group = leads && slot + __popc(peers) == after;
    slot = __shfl_sync(kAllLanes, slot, leader) + __popc(peers & ((1u << lane) - 1));
    if (bucket >= 0) {
      sorted_ids[slot] = first + thread;
      if (slot % block_size == 0) expert_ids[slot / block_size] = bucket - 1;
    }
    if (first + kThreads >= end) break;
    __syncthreads();
    if (last_group) {
      cursors[bucket] = after;
      heads[bucket] = kNone;
    }
    bucket = bucket_of(first + kThreads + thread, end);
    __syncthreads();
  }
}

}  // namespace sglang
