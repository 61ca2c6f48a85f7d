// The shared memory of Hopper's tiled products, dense and grouped.
//
// A tile is 128 rows of one operand by up to 256 rows of the other, which are its columns. Either
// operand may be the weights. The plan chooses the columns, so the sizes here are run-time values.
#pragma once

#include "../common/cluster.cuh"
#include "../common/wgmma.cuh"

namespace sglang {

constexpr int kGemmRows = 128, kMostColumns = 256, kColumnStep = 16;
constexpr int kGemmConsumers = 2, kConsumerShare = kGemmRows / kGemmConsumers;
// A result is finished, and divided among the blocks that split it, in strips of so many columns.
constexpr int kStripColumns = 32, kMostStrips = kMostColumns / kStripColumns;

// What a tile's rows are. Gated weights alternate between eight gate rows and their eight up rows.
enum Form { kTokenRows, kWeightRows, kGatedRows };
// The operand that a cluster of two blocks has in common. Each loads half of it for both. Any other
// cluster has only one tile, and splits its depth.
enum Sharing { kSharesNothing, kSharesRows, kSharesColumns };

// What the plan has chosen. See ops/gemm/tiles.py.
struct Tiling {
  int form, sharing, columns, stages, staged_strips, down, band;
  // The panels in a row, and whether the weights are read only once.
  int steps, streams_weight;
  // The rows that are loaded, and the furthest that a load may start from in each operand.
  int loaded_rows, last_row_start, last_column_start;
};

struct alignas(16) Tile {
  int first_row, first_column, columns;
  // Negative for a block of filtered pairs, which takes one step and gives zeros.
  int expert;
  // TMA is slow to fill what lies outside a tensor. So a tile at an edge is loaded from further
  // back, and starts this far into its panels.
  int row_skip, column_skip;
  int is_last;
};

// A set of strips has a bit for each.
__device__ __forceinline__ uint32_t strips_in(const Tile& tile) {
  return (1 << ceil_div<unsigned>(tile.columns, kStripColumns)) - 1;
}

// This block's part of a tile: a range of panels to multiply, and some strips to finish.
struct Split {
  int rank = 0, blocks = 1, first_step = 0, steps;
  uint32_t strips = ~0u;

  __device__ __forceinline__ explicit Split(const Tiling& tiling) : steps(tiling.steps) {
    if (tiling.sharing || cluster_size() == 1) return;
    rank = cluster_rank(), blocks = cluster_size(), strips = 0;
    first_step = unsigned(rank * tiling.steps) / blocks;
    steps = unsigned((rank + 1) * tiling.steps) / blocks - first_step;
#pragma unroll 1
    for (int strip = rank; strip < kMostStrips; strip += blocks) strips |= 1 << strip;
  }

  __device__ __forceinline__ int steps_of(const Tile& tile) const {
    return tile.expert < 0 ? 1 : steps;
  }
  __device__ __forceinline__ uint32_t strips_of(const Tile& tile) const {
    return strips & strips_in(tile);
  }
};

// What a consumer and the warp that stores its results have between them.
struct ResultHandover {
  // A column's scale, and then its bias if the rows are tokens, or its last factor if gated.
  float2 factors[kMostColumns];
  // In a grouped product, each column's row of the output, or -1.
  int tokens[kMostColumns];
  Barrier prepared, staged;
};

// Eight results in each of 256 vectors, or of 128 if gated. They are in the order of the output.
using Strip = Panel<32>;

struct GemmMemory {
  static constexpr int kMostStages = 12, kSpace = 220;

  // The stages, and after them each consumer's strips. The unit is 1 KiB.
  Panel<8> space[kSpace];
  // The tile whose first step is in that stage.
  Tile tiles[kMostStages];
  ResultHandover results[kGemmConsumers];
  Ring<kMostStages> ring;
  Barrier all_multiplied, gathered;

  // A whole warp calls this, before a __syncthreads().
  __device__ __forceinline__ void init(int loaders, const Tiling& tiling) {
    const int lane = threadIdx.x % kWarp, warps = 4 * kGemmConsumers;
    if (lane < kMostStages) {
      ring.filled[lane].init(loaders);
      ring.emptied[lane].init(tiling.sharing ? 2 * warps : warps);
    }
    if (lane < kGemmConsumers) {
      results[lane].prepared.init(kWarp);
      results[lane].staged.init(kWarpgroup);
    }
    if (lane == 0) all_multiplied.init(warps * cluster_size()), gathered.init(1);
    publish_barriers();
  }

  __device__ __forceinline__ Strip* strips(const Tiling& tiling, int consumer) {
    Panel<8>* end = space + tiling.stages * unsigned(kGemmRows + tiling.columns) / 8;
    return reinterpret_cast<Strip*>(end) + consumer * tiling.staged_strips;
  }
};

// One thread's way round the stages. A stage has a panel of the rows, and then one of the columns.
class TileStages {
 public:
  __device__ __forceinline__ TileStages(GemmMemory& memory, const Tiling& tiling)
      : memory_(memory), size_(unsigned(kGemmRows + tiling.columns) / 8), count_(tiling.stages) {}

  // In units of Panel<8>.
  __device__ __forceinline__ int offset() const { return offset_; }
  __device__ __forceinline__ Panel<8>& rows(unsigned first) const {
    return memory_.space[offset_ + first / 8];
  }
  __device__ __forceinline__ Panel<8>& columns(int first) const { return rows(kGemmRows + first); }
  __device__ __forceinline__ Tile& tile() const { return memory_.tiles[at_.stage]; }

  __device__ __forceinline__ Barrier& claim() const { return memory_.ring.claim(at_); }
  __device__ __forceinline__ void await() const { memory_.ring.await(at_); }
  __device__ __forceinline__ bool has_arrived() const {
    return memory_.ring.filled[at_.stage].has_ended(at_.parity);
  }
  __device__ __forceinline__ Barrier& emptied() const { return memory_.ring.emptied[at_.stage]; }
  __device__ __forceinline__ void advance() {
    offset_ += size_;
    if (++at_.stage == count_) at_.stage = offset_ = 0, at_.parity ^= 1;
  }

 private:
  GemmMemory& memory_;
  int size_, count_, offset_ = 0;
  Cursor<GemmMemory::kMostStages> at_;
};

}  // namespace sglang
