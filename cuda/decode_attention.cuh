// Attention of one new token per sequence over a paged KV cache, split along the sequence.
#pragma once

#include "decode_attention_warp.cuh"

namespace sglang {

// How a sequence is shared among splits. This is worked out on the device, so that one captured
// launch suits every length.
template <int kMinChunk>
struct Splitting {
  int length, chunk, used;

  __device__ Splitting(int given_length, int max_length, int splits)
      : length(min(max(given_length, 0), max_length)),
        chunk(max(ceil_div(ceil_div(length, splits), kTokenTile) * kTokenTile, kMinChunk)),
        used(max(ceil_div(length, chunk), 1)) {}
};

// Grid: (sequence, KV head and tile of its query heads, split). A sequence that uses one split
// goes straight to `out`; the others leave their parts for decode_attention_merge.
template <typename T, int kDim, bool kTensorCores, int kHeadsPerBlock, int kMinChunk, int kThreads,
          int kResidentBlocks>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    decode_attention(T* out, float* parts, float* log_masses, const T* query, const T* key_cache,
                     const T* value_cache, const int* page_table, const int* seq_lens,
                     int64_t out_batch_stride, int64_t out_head_stride, int64_t query_batch_stride,
                     int64_t query_head_stride, int64_t page_stride, int64_t token_stride,
                     int64_t head_stride, int64_t table_stride, int pages, int page_size,
                     int max_length, int query_heads, int group, int head_dim, float scale) {
  static_assert(kHeadsPerBlock == kHeadTile, "the plan sizes the grid by it");
  constexpr int kWarps = kThreads / kWarp;
  __shared__ WarpSoftmax<kDim> warps[kWarps];
  const int64_t sequence = blockIdx.x;
  const int tiles = ceil_div(group, kHeadTile), kv_head = blockIdx.y / tiles;
  const int head_in_group = blockIdx.y % tiles * kHeadTile;
  const int first_head = kv_head * group + head_in_group;
  const int heads = min(kHeadTile, group - head_in_group);
  const int split = blockIdx.z, splits = gridDim.z, warp = threadIdx.x / kWarp;

  await_predecessor();
  const Splitting<kMinChunk> splitting(seq_lens[sequence], max_length, splits);
  if (split >= splitting.used) return;
  const int begin = split * splitting.chunk;
  const AttentionTask<T> task{
      query + sequence * query_batch_stride + first_head * query_head_stride,
      key_cache + kv_head * head_stride,
      value_cache + kv_head * head_stride,
      page_table + sequence * table_stride,
      query_head_stride,
      page_stride,
      token_stride,
      pages,
      page_size,
      heads,
      head_dim,
      begin + warp * kTokenTile,
      min(begin + splitting.chunk, splitting.length),
      kWarps * kTokenTile,
      scale};
  if constexpr (kTensorCores) {
    attend_with_tensor_cores(task, warps[warp]);
  } else {
    attend_generally(task, warps[warp]);
  }
  __syncthreads();

  for (int head = warp; head < heads; head += kWarps) {
    float peak = -INFINITY, mass = 0, weights[kWarps];
#pragma unroll
    for (int w = 0; w < kWarps; ++w) peak = fmaxf(peak, warps[w].peak[head]);
#pragma unroll
    for (int w = 0; w < kWarps; ++w) {
      weights[w] = relative_weight(warps[w].peak[head], peak);
      mass += weights[w] * warps[w].mass[head];
    }
    const float normaliser = mass == 0 ? 0.f : 1 / mass;
    const int64_t part = (sequence * query_heads + first_head + head) * splits + split;
    T* row = out + sequence * out_batch_stride + (first_head + head) * out_head_stride;
    for (int dim = threadIdx.x % kWarp; dim < head_dim; dim += kWarp) {
      float sum = 0;
#pragma unroll
      for (int w = 0; w < kWarps; ++w) sum += weights[w] * warps[w].sum[head][dim];
      if (splitting.used == 1) {
        row[dim] = static_cast<T>(sum * normaliser);
      } else {
        parts[part * head_dim + dim] = sum * normaliser;
        if (dim == 0) log_masses[part] = peak + log2f(mass);
      }
    }
  }
}

// Grid: (sequence, query head).
template <typename T, int kMinChunk, int kMaxSplits, int kThreads>
__global__ void __launch_bounds__(kThreads)
    decode_attention_merge(T* out, const float* parts, const float* log_masses, const int* seq_lens,
                           int64_t out_batch_stride, int64_t out_head_stride, int max_length,
                           int splits, int head_dim) {
  static_assert(kMaxSplits <= kThreads, "a thread weighs each split");
  __shared__ float weights[kThreads];
  const int64_t sequence = blockIdx.x, head = blockIdx.y;
  const int64_t first_part = (sequence * gridDim.y + head) * splits;

  await_predecessor();
  const int used = Splitting<kMinChunk>(seq_lens[sequence], max_length, splits).used;
  if (used == 1) return;
  const float log_mass = threadIdx.x < used ? log_masses[first_part + threadIdx.x] : -INFINITY;
  const float peak = group_reduce<kThreads, kThreads>(log_mass, Max{});
  weights[threadIdx.x] = relative_weight(log_mass, peak);
  __syncthreads();

  for (int dim = threadIdx.x; dim < head_dim; dim += kThreads) {
    float sum = 0, mass = 0;
#pragma unroll 8
    for (int split = 0; split < used; ++split) {
      sum += weights[split] * parts[(first_part + split) * head_dim + dim];
      mass += weights[split];
    }
    out[sequence * out_batch_stride + head * out_head_stride + dim] =
        static_cast<T>(mass == 0 ? 0.f : sum / mass);
  }
}

}  // namespace sglang
