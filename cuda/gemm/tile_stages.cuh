// The shared memory of Hopper's tiled products, dense and grouped.
//
// A tile is 128 rows of one operand by up to 256 rows of the other, which are its columns. Either
// operand may be the weights. The plan chooses the columns, so the sizes here are run-time values.
#pragma once

#include "../common/cluster.cuh"
#include "../common/wgmma.cuh"

namespace sglang {

constexpr int kGemmRows = 128, kMostColumns = 256, kColumnStep = 16;
constexpr int kGemmConsumers = 2, kGemmThreads = (1 + kGemmConsumers) * kWarpgroup;
// A result is finished, and divided among the blocks that split it, in strips of so many columns.
constexpr int kStripColumns = 32;

// What a tile's rows are. Gated weights alternate between eight gate rows and their eight up rows.
enum Form { kTokenRows, kWeightRows, kGatedRows };

struct Tile {
  int first_row, first_column, columns;
};

// Tiles go across a band of columns before they move down, so that those that run together share
// both operands in the L2 cache. Returns a tile's place down and across.
__device__ __forceinline__ int2 place_of_tile(unsigned tile, unsigned down, unsigned across,
                                              unsigned band) {
  const unsigned left = tile / (band * down) * band, inside = tile - left * down;
  const unsigned width = min(band, across - left);
  return {int(inside / width), int(left + inside % width)};
}

struct GemmMemory {
  static constexpr int kMostStages = 16, kSpace = 220;

  // The stages, and after them each consumer's strips of results. The unit is 1 KiB.
  Panel<8> space[kSpace];
  // Each consumer has its own copy, so that neither waits for the other.
  float2 column_factors[kGemmConsumers][kMostColumns];
  int column_tokens[kGemmConsumers][kMostColumns];
  Ring<kMostStages> ring;
  Barrier all_multiplied, gathered;

  __device__ __forceinline__ void init(int producers, int sharing_blocks, int split) {
    all_multiplied.init(4 * kGemmConsumers * split);
    gathered.init(1);
    ring.init(producers, 4 * kGemmConsumers * sharing_blocks);
  }
};

// One thread's way round the stages. A stage has a panel of the rows, and then one of the columns.
class TileStages {
 public:
  __device__ __forceinline__ TileStages(GemmMemory& memory, int tile_columns, int count)
      : memory_(memory), size_((kGemmRows + tile_columns) / 8), count_(count) {}

  __device__ __forceinline__ int bytes() const { return size_ * sizeof(Panel<8>); }
  __device__ __forceinline__ Panel<8>* end() const { return memory_.space + size_ * count_; }
  // These start at a multiple of 8.
  __device__ __forceinline__ Panel<8>& rows(int first = 0) const {
    return memory_.space[at_.stage * size_ + unsigned(first) / 8];
  }
  __device__ __forceinline__ Panel<8>& columns(int first = 0) const {
    return rows(kGemmRows + first);
  }

  __device__ __forceinline__ Barrier& claim() const { return memory_.ring.claim(at_); }
  __device__ __forceinline__ void await() const { memory_.ring.await(at_); }
  // Blocks that share an operand write to each other's stages, so each releases those of both.
  __device__ __forceinline__ void release(bool shares) const {
    Barrier& emptied = memory_.ring.emptied[at_.stage];
    const int lane = threadIdx.x % kWarp;
    if (shares && lane < 2) arrive_in_block(lane, emptied);
    if (!shares && lane == 0) emptied.arrive();
  }
  __device__ __forceinline__ void advance() {
    if (++at_.stage == count_) at_.stage = 0, at_.parity ^= 1;
  }

 private:
  GemmMemory& memory_;
  int size_, count_;
  Cursor<GemmMemory::kMostStages> at_;
};

// The blocks of a cluster may split a tile's depth. This is one block's part, in panels.
struct Split {
  int rank, blocks, first_step, end_step;

  __device__ __forceinline__ Split(int rank, int blocks, unsigned steps)
      : rank(rank),
        blocks(blocks),
        first_step(rank * steps / blocks),
        end_step((rank + 1) * steps / blocks) {}

  // How many of a result's strips this block finishes.
  __device__ __forceinline__ int share_of(int strips) const {
    return blocks == 1 ? strips : (strips + blocks - 1 - rank) / blocks;
  }
};

// The coordinates of a box in an operand's tensor map (ops/gemm/tiles.py).
__device__ __forceinline__ Box5 operand_box(int depth, int row, bool gated, int expert = 0) {
  return {depth, gated ? 0 : row, 0, gated ? row / 16 : 0, expert};
}

}  // namespace sglang
