// Adds up the sums of the blocks that split a tile's depth. Strip s belongs to the block
// s % blocks, to whose stages the others send their parts. Such blocks have only one tile.
#pragma once

#include "tile_products.cuh"

namespace sglang {

using StripSums = float[kStripColumns / 2];

__device__ __forceinline__ void take_strip(StripSums& to, const TileSums& totals, int strip) {
  with_constant<0, kMostColumns / kStripColumns - 1>(strip, [&](auto at) {
#pragma unroll
    for (int i = 0; i < kStripColumns / 2; ++i) to[i] = totals[at.value * kStripColumns / 2 + i];
    pin(to);
  });
}

class SplitSums {
 public:
  // Sends this block's parts, and waits for those of the others.
  __device__ __forceinline__ SplitSums(GemmMemory& memory, Split split, const TileSums& totals,
                                       int strips)
      : parts_(reinterpret_cast<Part*>(memory.space)), others_(split.blocks - 1) {
    if (!others_) return;
    const int lane = threadIdx.x % kWarp;
    if (threadIdx.x == kWarpgroup) {
      memory.gathered.arrive_expecting(split.share_of(strips) * others_ * sizeof(Part));
    }
    if (lane < split.blocks) arrive_in_block(lane, memory.all_multiplied);
    memory.all_multiplied.wait(0);
#pragma unroll 1
    for (int strip = 0, owner = 0, round = 0; strip < strips; ++strip) {
      if (owner != split.rank) {
        StripSums sums;
        take_strip(sums, totals, strip);
        Part& part = parts_[round * others_ + split.rank - (split.rank > owner)];
#pragma unroll
        for (int i = 0; i < kStripColumns / 2; i += 4) {
          send(owner, part[i / 4][threadIdx.x - kWarpgroup], memory.gathered,
               {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]});
        }
      }
      if (++owner == split.blocks) owner = 0, ++round;
    }
    memory.gathered.wait(0);
  }

  // To be called for each of the block's own strips in turn.
  __device__ __forceinline__ void add_others(StripSums& sums) {
#pragma unroll 1
    for (int other = 0; other < others_; ++other, ++parts_) {
#pragma unroll
      for (int i = 0; i < kStripColumns / 2; i += 4) {
        const float4 part = (*parts_)[i / 4][threadIdx.x - kWarpgroup];
        sums[i] += part.x, sums[i + 1] += part.y, sums[i + 2] += part.z, sums[i + 3] += part.w;
      }
    }
  }

 private:
  using Part = float4[kStripColumns / 8][kGemmConsumers * kWarpgroup];
  Part* parts_;
  int others_;
};

}  // namespace sglang
