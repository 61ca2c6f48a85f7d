// The producer side of Hopper's prefill attention: claims tiles, and streams in what they need.
#pragma once

#include "../common/wgmma.cuh"
#include "prefill_schedule.cuh"
#include "prefill_softmax.cuh"

namespace sglang {

constexpr int kConsumerRows = 64;
// Named barriers. Each consumer has one for its turn at the tensor cores.
constexpr int kLoaderBarrier = 1, kFirstTurnBarrier = 2;

enum class BlockKind { kContinuesTile, kStartsTile, kNoMore };

struct alignas(16) BlockInfo {
  BlockKeys keys;
  BlockKind kind;
};

struct alignas(16) TileInfo {
  int first_row, end_row, first_head, split;
};

template <int kDim, int kConsumers, int kKeyStages, int kValueStages>
struct PrefillStages {
  static constexpr int kPanels = kDim / kPanelColumns, kQueryStages = 2;

  Panel<kConsumerRows> queries[kQueryStages][kConsumers][kPanels];
  Panel<kBlockKeys> keys[kKeyStages][kPanels], values[kValueStages][kPanels];
  TileInfo tiles[kQueryStages];
  BlockInfo blocks[kKeyStages];
  Ring<kQueryStages> query_ring;
  Ring<kKeyStages> key_ring;
  Ring<kValueStages> value_ring;
  unsigned next_item[2];
};

struct PrefillProblem {
  const CUtensorMap &query, &key_cache, &value_cache;
  const int* page_table;
  const PrefillTile* schedule;
  int* claimed;
  int64_t table_stride;
  int capacity, page_bits, pages, kv_heads, group, consumer_tokens, splits;
};

// All four warps run this loop, and each copies two of a block's eight boxes.
template <int kDim, int kConsumers, int kKeyStages, int kValueStages>
__device__ __forceinline__ void load_tiles(
    PrefillStages<kDim, kConsumers, kKeyStages, kValueStages>& stages, const PrefillProblem& p) {
  constexpr int kPanels = kDim / kPanelColumns;
  const int lane = threadIdx.x % kWarp, box = lane / 4, panel = lane % 4;
  const bool leads = threadIdx.x == 0, copies = box / 2 == threadIdx.x / kWarp && panel < kPanels;
  Cursor<2> query_at;
  Cursor<kKeyStages> key_at;
  Cursor<kValueStages> value_at;

  // An item is one split of a tile for one KV head. Each block's first item is its own number.
  for (unsigned item = blockIdx.x; item / p.kv_heads / p.splits < p.capacity;) {
    const PrefillTile tile = p.schedule[item / p.kv_heads / p.splits];
    if (tile.first_row == tile.end_row) break;
    const int kv_head = item % p.kv_heads, split = item / p.kv_heads % p.splits;
    const int seen = max(tile.length - (tile.end_row - tile.first_row) + 1, -kBlockKeys * 2);
    const int needed = min(seen - 1 + kConsumers * p.consumer_tokens, tile.length);
    const int* pages = p.page_table + tile.sequence * p.table_stride;

    // From the diagonal backwards. An item that sees nothing still gets one block, all masked.
    int first_block = 0, last_block = max(needed - 1, 0) / kBlockKeys * kBlockKeys;
    if (p.splits > 1) {
      const int share = ceil_div<unsigned>(last_block / kBlockKeys + 1, p.splits) * kBlockKeys;
      first_block = split * share;
      last_block = max(min(last_block, first_block + share - kBlockKeys), first_block);
    }
    for (int block = last_block; block >= first_block; block -= kBlockKeys) {
      if (leads && block == first_block) item = gridDim.x + atomicAdd(p.claimed, 1);
      const int key = block + box * kBoxKeys;
      int page = key < needed ? pages[key >> p.page_bits] : -1;
      if (page < 0 || page >= p.pages) page = -1;
      const uint32_t present = __ballot_sync(kAllLanes, page >= 0);
      // BlockKeys::visible_to explains the shift.
      const int slot = (key & (1 << p.page_bits) - 1) - max(key + kBoxKeys - tile.length, 0);
      auto load = [&](auto& panels, Barrier& barrier, const CUtensorMap& cache) {
        if (leads) barrier.arrive_expecting(sizeof(panels));
        if (!copies) return;
        load_box(panels[panel].rows[box * kBoxKeys], barrier, cache, panel * kPanelColumns, kv_head,
                 slot, page);
      };

      Barrier& keys_in = stages.key_ring.claim(key_at);
      if (leads) {
        stages.blocks[key_at.stage] = {
            {present, seen - block, tile.length - block},
            block == last_block ? BlockKind::kStartsTile : BlockKind::kContinuesTile};
      }
      load(stages.keys[key_at.stage], keys_in, p.key_cache);
      key_at.advance();

      if (leads && block == last_block) {
        Barrier& queries_in = stages.query_ring.claim(query_at);
        stages.tiles[query_at.stage] = {tile.first_row, tile.end_row, kv_head * p.group, split};
        const int rows = p.consumer_tokens * p.group;
        queries_in.arrive_expecting(kConsumers * kPanels * rows * kPanelRowBytes);
#pragma unroll
        for (int i = 0; i < kConsumers * kPanels; ++i) {
          load_box(&stages.queries[query_at.stage][i / kPanels][i % kPanels], queries_in, p.query,
                   i % kPanels * kPanelColumns, kv_head * p.group,
                   tile.first_row + i / kPanels * p.consumer_tokens);
        }
      }
      __syncwarp();

      load(stages.values[value_at.stage], stages.value_ring.claim(value_at), p.value_cache);
      value_at.advance();
      __syncwarp();
    }

    if (leads) stages.next_item[query_at.stage] = item;
    named_sync(kLoaderBarrier, kWarpgroup);
    item = stages.next_item[query_at.stage];
    query_at.advance();
  }

  if (leads) {
    Barrier& keys_in = stages.key_ring.claim(key_at);
    stages.blocks[key_at.stage].kind = BlockKind::kNoMore;
    keys_in.arrive();
  }
}

}  // namespace sglang
