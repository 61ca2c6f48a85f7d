// The items of work of Hopper's prefill attention, and how a block finds its own in a small batch.
#pragma once

#include <climits>

#include "visible_keys.cuh"

// What Tiling.launch_arguments gives a kernel, and the value that it makes of them.
#define SGLANG_TILING_PARAMETERS const int *query_starts, int tokens, int tile_tokens, int packs
#define SGLANG_TILING \
  Tiling { {SGLANG_SEQUENCES, query_starts, tokens}, tile_tokens, packs }

namespace sglang {

// One split of the keys, for one pack of heads and the tile of tokens with which `run` starts. A
// list of items ends with one that has no rows.
struct alignas(16) PrefillItem {
  Run run;
  int pack, split, splits;
  // If the keys are split: the part for this split of the tile's first token.
  int part;
};

struct Tiling {
  Queries queries;
  // A pack is the query heads that share a tile: those of one KV head, or an equal part of them.
  int tile_tokens, packs;

  __device__ __forceinline__ int tiles_in(const Run& run) const {
    return ceil_div<unsigned>(run.rows(), tile_tokens);
  }

  __device__ __forceinline__ Run from_tile(Run run, int tile) const {
    run.first_row += tile * tile_tokens;
    return run;
  }
};

// Lists this block's items, with no other kernel's help, for at most kMaxBatch sequences. A
// prompt's later tiles cost more, so they come first, and are dealt to the blocks back and forth.
// Each warp finds some of the items.
template <int kMaxBatch, int kWarps, int kSize>
__device__ __forceinline__ void deal_items(const Tiling& tiling, PrefillItem (&items)[kSize]) {
  constexpr int kOwn = kMaxBatch / kWarp;
  const int lane = threadIdx.x % kWarp;
  Run runs[kOwn];
  int counts[kOwn], most = 0;
#pragma unroll
  for (int i = 0; i < kOwn; ++i) runs[i] = tiling.queries.run_of(i * kWarp + lane);
#pragma unroll
  for (int i = 0; i < kOwn; ++i) most = max(most, counts[i] = tiling.tiles_in(runs[i]));
  // How many tiles there are among the first `level` of each sequence.
  auto tiles_below = [&](int level) {
    int sum = 0;
#pragma unroll
    for (int i = 0; i < kOwn; ++i) sum += min(counts[i], level);
    return __reduce_add_sync(kAllLanes, sum);
  };
  const int tiles = tiles_below(INT_MAX), levels = __reduce_max_sync(kAllLanes, most);

  for (int round = threadIdx.x / kWarp; round < kSize; round += kWarps) {
    const unsigned number =
        round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    const int place = tiles - 1 - int(number / tiling.packs);
    if (place < 0 || round == kSize - 1) {
      if (lane == 0) items[round].run = {};
      return;
    }
    int level = 0;
    for (int bit = 1 << 31 - __clz(levels); bit; bit /= 2) {
      if (tiles_below(level + bit) <= place) level += bit;
    }
    int rank = place - tiles_below(level);
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      const uint32_t having = __ballot_sync(kAllLanes, counts[i] > level);
      if (counts[i] > level && __popc(having & (1u << lane) - 1) == rank) {
        items[round] = {tiling.from_tile(runs[i], level), int(number % tiling.packs), 0, 1, 0};
      }
      rank -= __popc(having);
    }
  }
}

}  // namespace sglang
