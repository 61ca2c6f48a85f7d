// Takes a dense product's results from a consumer's strips to global memory, by TMA. A warp does
// that for each consumer, which meanwhile multiplies the next tile.
#pragma once

#include "tile_stages.cuh"

namespace sglang {

// One lane of the warp calls its functions.
struct TileStorer {
  // A box of either is a strip if the rows are tokens, and otherwise half of one.
  const CUtensorMap& out;
  const CUtensorMap* residual;
  int form, consumer;
  ResultHandover& handover;
  Strip* strips;

  // Residuals go where the results will, so that each sum is rounded only once.
  __device__ __forceinline__ void prepare(const Tile& tile, uint32_t batch) const {
    int bytes = 0;
    if (residual) {
      each_box(tile, batch, [&](uint4* to, int output, int token) {
        load_box(to, handover.prepared, *residual, output, token);
        bytes += sizeof(uint4) * box_vectors();
      });
    }
    handover.prepared.arrive_expecting(bytes);
  }

  __device__ __forceinline__ void store(const Tile& tile, uint32_t batch) const {
    each_box(tile, batch, [&](const uint4* from, int output, int token) {
      store_box(out, output, token, from);
    });
    await_stored_boxes();
  }

 private:
  __device__ __forceinline__ int box_vectors() const { return 256 >> form; }

  template <typename Visit>
  __device__ __forceinline__ void each_box(const Tile& tile, uint32_t batch, Visit visit) const {
    const int first_row = tile.first_row + kConsumerShare * consumer >> (form == kGatedRows);
#pragma unroll 1
    for (Strip* strip = strips; batch; batch &= batch - 1, ++strip) {
      const int own = (__ffs(batch) - 1) * kStripColumns, column = tile.first_column + own;
      if (form == kTokenRows) {
        visit(strip->vectors, column, first_row);
        continue;
      }
      visit(strip->vectors, first_row, column);
      if (own + kColumnStep < tile.columns)
        visit(strip->vectors + box_vectors(), first_row, column + kColumnStep);
    }
  }
};

}  // namespace sglang
