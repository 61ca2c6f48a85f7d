// A dense product on Hopper, of 16-bit or FP8 matrices:
//   out = residual + scale * gate((input * its scales) @ (weight * its scales).T + bias)
//
// One block stays on each SM. Its first warpgroup has two warps that load and two that store, and
// the other two warpgroups multiply.
#pragma once
#ifndef STAMP
#define STAMP(i)
#endif

#include "tile_consumer.cuh"
#include "tile_loader.cuh"
#include "tile_storer.cuh"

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

// The parameters from `form` on are those of Tiling.
template <typename T, typename X, int kSharedBytes>
__global__ void __launch_bounds__((1 + kGemmConsumers) * kWarpgroup, 1)
    hopper_gemm(const __grid_constant__ CUtensorMap rows,
                const __grid_constant__ CUtensorMap columns,
                const __grid_constant__ CUtensorMap out,
                const __grid_constant__ CUtensorMap residual, const T* bias,
                const float* rows_scales, const float* columns_scales, int64_t rows_row_stride,
                int64_t rows_group_stride, int64_t columns_row_stride, int64_t columns_group_stride,
                int rows_row_shift, int columns_row_shift, int row_count, int column_count,
                int has_residual, float scale, int across, int form, int tile_columns,
                int stage_count, int staged_strips, int down, int band, int tall, int wide,
                int steps, int streams_weight, int loaded_rows, int last_row_start,
                int last_column_start) {
  STAMP(0);
  const Tiling tiling{
      form,           tile_columns, stage_count,    staged_strips,    down, band, tall, wide, steps,
      streams_weight, loaded_rows,  last_row_start, last_column_start};
  auto& memory = held_in_register(dynamic_shared<GemmMemory, kSharedBytes>());
  const int warp = warp_index();
  if (warp < 3 && elect_one_lane()) prefetch_map(warp == 0 ? rows : warp == 1 ? columns : out);
  if (warp == 4) memory.init(2, tiling);

  auto own_tile = [&](unsigned index) {
    Tile tile = tile_at(tiling, across, index);
    tile.columns = min(max(column_count - tile.first_column, 0), tile_columns);
    return tile;
  };
  unsigned index = cluster_index();
  Tile tile = own_tile(index);
  const Split split(tiling);
  auto job_of = [&](int consumer) -> DenseJob<T, X> {
    return {tiling,
            split,
            memory.results[consumer],
            bias,
            {rows_scales, rows_row_stride, rows_group_stride, rows_row_shift},
            {columns_scales, columns_row_stride, columns_group_stride, columns_row_shift},
            row_count,
            column_count,
            scale,
            has_residual != 0};
  };
  cluster_size() > 1 ? sync_cluster() : __syncthreads();

  if (warp >= 4) {
    grow_registers<232>();
    await_predecessor();
    STAMP(1);
    consume_tiles<X>(memory, tiling, split, warp / 4 - 1, job_of(warp / 4 - 1));
    return;
  }

  shrink_registers<40>();
  if (warp < 2) {
    const OperandLoader<X> loader(tiling, warp == 0 ? rows : columns, warp == 0);
    TileStages stages(memory, tiling);
    if (!elect_one_lane()) return;
    await_predecessor();
    STAMP(2);
    for (;; tile = own_tile(index += cluster_count())) {
      loader.load_tile(stages, split, tile);
      if (tile.is_last) break;
    }
    outlive_partners(stages, tiling);
  } else {
    TileStorer storer{memory, tiling, out, has_residual ? &residual : nullptr, warp - 2};
    TileStages last(memory, tiling);
    last.advance_by(split.steps - 1);
    await_predecessor();
    for (;; tile = own_tile(index += cluster_count()), last.advance_by(split.steps)) {
      const ResultPlaces places(memory, tiling, last, split.strips_of(tile), storer.consumer);
      job_of(storer.consumer).write_column_factors(tile);
      if (places.strips) storer.serve(tile, places, last.stage());
      if (tile.is_last) break;
    }
    STAMP(7);
  }
}

}  // namespace sglang
