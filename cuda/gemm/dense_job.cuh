// The scales and biases of a dense product's tiles, and how a consumer hands its results over.
#pragma once

#include "tile_consumer.cuh"

namespace sglang {

// The rows and the columns are the input's and the weight's, in the order that `form` says.
template <typename T, typename X>
struct DenseJob {
  static constexpr bool kScaled = std::is_same_v<X, Fp8>;
  static constexpr int kColumns = kScaled ? kWideColumns : kMostColumns;
  static constexpr bool kStoresAtOnce = false;

  const Tiling& tiling;
  const Split& split;
  ResultHandover& handover;
  const T* bias;
  Scales of_rows, of_columns;
  int row_count, column_count;
  float scale;
  bool has_residual, gelu;
  uint32_t parity = 0;

  // These are for consume_tiles.
  __device__ __forceinline__ bool gathers() const { return false; }
  // A narrower instruction would have its halves across blocks of scales.
  __device__ __forceinline__ int columns_to_multiply(const Tile& tile) const {
    return has_blocks() ? tiling.columns : tile.columns;
  }

  __device__ __forceinline__ StepScales start(const Tile& tile) const {
    if (!kScaled) return {};
    const int2 own = rows_of_sums(tile, row_count, gated());
    StepScales scales{{of_rows, own.x, split.first_step}, {of_rows, own.y, split.first_step}};
    if (has_blocks()) {
      const int column = tile.first_column + threadIdx.x % 2 * kScaleGroup;
      scales.half = {of_columns, min(column, column_count - 1), split.first_step};
    }
    return scales;
  }

  __device__ __forceinline__ void finish(const Tile&, float (&totals)[kColumns / 2],
                                         const ResultPlaces& places) {
    handover.prepared.wait(parity);
    RowFactors factors{has_factors()};
    if (has_row_biases()) {
      const float* own =
          handover.row_biases + threadIdx.x % kWarpgroup / kWarp * 16 + threadIdx.x % kWarp / 4;
      factors.biases = {own[0], own[8]};
    }
    // Or each form's addresses would hold registers all through the products.
    const unsigned thread = computed_now(threadIdx.x);
    with_constant<kTokenRows, kGatedRows>(tiling.form, [&](auto form) {
      stage_results<Form(form.value), T>(totals, places, factors, handover, has_residual, gelu,
                                         thread);
    });
    fence_async_proxy();
    handover.staged.arrive();
    parity ^= 1;
  }

  // The storing warp calls this.
  __device__ __forceinline__ void write_factors(const Tile& tile, int consumer) const {
    for (int i = threadIdx.x % kWarp; has_row_biases() && i < kConsumerShare; i += kWarp) {
      const int row = tile.first_row + consumer * kConsumerShare + i;
      const int output = min(gated() ? row / 16 * 8 + row % 8 : row, row_count - 1);
      handover.row_biases[i] =
          early_scale() * float(bias[output + (gated() && row & 8 ? row_count : 0)]);
    }
    if (!has_factors() && !gated()) return;
    constexpr int kBatch = 4;  // loaded together
    const bool has_biases = bias && tiling.form == kTokenRows,
               has_scales = kScaled && !has_blocks();
#pragma unroll 1
    for (int first = threadIdx.x % kWarp; first < tile.columns; first += kBatch * kWarp) {
      float scales[kBatch];
      T biases[kBatch] = {};
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const uint32_t column = min(tile.first_column + first + i * kWarp, column_count - 1);
        scales[i] =
            has_scales
                ? of_columns
                      .data[(column >> of_columns.row_shift) * uint32_t(of_columns.row_stride)]
                : 1;
        if (has_biases) biases[i] = bias[column];
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + i * kWarp >= tile.columns) break;
        handover.factors[first + i * kWarp] = {early_scale() * scales[i],
                                               gated() ? scale : scale * float(biases[i])};
      }
    }
  }

 private:
  __device__ __forceinline__ bool gated() const { return tiling.form == kGatedRows; }
  __device__ __forceinline__ bool has_blocks() const { return kScaled && of_columns.group_stride; }
  __device__ __forceinline__ bool has_factors() const { return kScaled || bias || scale != 1; }
  __device__ __forceinline__ bool has_row_biases() const {
    return bias && tiling.form != kTokenRows;
  }
  // What can be applied before the gate.
  __device__ __forceinline__ float early_scale() const { return gated() ? 1 : scale; }
};

}  // namespace sglang
