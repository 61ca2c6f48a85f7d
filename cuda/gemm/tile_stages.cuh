// The shared memory of Hopper's tiled products, dense and grouped.
//
// A tile is 128 rows of one operand by up to 320 rows of the other, which are its columns. Either
// operand may be the weights. The plan chooses the columns, so the sizes here are run-time values.
#pragma once

#include "../common/cluster.cuh"
#include "../common/wgmma.cuh"

// A kernel's parameters are flat. These are those of a Tiling.
#define SGLANG_TILE_PARAMETERS                                                                  \
  int form, int tile_columns, int stage_count, int staged_strips, int down, int band, int tall, \
      int wide, int steps, int streams_weight, int loaded_rows, int last_row_start,             \
      int last_column_start
#define SGLANG_TILE_ARGUMENTS                                                                    \
  form, tile_columns, stage_count, staged_strips, down, band, tall, wide, steps, streams_weight, \
      loaded_rows, last_row_start, last_column_start

namespace sglang {

constexpr int kGemmRows = 128, kColumnStep = 16;
// Only a dense product of 16-bit matrices has the registers for more than one instruction's
// columns.
constexpr int kWideColumns = 256, kMostColumns = 320;
constexpr int kGemmConsumers = 2, kConsumerShare = kGemmRows / kGemmConsumers;
// A result is finished, and divided among the blocks that split it, in strips of so many columns.
constexpr int kStripColumns = 32, kMostStrips = kMostColumns / kStripColumns;

// What a tile's rows are. Gated weights alternate between eight gate rows and their eight up rows.
enum Form { kTokenRows, kWeightRows, kGatedRows };

// What the plan has chosen. See ops/gemm/tiles.py.
struct Tiling {
  int form, columns, stages, staged_strips, down, band;
  // A cluster has 2 ** tall tiles one below the other, by 2 ** wide side by side. Each block loads
  // a part of a shared operand for all that share it. If both are 0, a cluster has only one tile,
  // and splits its depth.
  int tall, wide;
  // The panels in a row, and whether the weights are read only once.
  int steps, streams_weight;
  // The rows that are loaded, and the furthest that a load may start from in each operand.
  int loaded_rows, last_row_start, last_column_start;

  __device__ __forceinline__ int sharing_blocks() const { return 1 << tall + wide; }
  __device__ __forceinline__ int rank_down() const { return cluster_rank() & (1 << tall) - 1; }
  __device__ __forceinline__ int rank_across() const {
    return cluster_rank() >> tall & (1 << wide) - 1;
  }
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
    if (cluster_size() == tiling.sharing_blocks()) return;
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

// What each consumer has for finishing its results.
struct ResultHandover {
  // A column's scale, and then its bias if the rows are tokens, or its last factor if gated.
  float2 factors[kMostColumns];
  union {
    // In a grouped product, each column's row of the output, or -1.
    int tokens[kWideColumns];
    // In a dense one, the bias of each of the consumer's rows.
    float row_biases[kConsumerShare];
  };
  // In a dense product, these pass the strips between the consumer and the warp that stores them.
  Barrier prepared, staged;
};

// Eight results in each of 256 vectors, or of 128 if gated. They are in the order of the output.
struct alignas(1024) Strip {
  uint4 vectors[256];

  // Swizzled as TMA expects for rows of 128 bytes, or of 64.
  __device__ __forceinline__ uint4& at(unsigned vector, bool has_wide_rows) {
    return vectors[vector ^ vector / 8 & (has_wide_rows ? 7 : 3)];
  }
};

struct GemmMemory {
  static constexpr int kMostStages = 12, kSpace = 219;

  // The stages, and after them each consumer's strips. The unit is 1 KiB.
  Panel<8> space[kSpace];
  // The tile whose first step is in that stage.
  Tile tiles[kMostStages];
  ResultHandover results[kGemmConsumers];
  Ring<kMostStages> ring;
  // The first ends when a stage may be borrowed. The others are for a split.
  Barrier stage_read, all_multiplied, gathered;

  // A whole warp calls this, before a __syncthreads().
  __device__ __forceinline__ void init(int loaders, const Tiling& tiling) {
    const int lane = threadIdx.x % kWarp, warps = 4 * kGemmConsumers;
    if (lane < kMostStages) {
      ring.filled[lane].init(loaders);
      ring.emptied[lane].init(warps * tiling.sharing_blocks());
    }
    if (lane < kGemmConsumers) {
      results[lane].prepared.init(kWarp + 1);
      results[lane].staged.init(kWarpgroup);
    }
    if (lane == 0) {
      stage_read.init(warps);
      all_multiplied.init(warps * cluster_size());
      gathered.init(1);
    }
    publish_barriers();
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
  __device__ __forceinline__ int stage() const { return at_.stage; }
  __device__ __forceinline__ void advance(bool wanted = true) {
    offset_ += wanted ? size_ : 0;
    if ((at_.stage += wanted) == count_) at_.stage = offset_ = 0, at_.parity ^= 1;
  }
  __device__ __forceinline__ void advance_by(unsigned steps) {
    const unsigned laps = (at_.stage + steps) / count_;
    at_ = {at_.stage + steps - laps * count_, at_.parity ^ laps % 2};
    offset_ = at_.stage * size_;
  }

 private:
  GemmMemory& memory_;
  int size_, count_, offset_ = 0;
  Cursor<GemmMemory::kMostStages> at_;
};

// Blocks that share an operand write to each other's stages, so each releases those of all.
class StageReleaser {
 public:
  // A warp may release for several. Its first lane takes its own block.
  __device__ __forceinline__ StageReleaser(GemmMemory& memory, const Tiling& tiling,
                                           int warps = 1) {
    const int block = threadIdx.x % kWarp / warps, blocks = tiling.sharing_blocks();
    takes_part_ = block < blocks;
    barriers_ = address_in_block(cluster_rank() ^ (takes_part_ ? block : 0), memory.ring.emptied);
  }

  __device__ __forceinline__ void release(int stage, bool wanted = true) const {
    arrive_in_cluster(barriers_ + stage * sizeof(Barrier), takes_part_ && wanted);
  }

 private:
  uint32_t barriers_;
  bool takes_part_;
};

// Where a consumer's results wait to be stored. Those that do not fit its own strips borrow half of
// the stage of the tile's last step, which is released only when they have left.
struct ResultPlaces {
  // The strips of the tile, and how many of the first ones are in the borrowed stage.
  uint32_t strips;
  int borrowed;
  Strip *in_stage, *own;

  __device__ __forceinline__ ResultPlaces(GemmMemory& memory, const Tiling& tiling,
                                          const TileStages& last, uint32_t strips, int consumer)
      : strips(strips), borrowed(max(__popc(strips) - tiling.staged_strips, 0)) {
    Panel<8>* end = memory.space + tiling.stages * unsigned(kGemmRows + tiling.columns) / 8;
    in_stage = reinterpret_cast<Strip*>(&last.rows(0)) + consumer * borrowed;
    own = reinterpret_cast<Strip*>(end) + consumer * tiling.staged_strips - borrowed;
  }

  __device__ __forceinline__ Strip& operator[](int place) const {
    return (place < borrowed ? in_stage : own)[place];
  }
};

}  // namespace sglang
