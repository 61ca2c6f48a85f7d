// Attention of one new token per sequence over a paged KV cache, split along the sequence.
#pragma once

#include "decode_token.cuh"

namespace sglang {

// How many splits a sequence uses. It is computed on the device, so that a launch captured in a
// CUDA graph works for every sequence length.
__device__ __forceinline__ int splits_used(int length, int min_chunk, int splits) {
  return min(max(ceil_div(length, min_chunk), 1), splits);
}

// blockIdx.x selects the sequence, the KV head and a tile of its query heads; blockIdx.y selects
// the split. Heads vary fastest, since they are adjacent in memory. A sequence that uses one split
// writes straight to `out`; otherwise each split writes a partial result for
// decode_attention_merge. Token tiles are dealt round-robin to the warps of the used splits, so a
// warp can start on its first tile before the sequence length has loaded.
//
// With `takes_qkv`, `query` is a whole QKV projection, and the sequence's last token is not in the
// cache yet. The kernel rotates and stores that token, and adds its term when it merges the warps.
// Nothing else comes from the kernels just before, so the first keys and values load while they
// run.
template <typename T, int kDim, bool kTensorCores, int kHeadsPerBlock, int kMinChunk, int kThreads,
          int kResidentBlocks>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    decode_attention(T* out, float* parts, float* log_masses, const T* query, T* key_cache,
                     T* value_cache, const int* page_table, const int* seq_lens,
                     const float* cos_sin, const T* query_gains, const T* key_gains,
                     int64_t out_batch_stride, int64_t out_head_stride, int64_t query_batch_stride,
                     int64_t query_head_stride, int64_t page_stride, int64_t token_stride,
                     int64_t head_stride, int64_t table_stride, int64_t cos_sin_stride,
                     int64_t cached_positions, int pages, int page_size, int max_length,
                     int query_heads, int group, int head_dim, int takes_qkv, float eps,
                     float scale) {
  static_assert(kHeadsPerBlock == kHeadTile, "the plan sizes the grid by kHeadsPerBlock");
  constexpr int kWarps = kThreads / kWarp;
  constexpr int kWarpBytes = kTensorCores ? TileStages<kDim>::kBytes : sizeof(WarpSoftmax<kDim>);
  extern __shared__ uint4 dynamic_shared[];
  __shared__ DecodeToken<T, kDim> token;
  auto state_of = [](int warp) -> WarpSoftmax<kDim>& {
    return reinterpret_cast<WarpSoftmax<kDim>&>(dynamic_shared[warp * kWarpBytes / 16]);
  };
  const int tiles = ceil_div(group, kHeadTile), sequence_tiles = query_heads / group * tiles;
  const int64_t sequence = blockIdx.x / sequence_tiles;
  const int kv_head = blockIdx.x % sequence_tiles / tiles;
  const int head_in_group = blockIdx.x % tiles * kHeadTile;
  const int first_head = kv_head * group + head_in_group;
  const int heads = min(kHeadTile, group - head_in_group);
  const int split = blockIdx.y, splits = gridDim.y, warp = threadIdx.x / kWarp;

  takes_qkv ? launch_dependents() : await_predecessor();
  const int begin = (split * kWarps + warp) * kTokenTile,
            own_token = begin + threadIdx.x % kTokenTile;
  page_table += sequence * table_stride;
  const int first_page = own_token < max_length ? page_table[own_token / page_size] : -1;
  const int length = min(max(seq_lens[sequence], 0), max_length);
  const int used = splits_used(length, kMinChunk, splits);
  if (split >= used) return;
  query += sequence * query_batch_stride;
  key_cache += kv_head * head_stride;
  value_cache += kv_head * head_stride;
  const AttentionTask<T> task{
      takes_qkv ? token.rows[token.kQueries] : query + first_head * query_head_stride,
      key_cache,
      value_cache,
      page_table,
      takes_qkv ? token.kStride : query_head_stride,
      page_stride,
      token_stride,
      pages,
      page_size,
      heads,
      head_dim,
      begin,
      takes_qkv ? length - 1 : length,
      used * kWarps * kTokenTile,
      scale,
      first_page};
  // As for any other token, a missing page leaves it out.
  const int last_page =
      takes_qkv && split == 0 && length ? page_table[(length - 1) / page_size] : -1;
  const bool adds_token = last_page >= 0 && last_page < pages;
  auto await_query = [&] {
    if (!takes_qkv) return;
    const int64_t slot = last_page * page_stride + (length - 1) % page_size * token_stride;
    const bool stores = adds_token && head_in_group == 0,
               rotates = length && length <= cached_positions;
    const T* key = query + (query_heads + kv_head) * query_head_stride;
    token.template prepare<kWarps>(
        {query + first_head * query_head_stride, key, key + query_heads / group * query_head_stride,
         query_head_stride, query_gains, key_gains,
         rotates ? cos_sin + (length - 1) * cos_sin_stride : nullptr,
         stores ? key_cache + slot : nullptr, value_cache + slot, heads, head_dim, eps});
  };
  if constexpr (kTensorCores) {
    attend_with_tensor_cores(task, state_of(warp), await_query);
  } else {
    await_query();
    attend_generally(task, state_of(warp));
  }
  __syncthreads();

  // Merges the warps' results, 32 dimensions of one head at a time. Lane w computes the softmax
  // weight of warp w's result.
  const int lane = threadIdx.x % kWarp;
  for (int item = warp; item < heads * (kDim / kWarp); item += kWarps) {
    const int head = item / (kDim / kWarp), dim = item % (kDim / kWarp) * kWarp + lane;
    const WarpSoftmax<kDim>& weighed = state_of(lane % kWarps);
    const float own_score = adds_token ? token.own_score(head, head_dim) * scale : -INFINITY;
    const float peak = fmaxf(warp_reduce<kWarps>(weighed.peak[head], Max{}), own_score);
    const float weight = relative_weight(weighed.peak[head], peak);
    const float own_weight = relative_weight(own_score, peak);
    const float mass = warp_reduce<kWarps>(weight * weighed.mass[head], Sum{}) + own_weight;
    float sum = adds_token && dim < head_dim
                    ? own_weight * static_cast<float>(token.rows[token.kValue][dim])
                    : 0.f;
#pragma unroll
    for (int w = 0; w < kWarps; ++w)
      sum += __shfl_sync(kAllLanes, weight, w) * state_of(w).sum[head][dim];
    sum = mass == 0 ? 0.f : sum / mass;
    const int64_t part = (sequence * query_heads + first_head + head) * splits + split;
    if (dim >= head_dim) continue;
    if (used == 1) {
      out[sequence * out_batch_stride + (first_head + head) * out_head_stride + dim] =
          static_cast<T>(sum);
    } else {
      parts[part * head_dim + dim] = sum;
      if (dim == 0) log_masses[part] = peak + log2f(mass);
    }
  }
}

// Combines the splits' partial results, reading kBatch at a time. The grid is (sequence, query
// head, group of kThreads dimensions).
template <typename T, int kMaxSplits, int kThreads>
__global__ void __launch_bounds__(kThreads)
    decode_attention_merge(T* out, const float* parts, const float* log_masses, const int* seq_lens,
                           int64_t out_batch_stride, int64_t out_head_stride, int max_length,
                           int splits, int head_dim, int min_chunk) {
  constexpr int kBatch = 16;
  const int64_t sequence = blockIdx.x, head = blockIdx.y;
  const int64_t first_part = (sequence * gridDim.y + head) * splits;
  const int dim = blockIdx.z * kThreads + threadIdx.x;

  await_predecessor();
  const int used = splits_used(min(max(seq_lens[sequence], 0), max_length), min_chunk, splits);
  if (used == 1 || dim >= head_dim) return;
  float peak = -INFINITY, mass = 0, sum = 0;
  for (int first = 0; first < min(used, kMaxSplits); first += kBatch) {
    float logs[kBatch], values[kBatch], batch_peak = peak;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      logs[i] = first + i < used ? log_masses[first_part + first + i] : -INFINITY;
      values[i] = first + i < used ? parts[(first_part + first + i) * head_dim + dim] : 0.f;
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) batch_peak = fmaxf(batch_peak, logs[i]);
    const float decay = relative_weight(peak, batch_peak);
    peak = batch_peak;
    mass *= decay;
    sum *= decay;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const float weight = relative_weight(logs[i], peak);
      mass += weight;
      sum += weight * values[i];
    }
  }
  out[sequence * out_batch_stride + head * out_head_stride + dim] =
      static_cast<T>(mass == 0 ? 0.f : sum / mass);
}

}  // namespace sglang
