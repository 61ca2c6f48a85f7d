// A consumer warpgroup's products for its 64 rows of a tile.
#pragma once

#include "../common/fp8.cuh"
#include "tile_stages.cuh"

namespace sglang {

using TileSums = float[kMostColumns / 2];

// Calls `use` with `value`, which is from kLeast to kMost, as a compile-time constant.
template <int kLeast, int kMost, typename Use>
__device__ __forceinline__ void with_constant(int value, Use use) {
  if constexpr (kLeast == kMost) {
    use(std::integral_constant<int, kLeast>{});
  } else if (constexpr int kMiddle = (kLeast + kMost) / 2; value <= kMiddle) {
    with_constant<kLeast, kMiddle>(value, use);
  } else {
    with_constant<kMiddle + 1, kMost>(value, use);
  }
}

// The scales of two rows of an operand, step by step. The plan has checked that 32 bits reach them.
class ScalePair {
 public:
  float2 values = {1, 1};

  ScalePair() = default;
  __device__ __forceinline__ ScalePair(Scales scales, int2 rows, int first_step)
      : data_(scales.data), stride_(scales.group_stride) {
    first_ = (rows.x >> scales.row_shift) * scales.row_stride + first_step * stride_;
    second_ = (rows.y >> scales.row_shift) * scales.row_stride + first_step * stride_;
    values = {data_[first_], data_[second_]};
  }

  __device__ __forceinline__ void advance(bool has_next) {
    if (has_next && stride_) values = {data_[first_ += stride_], data_[second_ += stride_]};
  }

 private:
  const float* data_ = nullptr;
  uint32_t stride_ = 0, first_ = 0, second_ = 0;
};

// Those of a thread's two rows, and of the tile's two halves if its columns have scales by block.
struct StepScales {
  ScalePair rows, halves;
};

class TileMultiplier {
 public:
  // `gathered` says that the columns are not loaded by TMA.
  __device__ __forceinline__ TileMultiplier(GemmMemory& memory, TileStages& stages,
                                            const Tile& tile, int consumer, int sharing_blocks,
                                            bool gathered)
      : stages_(stages),
        // A tile that lies wholly outside an operand must not read past shared memory.
        rows_(memory.space[unsigned(min(tile.row_skip, kGemmRows - 8) + consumer * kConsumerShare) /
                           8]),
        columns_(memory.space[unsigned(kGemmRows + (tile.columns ? tile.column_skip : 0)) / 8]),
        sharing_blocks_(sharing_blocks),
        gathered_(gathered) {}

  // Adds to `totals`, with the narrowest instruction that covers `columns`. The first step's stage
  // has arrived.
  template <typename X>
  __device__ __forceinline__ void multiply(TileSums& totals, int columns, int steps,
                                           StepScales scales) {
    with_constant<1, kMostColumns / kColumnStep>(ceil_div(columns, kColumnStep), [&](auto size) {
      constexpr int kColumns = decltype(size)::value * kColumnStep;
      if constexpr (std::is_same_v<X, Fp8>) {
        multiply_fp8<kColumns>(totals, steps, scales);
      } else {
        multiply_16_bits<X, kColumns>(totals, steps);
      }
    });
  }

 private:
  template <typename X, int kColumns>
  __device__ __forceinline__ void multiply_16_bits(TileSums& totals, int steps) {
    auto& sums = reinterpret_cast<float (&)[kColumns / 2]>(totals);
    Barrier* held = nullptr;
    pin(sums);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      await_stage();
      begin_products();
      multiply_panels<X>(sums, in_stage(rows_), in_stage(columns_), true);
      commit_products();
      await_products<1>();
      if (step) release(*held);
      held = &move_on();
    }
    await_products<0>();
    pin(sums);
    release(*held);
  }

  // A step's sums are added to the totals in fp32, while the other consumer has the tensor cores.
  // Registers allow that for 128 columns at a time.
  template <int kColumns>
  __device__ __forceinline__ void multiply_fp8(TileSums& totals, int steps, StepScales scales) {
    constexpr int kParts = kColumns > kMostColumns / 2 ? 2 : 1, kSums = kColumns / kParts / 2;
#pragma unroll 1
    do {
      await_stage();
      const Operand rows = in_stage(rows_), columns = in_stage(columns_);
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        float sums[kSums];
        begin_products();
        multiply_fp8_panels(sums, rows, columns.below(2 * kSums * part));
        commit_products();
        const float of_part = part ? scales.halves.values.y : scales.halves.values.x;
        float factors[2] = {scales.rows.values.x * of_part, scales.rows.values.y * of_part};
        Barrier* emptied;
        if (part == kParts - 1) {
          scales.rows.advance(steps > 1), scales.halves.advance(steps > 1);
          emptied = &move_on();
        }
        await_products<0>();
        pin(sums);
        if (part == kParts - 1) release(*emptied);
        auto& own_totals = reinterpret_cast<float (&)[kSums]>(totals[part * kSums]);
#pragma unroll
        for (int i = 0; i < kSums; ++i) own_totals[i] += sums[i] * factors[i / 2 % 2];
        pin(own_totals);
      }
    } while (--steps);
  }

  __device__ __forceinline__ Operand in_stage(Operand first) const {
    return first.below(8 * stages_.offset());
  }

  __device__ __forceinline__ void await_stage() const {
    if (!has_arrived_) stages_.await();
    if (gathered_) fence_async_proxy();
  }

  // Looks at the next stage while this one's products run. Returns what releases this one.
  __device__ __forceinline__ Barrier& move_on() {
    Barrier& emptied = stages_.emptied();
    stages_.advance();
    has_arrived_ = stages_.has_arrived();
    return emptied;
  }

  // Blocks that share an operand write to each other's stages, so each releases those of all.
  __device__ __forceinline__ void release(Barrier& emptied) const {
    const int lane = threadIdx.x % kWarp;
    if (sharing_blocks_ > 1 && lane < sharing_blocks_) arrive_in_block(lane, emptied);
    if (sharing_blocks_ == 1 && lane == 0) emptied.arrive();
  }

  TileStages& stages_;
  const Operand rows_, columns_;
  const int sharing_blocks_;
  const bool gathered_;
  bool has_arrived_ = true;
};

// Calls visit(strip, its sums) for each strip that has its bit in `strips`.
template <typename Visit>
__device__ __forceinline__ void each_strip(TileSums& totals, uint32_t strips, Visit visit) {
#pragma unroll
  for (int strip = 0; strip < kMostStrips; ++strip) {
    if (strip % 2 == 0 && !(strips >> strip)) break;
    if (strips >> strip & 1) visit(strip, totals + strip * kStripColumns / 2);
  }
}

}  // namespace sglang
