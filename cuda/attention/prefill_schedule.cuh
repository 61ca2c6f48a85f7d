// Lists prefill attention's items in the order that they should run, and the tokens to merge.
#pragma once

#include "attention_merge.cuh"
#include "prefill_splits.cuh"

namespace sglang {

// What some sequences take up in each list.
struct alignas(16) Extent {
  unsigned items, parts, split_tokens;

  __device__ __forceinline__ void operator+=(const Extent& other) {
    items += other.items, parts += other.parts, split_tokens += other.split_tokens;
  }
};

// A sequence's item. Its last tiles come first. Its heads go in sections that fill the GPU about
// twice, so that the tiles which run together share their keys in the L2 cache.
__device__ __forceinline__ PrefillItem item_of(const Tiling& tiling, const Run& run, int splits,
                                               unsigned number, int first_part,
                                               int multiprocessors) {
  const unsigned tiles = tiling.tiles_in(run), of_head = tiles * splits;
  unsigned heads = tiling.packs;
  while (heads % 2 == 0 && heads / 2 * of_head >= 2 * multiprocessors) heads /= 2;
  const unsigned entry = number / heads % of_head, section = number / heads / of_head;
  const int tile = tiles - 1 - entry / splits, split = entry % splits;
  return {tiling.from_tile(run, tile), int(section * heads + number % heads), split, splits,
          first_part + tile * tiling.tile_tokens * splits + split};
}

// The sequences with the longest items come first, so that only cheap items are left to even out
// the end. Every block makes the same plan, and writes its share of it. Starts that go back and
// forth can ask for more items than the capacity; those are dropped.
template <int kThreads>
__global__ void __launch_bounds__(kThreads)
    prefill_schedule(int* items, int* split_tokens, int* split_count, int* claimed,
                     SGLANG_SEQUENCES_PARAMETERS, SGLANG_TILING_PARAMETERS, int block_keys,
                     float parts_cost, int multiprocessors, int max_splits, int item_capacity,
                     int part_capacity, int token_capacity) {
  constexpr int kWarps = kThreads / kWarp;
  __shared__ Run runs[kThreads];
  __shared__ float costs[kThreads];
  __shared__ int splits[kThreads], order[kThreads];
  // `starts` is in the sorted order, and has one more for the end.
  __shared__ Extent extents[kThreads], starts[kThreads + 1];
  const auto tiling = SGLANG_TILING;
  const SplitRule rule{tiling,     block_keys,    parts_cost,   multiprocessors,
                       max_splits, item_capacity, part_capacity};
  const unsigned thread = blockIdx.x * kThreads + threadIdx.x, threads = gridDim.x * kThreads;
  const int lane = threadIdx.x % kWarp;

  await_predecessor();
  const float chunk = max_splits > 1 ? rule.best_chunk<kWarps>() : 1;
  Extent listed{};
  // Only kThreads sequences are sorted at a time, which keeps the cost linear.
  for (int first = 0; first < batch; first += kThreads) {
    const int sorted = min(batch - first, kThreads);
    if (const int own = threadIdx.x; own < sorted) {
      const Run run = runs[own] = tiling.queries.run_of(first + own);
      const auto load = rule.load_of(run, chunk);
      const unsigned split_rows = load.splits > 1 ? run.rows() : 0;
      costs[own] = load.most, splits[own] = load.splits;
      extents[own] = {unsigned(load.tiles) * load.splits * packs, split_rows * load.splits,
                      split_rows};
    }
    __syncthreads();

    for (int own = threadIdx.x / kWarp; own < sorted; own += kWarps) {
      Extent before{};
      int rank = 0;
      for (int other = lane; other < sorted; other += kWarp) {
        if (costs[other] > costs[own] || (costs[other] == costs[own] && other < own)) {
          before += extents[other], ++rank;
        }
      }
      auto sum = [](unsigned value) { return __reduce_add_sync(kAllLanes, value); };
      before = {sum(before.items), sum(before.parts), sum(before.split_tokens)};
      before += listed, rank = sum(rank);
      if (lane) continue;
      order[rank] = own, starts[rank] = before;
      if (rank == sorted - 1) before += extents[own], starts[sorted] = before;
    }
    __syncthreads();

    // Calls `write` with a sequence, its start, and a place in one of the lists.
    auto fill = [&](unsigned Extent::* list, unsigned capacity, auto write) {
      const unsigned end = min(starts[sorted].*list, capacity);
      for (unsigned place = min(listed.*list, capacity) + thread; place < end; place += threads) {
        int rank = 0;
        for (int bit = 1 << 31 - __clz(sorted); bit; bit /= 2) {
          if (rank + bit < sorted && starts[rank + bit].*list <= place) rank += bit;
        }
        write(order[rank], starts[rank], place);
      }
    };
    fill(&Extent::items, item_capacity, [&](int own, const Extent& start, unsigned place) {
      reinterpret_cast<PrefillItem*>(items)[place] = item_of(
          tiling, runs[own], splits[own], place - start.items, start.parts, multiprocessors);
    });
    fill(&Extent::split_tokens, token_capacity, [&](int own, const Extent& start, unsigned place) {
      const int row = place - start.split_tokens;
      reinterpret_cast<SplitToken*>(split_tokens)[place] = {
          runs[own].first_row + row, int(start.parts) + row * splits[own], splits[own]};
    });
    listed = starts[sorted];
    if (first + kThreads < batch) __syncthreads();
  }

  // Each block of the attention kernel reads on until it finds an empty item.
  if (thread < multiprocessors) {
    reinterpret_cast<PrefillItem*>(items)[min(listed.items, item_capacity) + thread].run = {};
  }
  if (thread == 0) *split_count = min(int(listed.split_tokens), token_capacity), *claimed = 0;
}

}  // namespace sglang
