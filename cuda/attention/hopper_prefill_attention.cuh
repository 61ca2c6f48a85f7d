// Causal attention over a paged KV cache on Hopper, for any number of new tokens in each sequence.
//
// One block stays on each SM. Its first warpgroup loads, and each of the others takes 64 rows of a
// tile. A row is one query head of one token, and a tile has a pack of heads of one KV head, so
// that they share each load of keys and values.
#pragma once

#include "prefill_loader.cuh"
#include "prefill_output.cuh"

namespace sglang {

// Two things keep the tensor cores busy during a softmax. The consumers take turns at them, one
// turn for each block of keys, and each multiplies by the last block's values while it works on
// this block's scores. With two stages of queries, that overlap runs on into the next tile.
template <typename T, typename Stages>
__device__ __forceinline__ void attend_to_tiles(Stages& stages, int consumer,
                                                const PrefillOutput<T>& output, int pack_heads,
                                                int consumer_tokens, int window, float scale,
                                                const float* sinks, float value_scale) {
  constexpr int kDim = Stages::kDim, kKeys = Stages::kKeys, kConsumers = Stages::kConsumers;
  constexpr int kWholePanels = kDim / kPanelColumns;
  constexpr bool kRunsOn = Stages::kQueryStages > 1;
  // Counted from the consumer's first. The product is exact for its 64 rows.
  auto own_row = [](int row) -> int {
    return threadIdx.x % kWarpgroup / kWarp * 16 + threadIdx.x % kWarp / 4 + 8 * row;
  };
  auto token_of = [&, inverse = ceil_div(65536, pack_heads)](int row) {
    return own_row(row) * inverse >> 16;
  };
  const int first_token = consumer * consumer_tokens;
  Cursor<Stages::kQueryStages> query_at;
  unsigned tiles_done = 0;
  Cursor<Stages::kKeyStages> key_at;
  Cursor<Stages::kValueStages> value_at;
  float scores[kKeys / 2], total[kDim / 2];
  uint32_t weights[kKeys / 4];
  Softmax softmax;
  BlockRole role{}, last_role;
  BlockKeys<kKeys> keys;
  bool all_visible;

  auto take_turn = [&] { named_sync(kFirstTurnBarrier + consumer, 2 * kWarpgroup); };
  auto pass_turn = [&] {
    named_arrive(kFirstTurnBarrier + (consumer + 1) % kConsumers, 2 * kWarpgroup);
  };
  auto next_block = [&] {
    stages.key_ring.await(key_at);
    last_role = role;
    role = {uniform(stages.blocks[key_at.stage].role.bits)};
  };
  auto release_keys = [&] {
    stages.key_ring.release_as_thread(key_at.stage);
    key_at.advance();
  };
  auto release_values = [&] {
    stages.value_ring.release(value_at.stage);
    value_at.advance();
  };
  auto release_queries = [&] {
    stages.query_ring.release_as_thread(query_at.stage);
    query_at.advance();
  };
  auto start_scores = [&] {
    const auto& queries = stages.queries[query_at.stage][consumer];
    const auto& panels = stages.keys[key_at.stage];
    begin_products();
#pragma unroll
    for (int i = 0; i < kWholePanels; ++i) multiply_panels<T>(scores, queries[i], panels[i], i > 0);
    if constexpr (kDim % kPanelColumns) {
      multiply_panels<T, kDim % kPanelColumns / 16>(scores, queries[kWholePanels],
                                                    panels[kWholePanels], true);
    }
    commit_products();
  };
  // Called while the tensor cores work, so that its loads cost no time.
  auto read_mask = [&] {
    const BlockInfo& info = stages.blocks[key_at.stage];
    keys = {info.present[threadIdx.x % 4], info.seen, window};
    all_visible = __all_sync(kAllLanes, keys.all_visible_to(first_token, consumer_tokens));
  };
  auto finish_scores = [&] {
    pin(scores);
    if (role.has(BlockRole::kEndsTile)) release_queries();
    release_keys();
    if (!all_visible) {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        softmax.mask(scores, row, keys.visible_to(first_token + token_of(row)));
      }
    }
    softmax.update(scores, scale);
    pin(scores);
  };
  auto round_weights = [&] {
#pragma unroll
    for (int i = 0; i < kKeys / 4; ++i) {
      weights[i] = round_pair<T>(scores[2 * i], scores[2 * i + 1]);
    }
    pin(weights);
    pin(total);
  };
  // wgmma needs a fence to see what was gathered.
  auto fence_if_gathered = [&](BlockRole block) {
    if (block.has(BlockRole::kIsGathered)) fence_async_proxy();
  };
  auto await_values = [&] {
    stages.value_ring.await(value_at);
    fence_if_gathered(last_role);
  };
  auto start_values = [&] {
    begin_products();
    multiply_registers<T>(total, weights, stages.values[value_at.stage][0]);
    commit_products();
  };
  auto finish_values = [&] {
    await_products<0>();
    pin(total);
    release_values();
  };
  auto clear_total = [&] {
#pragma unroll
    for (int i = 0; i < kDim / 2; ++i) total[i] = 0;
  };
  auto write_tile = [&](const Softmax& ended) {
    const TileInfo tile = stages.tiles[tiles_done++ % Stages::kTiles];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int token = first_token + token_of(row);
      const bool wanted = token_of(row) < consumer_tokens && token < tile.rows;
      if (!__any_sync(kAllLanes, wanted)) break;
      const int head = tile.first_head + own_row(row) - token_of(row) * pack_heads;
      float mass = warp_reduce<4>(ended.mass[row], Sum{}), peak = ended.peak[row], decay = 1;
      if (sinks && tile.split == 0) {
        const float sink = sink_score(sinks, head), raised = fmaxf(peak, sink);
        decay = fast_exp2(peak - raised), peak = raised;
        mass = mass * decay + fast_exp2(sink - raised);
      }
      const float inverse = mass == 0 ? 0 : __fdividef(decay * value_scale, mass);
      if (tile.splits > 1) {
        output.write_part(wanted, tile.part + token * tile.splits, head, total, row, inverse,
                          peak + __log2f(mass));
      } else {
        output.write_whole(wanted, tile.first_row + token, head, total, row, inverse);
      }
    }
    __syncwarp();  // or ptxas takes the whole loop as divergent, and gives it no uniform registers
  };
  // A consumer with no rows in a tile leaves the tensor cores to the others.
  auto skip_tile = [&] {
    release_queries();
    ++tiles_done;
    do {
      release_keys();
      take_turn();
      pass_turn();
      stages.value_ring.await(value_at);
      release_values();
      next_block();
    } while (role.continues_tile());
  };

  if (consumer == kConsumers - 1) pass_turn();
  next_block();
  while (!role.has(BlockRole::kNoMore)) {
    stages.query_ring.await(query_at);
    if (consumer >= role.starts_for()) {
      skip_tile();
      continue;
    }
    softmax = {};
    fence_if_gathered(role);
    take_turn();
    start_scores();
    pass_turn();
    clear_total();
    read_mask();
    await_products<0>();
    finish_scores();
    round_weights();
    next_block();

    while (role.continues_tile() || (kRunsOn && consumer < role.starts_for())) {
      const bool starts_tile = kRunsOn && role.starts_for();
      const Softmax ended = softmax;
      if (starts_tile) {
        stages.query_ring.await(query_at);
        softmax = {};
      }
      fence_if_gathered(role);
      take_turn();
      start_scores();
      if (kConsumers == 2) pass_turn();  // measured: the earlier hand-over only helps two
      await_values();
      start_values();
      if (kConsumers > 2) pass_turn();
      read_mask();
      await_products<1>();
      finish_scores();
      // Never true. It keeps ptxas from moving the softmax below the wait for the values.
      if (__any_sync(kAllLanes, softmax.mass[0] + softmax.mass[1] < 0)) __trap();
      finish_values();
      if (starts_tile) {
        write_tile(ended);
        clear_total();
      } else {
        softmax.rescale(total);
      }
      round_weights();
      next_block();
    }

    await_values();
    start_values();
    finish_values();
    write_tile(softmax);
  }
  if (consumer == 0) take_turn();  // the one that was passed last
}

// `schedule` and `claimed` come from prefill_schedule. Without them, each block deals itself at
// most kMaxDealt items. `scale` is positive, and includes log2(e) and the keys' scale.
template <typename T, typename Element, int kDim, int kKeys, int kConsumers, int kQueryStages,
          int kKeyStages, int kValueStages, int kMaxDealt, int kMaxDealtBatch, int kSharedBytes>
__global__ void __launch_bounds__((1 + kConsumers) * kWarpgroup, 1)
    hopper_prefill_attention(const __grid_constant__ CUtensorMap query,
                             const __grid_constant__ CUtensorMap key_boxes,
                             const __grid_constant__ CUtensorMap value_boxes, T* out, float* parts,
                             float* log_masses, const int* schedule, int* claimed,
                             SGLANG_CACHE_PARAMETERS(const Element), SGLANG_SEQUENCES_PARAMETERS,
                             SGLANG_TILING_PARAMETERS, int64_t out_token_stride,
                             int64_t out_head_stride, int group, int consumer_tokens, int head_dim,
                             int pack_heads, int box_keys, float scale, const float* sinks,
                             float value_scale) {
  using Stages =
      PrefillStages<kDim, kKeys, kConsumers, kQueryStages, kKeyStages, kValueStages, kMaxDealt>;
  constexpr int kConsumerRegisters = kConsumers > 2 ? 160 : 232;
  constexpr int kProducerRegisters = (kConsumers > 2 ? 512 : 504) - kConsumers * kConsumerRegisters;
  Stages& stages = dynamic_shared<Stages, kSharedBytes>();
  if (threadIdx.x == 0) {
    prefetch_map(query);
    if (box_keys) prefetch_map(key_boxes), prefetch_map(value_boxes);
    stages.query_ring.init(1, kWarpgroup * kConsumers);
    stages.key_ring.init(kLoaderArrivals, kWarpgroup * kConsumers);
    stages.value_ring.init(kLoaderArrivals, 4 * kConsumers);
  }
  await_predecessor();
  if (!schedule) deal_items<kMaxDealtBatch, 4 * (1 + kConsumers)>(SGLANG_TILING, stages.dealt);
  __syncthreads();

  const int warpgroup = warpgroup_index();
  if (warpgroup == 0) {
    shrink_registers<kProducerRegisters>();
    load_items<T>(stages, PrefillProblem<const Element>{
                              query, key_boxes, value_boxes, SGLANG_CACHE(const Element),
                              SGLANG_TILING, reinterpret_cast<const PrefillItem*>(schedule),
                              claimed, group, pack_heads, consumer_tokens, head_dim, box_keys});
  } else {
    grow_registers<kConsumerRegisters>();
    attend_to_tiles<T>(
        stages, warpgroup - 1,
        {out, out_token_stride, out_head_stride, {parts, log_masses, packs * pack_heads, head_dim}},
        pack_heads, consumer_tokens, window, scale, sinks, kIsFp8<Element> ? value_scale : 1);
  }
}

}  // namespace sglang
