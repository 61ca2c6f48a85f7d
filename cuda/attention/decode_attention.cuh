// Attention of one new token per sequence over a paged KV cache, split along the sequence.
#pragma once

#include "decode_attention_warp.cuh"
#include "decode_shares.cuh"
#include "decode_token.cuh"

namespace sglang {

// Merges the warps' results for one head, its sink, and the new token's if it has a score. kLanes
// adjacent threads share the head. Gives `write` four dimensions at a time, and returns the mass's
// logarithm.
template <int kWarps, int kLanes, int kDim, typename T, typename StateOf, typename Write>
__device__ __forceinline__ float merge_warps(StateOf state_of, int head, int head_dim, float sink,
                                             float own_score, const T* own_value, float value_scale,
                                             Write write) {
  float weights[kWarps], peak = fmaxf(own_score, sink);
#pragma unroll
  for (int w = 0; w < kWarps; ++w) peak = fmaxf(peak, weights[w] = state_of(w).peak[head]);
  const float own_weight = relative_weight(own_score, peak);
  float mass = own_weight + relative_weight(sink, peak);
#pragma unroll
  for (int w = 0; w < kWarps; ++w) {
    weights[w] = relative_weight(weights[w], peak);
    mass += weights[w] * state_of(w).mass[head];
  }
  const float inverse = mass == 0 ? 0.f : __fdividef(value_scale, mass);
#pragma unroll
  for (int first = 0; first < kDim; first += 4 * kLanes) {
    const int dim = first + threadIdx.x % kLanes * 4;
    float sums[4] = {};
    if (own_value) {
      const auto values = load<4>(own_value + dim);
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[i] = own_weight * values[i];
    }
#pragma unroll
    for (int w = 0; w < kWarps; ++w) {
      const auto values = load<4>(&state_of(w).sum[head][dim]);
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[i] += weights[w] * values[i];
    }
    if (dim < head_dim) write(dim, Vec<float, 4>::from([&](int i) { return sums[i] * inverse; }));
  }
  return peak + __log2f(mass);
}

// A block has one KV head, a tile of its query heads, and a Share of the keys. Heads vary fastest,
// since they are adjacent in memory. A whole row goes straight to `out`, and any other piece
// to a part, for decode_attention_merge.
//
// The cache's elements are T, or FP8. `scale` then includes the keys' scale.
//
// With `query_starts`, the rows are a prefill's few tokens, and each is decoded by itself. A wide
// block is for small batches, where latency is all; it leaves out both that and runs.
//
// With `takes_qkv`, `query` is a whole QKV projection, and the sequence's last token is not in the
// cache yet. The kernel rotates and stores that token, and adds its term when it merges the warps.
// Nothing else comes from the kernels just before, so the first keys and values load while they
// run.
template <typename T, typename Element, int kDim, bool kTensorCores, int kHeadsPerBlock,
          int kMinChunk, int kThreads, int kResidentBlocks, int kRegisters, bool kIsWide>
__global__ void __maxnreg__(kRegisters)
    decode_attention(T* out, float* parts, float* log_masses, int* split_tokens, const T* query,
                     SGLANG_CACHE_PARAMETERS(Element), SGLANG_SEQUENCES_PARAMETERS,
                     const int* query_starts, int tokens, const float* sinks, const float* cos_sin,
                     const T* query_gains, const T* key_gains, int64_t out_batch_stride,
                     int64_t out_head_stride, int64_t query_batch_stride, int64_t query_head_stride,
                     int64_t cos_sin_stride, int64_t cached_positions, int kv_heads, int group,
                     int head_dim, int even_splits, int runs, int long_share, int out_is_aligned,
                     int takes_qkv, int streams_cache, float eps, float gain_offset, float scale,
                     float key_scale, float value_scale) {
  using State = WarpSoftmax<kDim, kHeadsPerBlock>;
  constexpr int kWarps = kThreads / kWarp, kRound = kWarps * kTokenTile;
  constexpr int kStagesBytes = kTensorCores ? TileStages<Element, kDim>::kBytes : 0;
  constexpr int kWarpBytes =
      sizeof(State) > kStagesBytes ? ceil_div<int>(sizeof(State), 256) * 256 : kStagesBytes;
  // The threads that merge one head.
  constexpr int kMostLanes = kDim < 128 ? kDim / 4 : kWarp;
  constexpr int kLanes =
      kThreads / kHeadsPerBlock < kMostLanes ? kThreads / kHeadsPerBlock : kMostLanes;
  extern __shared__ __align__(128) uint4 dynamic_shared[];
  __shared__ DecodeToken<T, kDim, kHeadsPerBlock> token;
  auto state_of = [](int warp) -> State& {
    return reinterpret_cast<State&>(dynamic_shared[warp * kWarpBytes / 16]);
  };
  const unsigned tiles = ceil_div<unsigned>(group, kHeadsPerBlock), head_tiles = kv_heads * tiles;
  const unsigned block = blockIdx.x / head_tiles, head_tile = blockIdx.x - block * head_tiles;
  const int kv_head = tiles == 1 ? head_tile : head_tile / tiles, query_heads = kv_heads * group;
  const int head_in_group = (head_tile - kv_head * tiles) * kHeadsPerBlock;
  const int first_head = kv_head * group + head_in_group;
  const int heads = min(kHeadsPerBlock, group - head_in_group), warp = threadIdx.x / kWarp;
  const auto cache = SGLANG_CACHE(Element).at_head(kv_head);
  const Queries rows{SGLANG_SEQUENCES, kIsWide ? nullptr : query_starts, tokens};
  const Parts partial{parts, log_masses, query_heads, head_dim};
  Share<kRound, kMinChunk / kRound> share(rows, block, even_splits);
  auto first_page_of = [&](int sequence, int begin) {
    const int own_token = begin + warp * kTokenTile + threadIdx.x % kTokenTile;
    return cache.page_of(rows.sequences.pages_of(sequence), own_token, max_length);
  };
  const int guess = computed_now(rows.guess_sequence(share.even_row()));

  takes_qkv ? launch_dependents() : await_predecessor();
  int first_page = first_page_of(guess, share.even_begin());
  Piece piece;
  if (!share.first(piece, kIsWide ? 0 : runs, long_share)) return;
  bool is_guessed =
      !piece.first && (kIsWide || (piece.sequence == guess && piece.begin == share.even_begin()));
  while (true) {
    if (!is_guessed) first_page = first_page_of(max(piece.sequence, 0), piece.first + piece.begin);
    const int* own_pages = rows.sequences.pages_of(piece.sequence);
    const T* queries = query + piece.row * query_batch_stride;
    const int last = piece.first + piece.length - 1;
    const AttentionTask<T, Element> task{
        takes_qkv ? token.rows[token.kQueries] : queries + first_head * query_head_stride,
        takes_qkv ? token.kStride : query_head_stride,
        cache,
        own_pages,
        heads,
        head_dim,
        piece.first + piece.begin + warp * kTokenTile,
        piece.first + min(piece.end, piece.length - takes_qkv),
        piece.step,
        scale,
        first_page,
        streams_cache != 0};
    // As for any other token, a missing page leaves it out.
    const int last_page = takes_qkv && piece.is_first() && last >= 0
                              ? cache.page_of(own_pages, last, max_length)
                              : -1;
    const bool adds_token = cache.has_page(last_page);
    auto await_query = [&] {
      if (!takes_qkv) return;
      const int64_t slot = cache.offset_of(last_page, last);
      const bool stores = adds_token && head_in_group == 0;
      const bool rotates = last >= 0 && last < cached_positions;
      const T* key = queries + (query_heads + kv_head) * query_head_stride;
      token.template prepare<kWarps, Element>(
          {queries + first_head * query_head_stride, key, key + kv_heads * query_head_stride,
           query_head_stride, query_gains, key_gains,
           rotates ? cos_sin + last * cos_sin_stride : nullptr,
           stores ? cache.keys + slot : nullptr, cache.values + slot, heads, head_dim, eps,
           gain_offset, key_scale, value_scale});
    };
    if constexpr (kTensorCores) {
      attend_with_tensor_cores(task, state_of(warp), await_query);
    } else {
      await_query();
      attend_generally(task, state_of(warp));
    }
    __syncthreads();

    if (split_tokens && piece.is_first() && first_head == 0 && threadIdx.x == 0) {
      reinterpret_cast<SplitToken*>(split_tokens)[piece.row] = {piece.row, piece.part,
                                                                piece.splits};
    }
    // Spare lanes take the last head again, since they may have to shuffle.
    const int own_head = threadIdx.x / kLanes, head = min(own_head, heads - 1);
    if (warp * kWarp / kLanes < heads && piece.sequence >= 0) {
      T* whole = out + piece.row * out_batch_stride + (first_head + head) * out_head_stride;
      float* part = partial.sums_of(piece.part, first_head + head);
      auto write = [&](int dim, const Vec<float, 4>& values) {
        if (own_head != head) return;
        piece.is_whole() ? write_rounded(whole + dim, values, head_dim - dim, out_is_aligned)
                         : store(part + dim, values);
      };
      const float log_mass = merge_warps<kWarps, kLanes, kDim>(
          state_of, head, head_dim,
          sink_score(piece.is_first() ? sinks : nullptr, first_head + head),
          adds_token ? token.template own_score<kLanes>(head, head_dim) * scale : -INFINITY,
          adds_token ? token.rows[token.kValue] : nullptr, kIsFp8<Element> ? value_scale : 1,
          write);
      if (!piece.is_whole() && threadIdx.x == head * kLanes) {
        partial.log_mass_of(piece.part, first_head + head) = log_mass;
      }
    }
    if (kIsWide || !share.next(piece)) return;
    is_guessed = false;
    __syncthreads();  // before the shared memory is written again
  }
}

}  // namespace sglang
