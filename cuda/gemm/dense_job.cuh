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
  bool has_residual;
  uint32_t parity = 0;

  // These are for consume_tiles.
  __device__ __forceinline__ bool gathers() const { return false; }
  // A narrower instruction would have its halves across blocks of scales.
  __device__ __forceinline__ int columns_to_multiply(const Tile& tile) const {
    return has_blocks() ? tiling.columns : tile.columns;
  }

  __device__ __forceinline__ RowFactors start(const Tile& tile) const {
    const int2 own = rows_of_sums(tile, row_count, gated());
    RowFactors factors{{}, {}, has_factors()};
    if (kScaled)
      factors.scales = {{of_rows, own.x, split.first_step}, {of_rows, own.y, split.first_step}};
    if (has_blocks()) {
      const int column = tile.first_column + threadIdx.x % 2 * kScaleGroup;
      factors.scales.half = {of_columns, min(column, column_count - 1), split.first_step};
    }
    if (bias && tiling.form != kTokenRows) {
      factors.biases = {early_scale() * float(bias[own.x]), early_scale() * float(bias[own.y])};
    }
    return factors;
  }

  __device__ __forceinline__ void finish(const Tile&, float (&totals)[kColumns / 2],
                                         const ResultPlaces& places, const RowFactors& factors) {
    handover.prepared.wait(parity);
    with_constant<kTokenRows, kGatedRows>(tiling.form, [&](auto form) {
      stage_results<Form(form.value), T>(totals, places, factors, handover, has_residual);
    });
    fence_async_proxy();
    handover.staged.arrive();
    parity ^= 1;
  }

  // The storing warp calls this.
  __device__ __forceinline__ void write_column_factors(const Tile& tile) const {
#pragma unroll 4
    for (int i = threadIdx.x % kWarp; (has_factors() || gated()) && i < tile.columns; i += kWarp) {
      const int column = tile.first_column + i;
      const float second = tiling.form == kTokenRows && bias ? scale * float(bias[column])
                           : gated()                         ? scale
                                                             : 0;
      handover.factors[i] = {early_scale() * (kScaled ? of_columns.of_row(column) : 1), second};
    }
  }

 private:
  __device__ __forceinline__ bool gated() const { return tiling.form == kGatedRows; }
  __device__ __forceinline__ bool has_blocks() const { return kScaled && of_columns.group_stride; }
  __device__ __forceinline__ bool has_factors() const { return kScaled || bias || scale != 1; }
  // What can be applied before the gate.
  __device__ __forceinline__ float early_scale() const { return gated() ? 1 : scale; }
};

}  // namespace sglang
