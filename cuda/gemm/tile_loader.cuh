// Finds a block's tiles, and loads their operands.
#pragma once

#include "tile_stages.cuh"

namespace sglang {

// Tiles go across a band of columns before they move down, so that those that run together share
// both operands in the L2 cache. `across` and `index` count the tiles of whole clusters.
__device__ __forceinline__ Tile tile_at(const Tiling& tiling, unsigned across, unsigned index) {
  const unsigned band = tiling.band, down = tiling.down;
  const unsigned left = across > band ? index / (band * down) * band : 0;
  const unsigned inside = index - left * down, width = min(band, across - left);
  int row = inside / width, column = left + inside % width;
  if (tiling.sharing == kSharesColumns) row = 2 * row + cluster_rank();
  if (tiling.sharing == kSharesRows) column = 2 * column + cluster_rank();
  Tile tile{row * kGemmRows, column * tiling.columns};
  tile.row_skip = max(tile.first_row - tiling.last_row_start, 0);
  tile.column_skip = max(tile.first_column - tiling.last_column_start, 0);
  tile.is_last = index + cluster_count() >= down * across;
  return tile;
}

// Loads by TMA. One lane of a warp calls its functions.
template <typename X>
class BoxLoader {
 public:
  static constexpr int kDepth = kPanelRowBytes / sizeof(X);

  // Without `columns`, something else must load those.
  __device__ __forceinline__ BoxLoader(const Tiling& tiling, const CUtensorMap& rows,
                                       const CUtensorMap* columns)
      : tiling_(tiling),
        rows_(rows),
        columns_(columns),
        own_rows_(tiling.sharing == kSharesRows ? cluster_rank() * tiling.loaded_rows / 2 : 0),
        own_columns_(tiling.sharing == kSharesColumns ? cluster_rank() * tiling.columns / 2 : 0) {}

  __device__ __forceinline__ void load(const TileStages& stages, Barrier& barrier, const Tile& tile,
                                       int step) const {
    const bool of_tokens = tiling_.form == kTokenRows;
    barrier.arrive_expecting((tiling_.loaded_rows + (columns_ ? tiling_.columns : 0)) *
                             kPanelRowBytes);
    load_box(&stages.rows(own_rows_), barrier, rows_, box_of_rows(tile, step),
             cache_policy(tiling_.streams_weight && !of_tokens), tiling_.sharing == kSharesRows);
    if (!columns_) return;
    load_box(&stages.columns(own_columns_), barrier, *columns_, box_of_columns(tile, step),
             cache_policy(tiling_.streams_weight && of_tokens), tiling_.sharing == kSharesColumns);
  }

  // The L2 cache is coherent, so this is safe even while another kernel writes the weights.
  __device__ __forceinline__ void prefetch_weights(const Tile& tile, int step) const {
    tiling_.form == kTokenRows ? prefetch_box(*columns_, box_of_columns(tile, step))
                               : prefetch_box(rows_, box_of_rows(tile, step));
  }

 private:
  // These are in the tensor maps of ops/gemm/tiles.py.
  __device__ __forceinline__ Box5 box_of_rows(const Tile& tile, int step) const {
    const int row = tile.first_row - tile.row_skip + own_rows_;
    const bool gated = tiling_.form == kGatedRows;
    return {step * kDepth, gated ? 0 : row, 0, gated ? row >> 4 : 0, max(tile.expert, 0)};
  }
  __device__ __forceinline__ Box5 box_of_columns(const Tile& tile, int step) const {
    return {step * kDepth, tile.first_column - tile.column_skip + own_columns_, 0, 0, 0};
  }

  const Tiling& tiling_;
  const CUtensorMap& rows_;
  const CUtensorMap* columns_;
  int own_rows_, own_columns_;
};

// A whole warp calls this. `gather(barrier, step)` loads what TMA does not.
template <typename X, typename Gather>
__device__ __forceinline__ void load_tile(TileStages& stages, const BoxLoader<X>& boxes,
                                          const Split& split, const Tile& tile, Gather gather) {
#pragma unroll 1
  for (int step = 0; step < split.steps_of(tile); ++step, stages.advance()) {
    Barrier& barrier = stages.claim();
    if (warp_index() == 0 && elect_one_lane()) {
      if (step == 0) stages.tile() = tile;
      boxes.load(stages, barrier, tile, split.first_step + step);
    }
    __syncwarp();
    gather(barrier, split.first_step + step);
  }
}

// A block that shares an operand must outlive the other block's last arrivals at its barriers.
__device__ __forceinline__ void outlive_partner(TileStages& stages, const Tiling& tiling) {
#pragma unroll 1
  for (int i = 0; tiling.sharing && i < tiling.stages; ++i, stages.advance()) stages.claim();
}

}  // namespace sglang
