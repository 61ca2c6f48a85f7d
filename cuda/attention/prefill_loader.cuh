// The producer side of Hopper's prefill attention: takes items, and streams in what they need.
#pragma once

#include "../common/tensor_core.cuh"
#include "../common/wgmma.cuh"
#include "prefill_items.cuh"
#include "prefill_softmax.cuh"

namespace sglang {

constexpr int kConsumerRows = 64;
// Named barriers. Each consumer has one for its turn at the tensor cores.
constexpr int kLoaderBarrier = 1, kFirstTurnBarrier = 2;

// For a block of keys or values, each producer thread arrives for its copies, and each warp for
// what it has stored.
constexpr int kLoaderArrivals = kWarpgroup + 4;

// What a block of keys means to the consumers, in one word.
struct BlockRole {
  static constexpr int kStarts = 3, kEndsTile = 4, kIsGathered = 8, kNoMore = 16;
  int bits;

  // Zero unless the block starts a tile. Then, how many consumers have rows in it.
  __device__ __forceinline__ int starts_for() const { return bits & kStarts; }
  __device__ __forceinline__ bool continues_tile() const { return !(bits & (kStarts | kNoMore)); }
  __device__ __forceinline__ bool has(int flag) const { return bits & flag; }
};

struct BlockInfo {
  BlockRole role;
  // As in BlockKeys, with a mask for each thread's number modulo 4.
  int seen;
  uint32_t present[4];
};

struct alignas(16) TileInfo {
  int first_row, rows, first_head, split, splits, part;
};

template <int kHeadSize, int kBlockKeys, int kConsumerCount, int kQueryStageCount,
          int kKeyStageCount, int kValueStageCount, int kMaxDealt>
struct PrefillStages {
  static constexpr int kDim = kHeadSize, kKeys = kBlockKeys, kConsumers = kConsumerCount;
  static constexpr int kQueryStages = kQueryStageCount, kKeyStages = kKeyStageCount,
                       kValueStages = kValueStageCount;
  static constexpr int kPanels = ceil_div(kDim, kPanelColumns);
  // A tile is written long after its queries' stage has been released, so its TileInfo lasts
  // longer.
  static constexpr int kTiles = 8;

  Panel<kConsumerRows> queries[kQueryStages][kConsumers][kPanels];
  Panel<kKeys> keys[kKeyStages][kPanels], values[kValueStages][kPanels];
  PrefillItem dealt[kMaxDealt + 1];
  TileInfo tiles[kTiles];
  BlockInfo blocks[kKeyStages];
  Ring<kQueryStages> query_ring;
  Ring<kKeyStages> key_ring;
  Ring<kValueStages> value_ring;
  unsigned next_item[2];
};

template <typename Element>
struct PrefillProblem {
  const CUtensorMap &query, &key_boxes, &value_boxes;
  PagedCache<Element> cache;
  Tiling tiling;
  // Null if the block has dealt itself its items.
  const PrefillItem* schedule;
  int* claimed;
  int group, pack_heads, consumer_tokens, head_dim;
  // TMA copies this many keys at a time: a power of two, from 16. Zero if pages do not allow it.
  int box_keys;
};

// Starts an asynchronous copy of 16 bytes. Unless it is `wanted`, `from` may be wild, and gives
// zeros.
__device__ __forceinline__ void copy_or_clear(uint32_t to, const uint4* from, bool wanted) {
  asm volatile(
      "{\n.reg .pred clear;\nsetp.eq.b32 clear, %2, 0;\n"
      "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, clear;\n}" ::"r"(to),
      "l"(from), "r"(int{wanted})
      : "memory");
}

// Copies a warp's quarter of a block of keys or values. A lane has the offset of its own key, and
// eight lanes copy a row of a panel. What is absent becomes zeros.
template <int kKeys, int kPanels>
__device__ __forceinline__ void gather_block(Panel<kKeys> (&panels)[kPanels], Barrier& barrier,
                                             const void* cache, uint32_t vectors, int head_dim) {
  constexpr int kRows = kKeys / 16;
  const int lane = threadIdx.x % kWarp, chunk = lane % 8;
  const int row = BlockKeys<kKeys>::key_of(lane / 8, threadIdx.x / kWarp);
  const uint32_t to = shared_address(&panels[0].chunk(row, chunk));
  const uint4* first = computed_now(static_cast<const uint4*>(cache) + chunk);
  uint32_t offsets[kRows];
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    offsets[i] = __shfl_sync(kAllLanes, vectors, 4 * i + lane / 8);
  }
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    const uint4* from;
    asm("mad.wide.u32 %0, %1, 16, %2;" : "=l"(from) : "r"(offsets[i]), "l"(first));
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      const int column = panel * kPanelColumns + 8 * chunk;
      copy_or_clear(to + panel * sizeof(Panel<kKeys>) + 16 * i * kPanelRowBytes, from + 8 * panel,
                    offsets[i] != PagedCache<uint4>::kAbsent && column < head_dim);
    }
  }
  barrier.arrive_after_copies();
  barrier.arrive_as_warp();
}

// As gather_block, from an FP8 cache. Each lane copies 16 elements to where the first eight belong,
// waits for them, and widens them there.
template <typename T, int kKeys, int kPanels>
__device__ __forceinline__ void widen_block(Panel<kKeys> (&panels)[kPanels], Barrier& barrier,
                                            const Fp8* cache, uint32_t vectors, int head_dim) {
  const int lane = threadIdx.x % kWarp;
  const int first_row = BlockKeys<kKeys>::key_of(lane / 8, threadIdx.x / kWarp);
  // Calls visit(a key's offset, the vector in a cached row, its two places).
  auto each_vector = [&](auto visit) {
#pragma unroll 1
    for (int i = 0; i < kKeys / 16; ++i) {
      const uint32_t offset = __shfl_sync(kAllLanes, vectors, 4 * i + lane / 8);
#pragma unroll
      for (int first = 0; first < 4 * kPanels; first += 8) {
        const int vector = first + lane % 8, row = first_row + 16 * i;
        if (vector >= 4 * kPanels) continue;
        auto& panel = panels[vector / 4];
        visit(offset, vector, panel.chunk(row, vector % 4 * 2),
              panel.chunk(row, vector % 4 * 2 + 1));
      }
    }
  };
  each_vector([&](uint32_t offset, int vector, uint4& low, uint4&) {
    copy_or_clear(shared_address(&low), reinterpret_cast<const uint4*>(cache) + offset + vector,
                  offset != PagedCache<uint4>::kAbsent && 16 * vector < head_dim);
  });
  commit_copies();
  await_copies<0>();
  each_vector([&](uint32_t, int, uint4& low, uint4& high) {
    const uint4 narrow = low;
    low = widen_eight<T>(narrow), high = widen_eight<T>(narrow, true);
  });
  fence_async_proxy();
  barrier.arrive();
  barrier.arrive_as_warp();
}

// Brings a box of queries to the L2 cache, while its stage is still in use.
__device__ __forceinline__ void prefetch_queries(const CUtensorMap& map, int x, int y, int z) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&map), "r"(x),
               "r"(y), "r"(z)
               : "memory");
}

// All four warps run this loop. Warp w looks up the keys that a consumer thread has if its number
// is w modulo 4, so that one vote gives that thread's mask.
//
// TMA copies a block if its pages hold whole boxes. It cannot take a sequence's last keys, or a
// window's first: the slots beside them may hold NaN, which a weight of zero would not remove.
template <typename T, typename Stages, typename Element>
__device__ __forceinline__ void load_items(Stages& stages, const PrefillProblem<Element>& p) {
  constexpr int kKeys = Stages::kKeys, kPanels = Stages::kPanels;
  const int lane = threadIdx.x % kWarp, warp = warp_index();
  const int own_key = BlockKeys<kKeys>::key_of(lane, warp);
  const bool leads = threadIdx.x == 0;
  Cursor<Stages::kKeyStages> key_at;
  Cursor<Stages::kValueStages> value_at;

  // With a schedule, each block's first item is its own number.
  for (unsigned taken = 0, number = blockIdx.x;; ++taken) {
    const PrefillItem item = p.schedule ? p.schedule[number] : stages.dealt[taken];
    const int rows = uniform(min(item.run.rows(), p.tiling.tile_tokens));
    if (!rows) break;
    const int seen = uniform(max(item.run.seen_by(item.run.first_row), -p.tiling.tile_tokens));
    const int first_seen = p.tiling.queries.first_seen(seen);
    const unsigned skipped = unsigned(first_seen) / kKeys;
    unsigned blocks = ceil_div<unsigned>(max(seen + rows - 1, 0), kKeys) - skipped;
    int first_block = skipped * kKeys;
    // A window takes the fewest blocks if they start where it does, or as near as a box can. With
    // larger heads that would spill registers.
    if constexpr (Stages::kDim <= 128) {
      first_block = first_seen & -max(p.box_keys, 1);
      blocks = ceil_div<unsigned>(max(seen + rows - 1 - first_block, 0), kKeys);
    }
    int end_block = first_block + blocks * kKeys;
    if (item.splits > 1) {
      end_block = first_block + blocks * (item.split + 1) / item.splits * kKeys;
      first_block += blocks * item.split / item.splits * kKeys;
    }
    first_block = uniform(first_block), end_block = uniform(end_block);
    const int begin = max(first_block, first_seen), end = uniform(min(end_block, item.run.length));
    const int* pages = p.tiling.queries.sequences.pages_of(uniform(item.run.sequence));
    auto page_in = [&](int block) {
      return own_key < kKeys && block + own_key >= begin
                 ? p.cache.page_of(pages, block + own_key, end)
                 : -1;
    };
    // From the diagonal backwards. An item that sees nothing still gets one block, all masked.
    int block = max(end_block - kKeys, first_block), page = page_in(block);

    const int first_head = item.pack * p.pack_heads;
    const int kv_head =
        uniform(p.pack_heads == p.group ? item.pack : unsigned(first_head) / p.group);
    const int consumers = 1 + (rows > p.consumer_tokens) + (rows > 2 * p.consumer_tokens);
    TileInfo& tile = stages.tiles[taken % Stages::kTiles];
    if (leads) tile = {item.run.first_row, rows, first_head, item.split, item.splits, item.part};
    if (warp == 3 && lane < consumers * kPanels && Stages::kQueryStages == 1 && taken) {
      prefetch_queries(p.query, lane % kPanels * kPanelColumns, first_head,
                       item.run.first_row + lane / kPanels * p.consumer_tokens);
    }
    __syncwarp();

    auto load_queries = [&] {
      const auto query_at = Cursor<Stages::kQueryStages>::at(taken);
      Barrier& queries_in = stages.query_ring.claim(query_at);
      const int first_row = uniform(tile.first_row), head = uniform(tile.first_head);
      if (elect_one_lane()) {
        queries_in.arrive_expecting(consumers * kPanels * p.consumer_tokens * p.pack_heads *
                                    kPanelRowBytes);
#pragma unroll
        for (int i = 0; i < Stages::kConsumers * kPanels; ++i) {
          if (i / kPanels >= consumers) break;
          load_box(&stages.queries[query_at.stage][i / kPanels][i % kPanels], queries_in, p.query,
                   i % kPanels * kPanelColumns, head, first_row + i / kPanels * p.consumer_tokens);
        }
      }
      __syncwarp();
    };
    // The first queries need not wait for a page. Later ones have a stage only after the keys do.
    if (warp == 0 && !taken) load_queries();

    for (int starts_for = consumers; block >= first_block; block -= kKeys, starts_for = 0) {
      if (p.schedule && leads && block == first_block) number = gridDim.x + atomicAdd(p.claimed, 1);
      const bool in_boxes = p.box_keys && block >= begin && block + kKeys <= end;
      const uint32_t present = __ballot_sync(kAllLanes, p.cache.has_page(page));
      // The key's page for TMA, and otherwise its offset.
      const uint32_t place = in_boxes ? page : p.cache.vectors_to(page, block + own_key);
      page = page_in(block - kKeys);
      auto load = [&](auto& panels, Barrier& barrier, const CUtensorMap& boxes, Element* cache) {
        if constexpr (kIsFp8<Element>) {
          widen_block<T>(panels, barrier, cache + kv_head * p.cache.head_stride, place, p.head_dim);
          return;
        } else if (!in_boxes) {
          gather_block(panels, barrier, cache + kv_head * p.cache.head_stride, place, p.head_dim);
          return;
        }
        if (lane == 0) barrier.arrive_expecting(leads ? sizeof(panels) : 0);
        barrier.arrive();
#pragma unroll 1
        for (int key = warp * p.box_keys; key < kKeys; key += 4 * p.box_keys) {
          const int box_page = __shfl_sync(kAllLanes, place, key / 4);
          if (elect_one_lane()) {
#pragma unroll
            for (int panel = 0; panel < kPanels; ++panel) {
              load_box(panels[panel].rows[key], barrier, boxes, panel * kPanelColumns, kv_head,
                       p.cache.place_in_page(block + key), box_page);
            }
          }
          __syncwarp();
        }
      };

      if (kIsFp8<Element> && place != p.cache.kAbsent) {  // since their copies start late
        prefetch_line(p.cache.at_head(kv_head).values + 16 * int64_t{place});
      }
      Barrier& keys_in = stages.key_ring.claim(key_at);
      BlockInfo& info = stages.blocks[key_at.stage];
      if (lane == 0) info.present[warp] = present;
      if (leads) {
        info.role = {starts_for | (block == first_block ? BlockRole::kEndsTile : 0) |
                     (in_boxes ? 0 : BlockRole::kIsGathered)};
        info.seen = seen - block;
      }
      load(stages.keys[key_at.stage], keys_in, p.key_boxes, p.cache.keys);
      key_at.advance();

      if (warp == 0 && starts_for && taken) load_queries();
      load(stages.values[value_at.stage], stages.value_ring.claim(value_at), p.value_boxes,
           p.cache.values);
      value_at.advance();
    }

    if (p.schedule) {
      if (leads) stages.next_item[taken % 2] = number;
      named_sync(kLoaderBarrier, kWarpgroup);
      number = stages.next_item[taken % 2];
    }
  }

  Barrier& keys_in = stages.key_ring.claim(key_at);
  if (leads) stages.blocks[key_at.stage].role = {BlockRole::kNoMore};
  keys_in.arrive();
  keys_in.arrive_as_warp();
  commit_copies();
  await_copies<0>();
}

}  // namespace sglang
