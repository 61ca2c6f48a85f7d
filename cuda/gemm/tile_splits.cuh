// Adds up the sums of the blocks that split a tile's depth. Strip s belongs to the block
// s % blocks, to whose stages the others send their parts.
#pragma once

#include "tile_products.cuh"

namespace sglang {

template <int kSize>
__device__ __forceinline__ void add_splits(GemmMemory& memory, const Split& split, const Tile& tile,
                                           float (&totals)[kSize]) {
  using Part = float4[kStripColumns / 8][kGemmConsumers * kWarpgroup];
  Part* parts = reinterpret_cast<Part*>(memory.space);
  const int thread = threadIdx.x - kWarpgroup, others = split.blocks - 1;
  const uint32_t own = split.strips_of(tile);
  if (thread == 0) memory.gathered.arrive_expecting(__popc(own) * others * sizeof(Part));
  const int lane = thread % kWarp;
  arrive_in_cluster(address_in_block(min(lane, others), &memory.all_multiplied), lane <= others);
  memory.all_multiplied.wait(0);

  int owner = 0, round = 0;
  each_strip(totals, strips_in(tile), [&](int, const float* sums) {
    if (owner != split.rank) {
      Part& part = parts[round * others + split.rank - (split.rank > owner)];
#pragma unroll
      for (int i = 0; i < kStripColumns / 2; i += 4) {
        send(owner, part[i / 4][thread], memory.gathered,
             {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]});
      }
    }
    if (++owner == split.blocks) owner = 0, ++round;
  });
  memory.gathered.wait(0);

  each_strip(totals, own, [&](int, float* sums) {
#pragma unroll 1
    for (int other = 0; other < others; ++other, ++parts) {
#pragma unroll
      for (int i = 0; i < kStripColumns / 2; i += 4) {
        const float4 part = (*parts)[i / 4][thread];
        sums[i] += part.x, sums[i + 1] += part.y, sums[i + 2] += part.z, sums[i + 3] += part.w;
      }
    }
  });
}

}  // namespace sglang
