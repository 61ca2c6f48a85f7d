// How finely prefill attention splits the keys, which follows from the batch's real lengths.
#pragma once

#include <cmath>

#include "prefill_items.cuh"

namespace sglang {

// Costs count blocks of keys, as one SM takes them for a whole tile.
struct SplitRule {
  // To start and finish an item, and to merge anything at all.
  static constexpr float kItemCost = 0.5f, kMergeCost = 1;

  const Tiling& tiling;
  int block_keys;
  // To write a whole tile's parts and merge them.
  float parts_cost;
  int multiprocessors, max_splits, item_capacity, part_capacity;

  // A sequence's tiles, if an item may have at most `chunk` blocks.
  struct Load {
    int tiles, splits;
    // Of an item of the first tile, and of the last.
    float least, most;

    __device__ __forceinline__ float items() const { return float(tiles) * splits; }
    __device__ __forceinline__ float total() const { return items() * (least + most) / 2; }
  };

  __device__ __forceinline__ Load load_of(const Run& run, float chunk) const {
    auto blocks_for = [&](int row) {
      const int keys = min(run.seen_by(row), tiling.queries.sequences.window + tiling.tile_tokens);
      return fmaxf(ceilf(__fdividef(keys - 0.5f, block_keys)), 1);
    };
    const int first_rows = min(run.rows(), tiling.tile_tokens);
    const float first = blocks_for(run.first_row + first_rows - 1),
                last = blocks_for(run.end_row - 1);
    const float splits = fminf(fmaxf(ceilf(__fdividef(last - 0.5f, chunk)), 1), max_splits);
    const float extra =
        kItemCost + (splits > 1 ? __fdividef(parts_cost * first_rows, tiling.tile_tokens) : 0);
    return {tiling.tiles_in(run), int(splits), fmaxf(__fdividef(first, splits), 1) + extra,
            __fdividef(last, splits) + extra};
  }

  // Every warp tries one chunk, around an SM's share of the work. They all return the best.
  template <int kWarps>
  __device__ __forceinline__ float best_chunk() const {
    constexpr float kWhole = 1e9f, kLargest = 1.6f, kOctaves = 2;
    __shared__ float chunks[kWarps], times[kWarps];
    const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
    float total = 0;
    for_each_load(kWhole, [&](const Run&, const Load& load) { total += load.total(); });
    const float share = for_all_heads(total) / multiprocessors;
    const float chunk =
        warp ? ceilf(share * kLargest * exp2f((1 - warp) * (kOctaves / (kWarps - 2)))) : kWhole;
    const float time = time_with(fmaxf(chunk, 1));
    if (lane == 0) chunks[warp] = fmaxf(chunk, 1), times[warp] = time;
    __syncthreads();
    const float own = times[lane % kWarps], best = least_of(own);
    return chunks[__ffs(__ballot_sync(kAllLanes, own == best)) - 1];
  }

 private:
  // Each of these takes one instruction, where shuffles would take five steps. No value is
  // negative.
  __device__ __forceinline__ static float least_of(float own) {
    return __uint_as_float(__reduce_min_sync(kAllLanes, __float_as_uint(own)));
  }
  __device__ __forceinline__ static float most_of(float own) {
    return __uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(own)));
  }
  __device__ __forceinline__ static float sum_of(float own) {
    return __reduce_add_sync(kAllLanes, __float2uint_rn(fminf(own, 1e8f)));
  }

  template <typename Visit>
  __device__ __forceinline__ void for_each_load(float chunk, Visit visit) const {
#pragma unroll 1
    for (int sequence = threadIdx.x % kWarp; sequence < tiling.queries.sequences.batch;
         sequence += kWarp) {
      if (const Run run = tiling.queries.run_of(sequence); run.rows())
        visit(run, load_of(run, chunk));
    }
  }

  __device__ __forceinline__ float for_all_heads(float own) const {
    return sum_of(own) * tiling.packs;
  }

  // An estimate, for SMs that take the longest items first. Small items fill the gaps, so it is the
  // large ones that must come out even.
  __device__ __forceinline__ float time_with(float chunk) const {
    float total = 0, items = 0, parts = 0, longest = 0;
    for_each_load(chunk, [&](const Run& run, const Load& load) {
      total += load.total(), items += load.items(), longest = fmaxf(longest, load.most);
      if (load.splits > 1) parts += float(run.rows()) * load.splits;
    });
    total = for_all_heads(total), items = for_all_heads(items);
    parts = sum_of(parts), longest = most_of(longest);

    float large = 0, large_total = 0, least_large = longest;
    for_each_load(chunk, [&](const Run&, const Load& load) {
      const float least = fmaxf(load.least, longest / 2);
      if (load.most < least) return;
      const float share =
          least > load.least ? __fdividef(load.most - least, load.most - load.least) : 1;
      large += share * load.items(), large_total += share * load.items() * (least + load.most) / 2;
      least_large = fminf(least_large, least);
    });
    large = fmaxf(for_all_heads(large), 1), large_total = for_all_heads(large_total);
    least_large = least_of(least_large);
    if (parts > part_capacity || (parts && items > item_capacity)) return INFINITY;

    const float waves = ceilf(__fdividef(large - 0.5f, multiprocessors));
    const float mean_large = __fdividef(large_total, large);
    const float uneven =
        (waves - 1) * mean_large + fminf(mean_large, (least_large + mean_large) / 2);
    return fmaxf(fmaxf(longest, uneven), __fdividef(total, multiprocessors) + longest / 8) +
           (parts ? kMergeCost : 0);
  }
};

}  // namespace sglang
