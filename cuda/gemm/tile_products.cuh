// A consumer warpgroup's products for its 64 rows of a tile.
#pragma once

#include "../common/fp8.cuh"
#include "tile_stages.cuh"

namespace sglang {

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

// The scale of one row of an operand, step by step. The plan has checked that 32 bits reach it.
class StepScale {
 public:
  float value = 1;

  StepScale() = default;
  __device__ __forceinline__ StepScale(Scales scales, int row, int first_step)
      : data_(scales.data),
        stride_(scales.group_stride),
        at_((row >> scales.row_shift) * scales.row_stride + first_step * stride_) {
    value = data_[at_];
  }

  __device__ __forceinline__ void advance(bool has_next) {
    if (has_next && stride_) value = data_[at_ += stride_];
  }

 private:
  const float* data_ = nullptr;
  uint32_t stride_ = 0, at_ = 0;
};

struct StepScales {
  // Those of a thread's two rows.
  StepScale upper, lower;
  // If the columns have scales by block, even lanes have the first half's, and odd ones the
  // second's.
  StepScale half;

  __device__ __forceinline__ void advance(bool has_next) {
    upper.advance(has_next), lower.advance(has_next), half.advance(has_next);
  }
};

class TileMultiplier {
 public:
  // `gathered` says that the columns are not loaded by TMA.
  __device__ __forceinline__ TileMultiplier(GemmMemory& memory, TileStages& stages,
                                            const Tile& tile, int consumer, StageReleaser releaser,
                                            bool gathered)
      : stages_(stages),
        // A tile that lies wholly outside an operand must not read past shared memory.
        rows_(memory.space[unsigned(min(tile.row_skip, kGemmRows - 8) + consumer * kConsumerShare) /
                           8]),
        columns_(memory.space[unsigned(kGemmRows + (tile.columns ? tile.column_skip : 0)) / 8]),
        releaser_(releaser),
        gathered_(gathered) {}

  // Adds to `totals`, with the narrowest instructions that cover `columns`. The first step's stage
  // has arrived. The last one's is neither released nor left.
  template <typename X, int kSize>
  __device__ __forceinline__ void multiply(float (&totals)[kSize], int columns, int steps,
                                           StepScales scales) {
    with_constant<1, 2 * kSize / kColumnStep>(ceil_div(columns, kColumnStep), [&](auto size) {
      constexpr int kColumns = decltype(size)::value * kColumnStep;
      if constexpr (!std::is_same_v<X, Fp8>) {
        multiply_16_bits<X, kColumns>(totals, steps);
      } else if constexpr (kColumns <= kMostOverlapped) {
        multiply_fp8_steps<kColumns>(totals, steps, scales);
      } else {
        multiply_fp8_parts<kColumns, kColumns <= kMostWhole ? 1 : 2>(totals, steps, scales);
      }
    });
  }

 private:
  // An FP8 step's sums are added to the totals in fp32. Up to so many columns there are registers
  // for two sets of sums, and for one.
  static constexpr int kMostOverlapped = 128, kMostWhole = 192;

  template <int kSums>
  struct Fp8Part {
    float sums[kSums], factors[2];

    __device__ __forceinline__ void start(Operand rows, Operand columns, int part,
                                          const StepScales& scales) {
      begin_products();
      multiply_fp8_panels(sums, rows, columns.below(2 * kSums * part));
      commit_products();
      const float of_part = __shfl_sync(kAllLanes, scales.half.value, part);
      factors[0] = scales.upper.value * of_part, factors[1] = scales.lower.value * of_part;
    }

    __device__ __forceinline__ void add_to(float* totals, int part) {
      auto& own = reinterpret_cast<float (&)[kSums]>(totals[part * kSums]);
      pin(sums);
#pragma unroll
      for (int i = 0; i < kSums; ++i) own[i] += sums[i] * factors[i / 2 % 2];
      pin(own);
    }
  };

  template <typename X, int kColumns>
  __device__ __forceinline__ void multiply_16_bits(float* totals, int steps) {
    constexpr int kMore = kColumns - kWideColumns;
    auto& sums = *reinterpret_cast<float (*)[(kMore > 0 ? kWideColumns : kColumns) / 2]>(totals);
    auto& more = *reinterpret_cast<float (*)[kMore > 0 ? kMore / 2 : 1]>(totals + kWideColumns / 2);
    auto pin_all = [&] {
      pin(sums);
      if constexpr (kMore > 0) pin(more);
    };
    int before = 0;
    pin_all();
    fence_gathered();
#pragma unroll 1
    for (int step = 1;; ++step) {
      begin_products();
      multiply_panels<X>(sums, in_stage(rows_), in_stage(columns_), true);
      if constexpr (kMore > 0)
        multiply_panels<X>(more, in_stage(rows_), in_stage(columns_).below(kWideColumns), true);
      commit_products();
      await_products<1>();
      releaser_.release(before, step > 1);
      if (step == steps) break;
      before = move_on();
      await_stage();
    }
    await_products<0>();
    pin_all();
  }

  // Two steps at a time. The second one's products run while the first one's sums are added.
  template <int kColumns>
  __device__ __forceinline__ void multiply_fp8_steps(float* totals, int steps, StepScales scales) {
    Fp8Part<kColumns / 2> first, second;
    fence_gathered();
#pragma unroll 1
    for (; steps > 1; steps -= 2) {
      first.start(in_stage(rows_), in_stage(columns_), 0, scales);
      scales.advance(true);
      const int before = move_on();
      await_stage();
      second.start(in_stage(rows_), in_stage(columns_), 0, scales);
      await_products<1>();
      releaser_.release(before);
      first.add_to(totals, 0);
      end_fp8_step(second, totals, 0, steps > 2, scales);
    }
    if (steps == 0) return;
    first.start(in_stage(rows_), in_stage(columns_), 0, scales);
    end_fp8_step(first, totals, 0, false, scales);
  }

  // A step at a time, whole or in halves. The other consumer has the tensor cores while this one
  // adds.
  template <int kColumns, int kParts>
  __device__ __forceinline__ void multiply_fp8_parts(float* totals, int steps, StepScales scales) {
    Fp8Part<kColumns / kParts / 2> part;
    fence_gathered();
#pragma unroll 1
    do {
      const Operand rows = in_stage(rows_), columns = in_stage(columns_);
      part.start(rows, columns, 0, scales);
      if constexpr (kParts == 2) {
        await_products<0>();
        part.add_to(totals, 0);
        part.start(rows, columns, 1, scales);
      }
      end_fp8_step(part, totals, kParts - 1, steps > 1, scales);
    } while (--steps);
  }

  // All that can be done for the next step comes before the wait for this one's last products.
  template <typename Part>
  __device__ __forceinline__ void end_fp8_step(Part& running, float* totals, int part,
                                               bool has_next, StepScales& scales) {
    const int before = stages_.stage();
    scales.advance(has_next);
    stages_.advance(has_next);
    const bool has_arrived = stages_.has_arrived();
    await_products<0>();
    releaser_.release(before, has_next);
    running.add_to(totals, part);
    if (has_next && !has_arrived) stages_.await();
    fence_gathered();
  }

  __device__ __forceinline__ Operand in_stage(Operand first) const {
    return first.below(8 * stages_.offset());
  }

  __device__ __forceinline__ void fence_gathered() const {
    if (gathered_) fence_async_proxy();
  }
  __device__ __forceinline__ void await_stage() const { stages_.await(), fence_gathered(); }

  // Returns the stage that it leaves.
  __device__ __forceinline__ int move_on() {
    const int stage = stages_.stage();
    stages_.advance();
    return stage;
  }

  TileStages& stages_;
  const Operand rows_, columns_;
  const StageReleaser releaser_;
  const bool gathered_;
};

// Calls visit(strip, its sums) for each strip that has its bit in `strips`.
template <int kSize, typename Visit>
__device__ __forceinline__ void each_strip(float (&totals)[kSize], uint32_t strips, Visit visit) {
#pragma unroll
  for (int strip = 0; strip < 2 * kSize / kStripColumns; ++strip) {
    if (strip % 2 == 0 && !(strips >> strip)) break;
    if (strips >> strip & 1) visit(strip, totals + strip * kStripColumns / 2);
  }
}

}  // namespace sglang
