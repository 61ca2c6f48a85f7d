// Takes a dense product's results from a consumer's strips to global memory, by TMA. A warp does
// that for each consumer, which meanwhile multiplies the next tile.
#pragma once

#include "tile_stages.cuh"

namespace sglang {

struct TileStorer {
  GemmMemory& memory;
  const Tiling& tiling;
  // A box of either is a strip if the rows are tokens, and otherwise half of one.
  const CUtensorMap& out;
  const CUtensorMap* residual;
  int consumer;
  uint32_t parity = 0, read_parity = 0;

  // The warp calls this once it has written the tile's factors. `stage` is the one that
  // the results may borrow.
  __device__ __forceinline__ void serve(const Tile& tile, const ResultPlaces& places, int stage) {
    ResultHandover& handover = memory.results[consumer];
    const int count = __popc(places.strips);
    auto store = [&](const uint4* from, int output, int token) {
      store_box(out, output, token, from);
    };
    handover.prepared.arrive();
    if (elect_one_lane()) {
      handover.prepared.arrive_expecting(residual ? load_residuals(tile, places) : 0);
      handover.staged.wait(parity);
      each_box(tile, places, 0, places.borrowed, store);
      commit_stores();
      each_box(tile, places, places.borrowed, count, store);
      commit_stores();
      await_stores_read<1>();
    }
    __syncwarp();
    handover.staged.wait(parity);  // every lane writes factors, and racecheck wants each to wait
    StageReleaser(memory, tiling, 4).release(stage, places.borrowed);
    read_parity ^= places.borrowed > 0;
    await_stores_read<0>();
    __syncwarp();
    parity ^= 1;
  }

 private:
  __device__ __forceinline__ int box_vectors() const { return 256 >> tiling.form; }

  // They go where the results will, so that each sum is rounded only once. Returns their bytes.
  __device__ __forceinline__ int load_residuals(const Tile& tile,
                                                const ResultPlaces& places) const {
    int bytes = 0;
    auto load = [&](uint4* to, int output, int token) {
      load_box(to, memory.results[consumer].prepared, *residual, output, token);
      bytes += sizeof(uint4) * box_vectors();
    };
    each_box(tile, places, places.borrowed, __popc(places.strips), load);
    if (!places.borrowed) return bytes;
    each_box(tile, places, 0, places.borrowed,
             [&](uint4*, int output, int token) { prefetch_box(*residual, output, token); });
    memory.stage_read.wait(read_parity);
    each_box(tile, places, 0, places.borrowed, load);
    return bytes;
  }

  // Calls visit(its vectors, its first output, its first token) for the boxes in a range of places.
  template <typename Visit>
  __device__ __forceinline__ void each_box(const Tile& tile, const ResultPlaces& places, int first,
                                           int end, Visit visit) const {
    const int first_row = tile.first_row + kConsumerShare * consumer >> (tiling.form == kGatedRows);
    // Only a block that has all of a tile's strips borrows, and so starts at a later place.
    uint32_t left = places.strips >> first << first;
#pragma unroll 1
    for (int place = first; place < end; ++place, left &= left - 1) {
      const int own = (__ffs(left) - 1) * kStripColumns, column = tile.first_column + own;
      uint4* vectors = places[place].vectors;
      if (tiling.form == kTokenRows) {
        visit(vectors, column, first_row);
        continue;
      }
      visit(vectors, first_row, column);
      if (own + kColumnStep < tile.columns)
        visit(vectors + box_vectors(), first_row, column + kColumnStep);
    }
  }
};

}  // namespace sglang
