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
  const int row = (inside / width << tiling.tall) + tiling.rank_down();
  const int column = (left + inside % width << tiling.wide) + tiling.rank_across();
  Tile tile{row * kGemmRows, column * tiling.columns};
  tile.row_skip = max(tile.first_row - tiling.last_row_start, 0);
  tile.column_skip = max(tile.first_column - tiling.last_column_start, 0);
  tile.is_last = index + cluster_count() >= down * across;
  return tile;
}

// Loads one operand by TMA. A warp takes some hundred cycles for each load, so each operand has a
// warp of its own. One of its lanes calls these functions.
template <typename X>
class OperandLoader {
 public:
  __device__ __forceinline__ OperandLoader(const Tiling& tiling, const CUtensorMap& map,
                                           bool of_rows)
      : map_(map), of_rows_(of_rows), gated_(of_rows && tiling.form == kGatedRows) {
    const int rows = of_rows ? tiling.loaded_rows : tiling.columns;
    own_first_ = of_rows ? (rows >> tiling.wide) * tiling.rank_across()
                         : (rows >> tiling.tall) * tiling.rank_down();
    bytes_ = rows * kPanelRowBytes;
    policy_ = cache_policy(tiling.streams_weight && of_rows != (tiling.form == kTokenRows));
    const uint32_t one_column = (1 << (1 << tiling.tall)) - 1,
                   all = (1 << tiling.sharing_blocks()) - 1;
    const uint32_t one_row = tiling.tall == 0 ? all : all & (tiling.tall == 1 ? 0x5555 : 0x1111);
    receivers_ = of_rows ? one_row << tiling.rank_down()
                         : one_column << (tiling.rank_across() << tiling.tall);
  }

  __device__ __forceinline__ void load_tile(TileStages& stages, const Split& split,
                                            const Tile& tile) const {
    auto loop = [&](auto gated, auto multicast) {
      const int first = first_of(tile), end = (split.first_step + split.steps_of(tile)) * kDepth;
      const int place = own_first_ + (of_rows_ ? 0 : kGemmRows), expert = expert_of(tile);
      Barrier* barrier = &stages.claim();
      if (of_rows_) stages.tile() = tile;
#pragma unroll 1
      for (int depth = split.first_step * kDepth;; barrier = &stages.claim()) {
        barrier->arrive_expecting(bytes_);
        load<gated.value, multicast.value>(stages.rows(place), *barrier, depth, first, expert);
        stages.advance();
        if ((depth += kDepth) == end) break;
      }
    };
    constexpr std::true_type kYes;
    constexpr std::false_type kNo;
    if (receivers_ & receivers_ - 1) {
      gated_ ? loop(kYes, kYes) : loop(kNo, kYes);
    } else {
      gated_ ? loop(kYes, kNo) : loop(kNo, kNo);
    }
  }

  // For a loop that also loads in another way. The operand is not shared.
  __device__ __forceinline__ void load_step(const TileStages& stages, Barrier& barrier,
                                            const Tile& tile, int step) const {
    barrier.arrive_expecting(bytes_);
    gated_
        ? load<true, false>(stages.rows(0), barrier, step * kDepth, first_of(tile), expert_of(tile))
        : load<false, false>(stages.rows(0), barrier, step * kDepth, first_of(tile),
                             expert_of(tile));
  }

 private:
  static constexpr int kDepth = kPanelRowBytes / sizeof(X);

  __device__ __forceinline__ int first_of(const Tile& tile) const {
    return own_first_ +
           (of_rows_ ? tile.first_row - tile.row_skip : tile.first_column - tile.column_skip);
  }
  __device__ __forceinline__ int expert_of(const Tile& tile) const {
    return of_rows_ ? max(tile.expert, 0) : 0;
  }

  // The coordinates are those of the tensor maps of ops/gemm/tiles.py.
  template <bool kGated, bool kMulticast>
  __device__ __forceinline__ void load(Panel<8>& to, Barrier& barrier, int depth, int first,
                                       int expert) const {
    if constexpr (kGated) {
      load_box<kMulticast>(&to, barrier, map_, Box5{depth, 0, 0, first >> 4, expert}, policy_,
                           receivers_);
    } else {
      load_box<kMulticast>(&to, barrier, map_, int3{depth, first, expert}, policy_, receivers_);
    }
  }

  const CUtensorMap& map_;
  bool of_rows_, gated_;
  int own_first_, bytes_;
  uint32_t receivers_;
  uint64_t policy_;
};

// A block that shares an operand must outlive the other blocks' last arrivals at its barriers.
__device__ __forceinline__ void outlive_partners(TileStages& stages, const Tiling& tiling) {
#pragma unroll 1
  for (int i = 0; tiling.sharing_blocks() > 1 && i < tiling.stages; ++i) {
    stages.claim();
    stages.advance();
  }
}

}  // namespace sglang
