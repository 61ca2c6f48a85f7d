// A consumer warpgroup's products for its 64 rows of a tile.
//
// A consumer waits for each step's products. The other consumer has the tensor cores meanwhile.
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

// The scales that change from step to step: those of a thread's two rows, and of the two halves of
// the tile's columns. Each half must lie in one block of scales.
class StepScales {
 public:
  __device__ __forceinline__ StepScales(Scales of_rows, int2 rows, Scales of_columns = {},
                                        int2 columns = {})
      : rows_(of_rows, rows), columns_(of_columns, columns) {}

  __device__ __forceinline__ float4 at(int step) const {
    const float2 rows = rows_.at(step), columns = columns_.at(step);
    return {rows.x, rows.y, columns.x, columns.y};
  }

 private:
  // The plan has checked that 32 bits reach every scale.
  struct Pair {
    const float* data;
    uint32_t stride, first, second;

    __device__ __forceinline__ Pair(Scales scales, int2 rows)
        : data(scales.data),
          stride(scales.group_stride),
          first((rows.x >> scales.row_shift) * scales.row_stride),
          second((rows.y >> scales.row_shift) * scales.row_stride) {}
    __device__ __forceinline__ float2 at(uint32_t step) const {
      return stride ? float2{data[first + step * stride], data[second + step * stride]}
                    : float2{1, 1};
    }
  };
  Pair rows_, columns_;
};

struct TileSteps {
  TileStages& stages;
  int first, end;
  // Whether another block loads a part of each stage.
  bool shares;
};

template <typename X, int kColumns, bool kGathered, typename Between>
__device__ __forceinline__ void multiply_16_bits(TileSums& totals, TileSteps steps, int first_row,
                                                 Between between) {
  auto& sums = reinterpret_cast<float (&)[kColumns / 2]>(totals);
  TileStages& stages = steps.stages;
#pragma unroll 1
  for (int step = steps.first; step < steps.end; ++step, stages.advance()) {
    stages.await();
    if (kGathered) fence_async_proxy();
    pin(sums);
    begin_products();
    multiply_panels<X>(sums, stages.rows(first_row), stages.columns(), true);
    commit_products();
    await_products<0>();
    pin(sums);
    stages.release(steps.shares);
    between();
  }
}

// A step's sums are added to the totals in fp32. Registers allow that for 128 columns at a time.
template <int kColumns, bool kGathered, typename Between>
__device__ __forceinline__ void multiply_fp8(TileSums& totals, TileSteps steps, int first_row,
                                             const StepScales& scales, Between between) {
  constexpr int kParts = kColumns > kMostColumns / 2 ? 2 : 1, kSums = kColumns / kParts / 2;
  TileStages& stages = steps.stages;
  float4 own = scales.at(max(min(steps.first, steps.end - 1), 0));
#pragma unroll 1
  for (int step = steps.first; step < steps.end; ++step, stages.advance()) {
    stages.await();
    if (kGathered) fence_async_proxy();
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      float sums[kSums];
      begin_products();
      multiply_fp8_panels(sums, stages.rows(first_row), stages.columns(2 * kSums * part));
      commit_products();
      const float of_part = part ? own.w : own.z, factors[2] = {own.x * of_part, own.y * of_part};
      if (part == kParts - 1) own = scales.at(min(step + 1, steps.end - 1));
      await_products<0>();
      pin(sums);
      if (part == kParts - 1) stages.release(steps.shares);
      auto& own_totals = reinterpret_cast<float (&)[kSums]>(totals[part * kSums]);
#pragma unroll
      for (int i = 0; i < kSums; ++i) own_totals[i] += sums[i] * factors[i / 2 % 2];
      pin(own_totals);
    }
    between();
  }
}

// Adds to `totals`, with the narrowest instruction that covers `columns`. It calls `between` after
// each step. kGathered says that the columns were not loaded by TMA.
template <typename X, bool kGathered, typename Between>
__device__ __forceinline__ void multiply_tile(TileSums& totals, TileSteps steps, int first_row,
                                              int columns, const StepScales& scales,
                                              Between between) {
  with_constant<1, kMostColumns / kColumnStep>(ceil_div(columns, kColumnStep), [&](auto size) {
    constexpr int kColumns = decltype(size)::value * kColumnStep;
    if constexpr (std::is_same_v<X, Fp8>) {
      multiply_fp8<kColumns, kGathered>(totals, steps, first_row, scales, between);
    } else {
      multiply_16_bits<X, kColumns, kGathered>(totals, steps, first_row, between);
    }
  });
}

}  // namespace sglang
