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

constexpr int kPrefetchedSteps = 4;

// The rows and the columns are the input's and the weight's, in the order that `form` says.
template <typename T, typename X>
struct DenseJob {
  static constexpr bool kScaled = std::is_same_v<X, Fp8>;

  const Tiling& tiling;
  const Split& split;
  const TileStorer storer;
  const T* bias;
  Scales of_rows, of_columns;
  int row_count, column_count;
  float scale;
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
    if (kScaled) factors.scales.rows = {of_rows, own, split.first_step};
    if (has_blocks()) {
      const int first = min(tile.first_column, column_count - 1);
      factors.scales.halves = {
          of_columns, {first, min(first + kScaleGroup, column_count - 1)}, split.first_step};
    }
    if (bias && tiling.form != kTokenRows) {
      factors.biases = {early_scale() * float(bias[own.x]), early_scale() * float(bias[own.y])};
    }
    return factors;
  }

  __device__ __forceinline__ void finish(const Tile&, TileSums& totals, uint32_t batch,
                                         const RowFactors& factors) {
    storer.handover.prepared.wait(parity);
    with_constant<kTokenRows, kGatedRows>(tiling.form, [&](auto form) {
      stage_batch<Form(form.value), T>(totals, batch, factors, storer.handover, storer.strips,
                                       storer.residual);
    });
    fence_async_proxy();
    storer.handover.staged.arrive();
    parity ^= 1;
  }

  // The storing warp's work for a tile.
  __device__ __forceinline__ void store(const Tile& tile) {
#pragma unroll 4
    for (int i = threadIdx.x % kWarp; (has_factors() || gated()) && i < tile.columns; i += kWarp) {
      const int column = tile.first_column + i;
      const float second = tiling.form == kTokenRows && bias ? scale * float(bias[column])
                           : gated()                         ? scale
                                                             : 0;
      storer.handover.factors[i] = {early_scale() * (kScaled ? of_columns.of_row(column) : 1),
                                    second};
    }
    for (uint32_t left = split.strips_of(tile); left; parity ^= 1) {
      const uint32_t batch = take_batch(left, tiling.staged_strips);
      storer.handover.prepared.arrive();
      if (elect_one_lane()) {
        storer.prepare(tile, batch);
        storer.handover.staged.wait(parity);
        storer.store(tile, batch);
      }
      __syncwarp();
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
            {out, has_residual ? &residual : nullptr, form, consumer, memory.results[consumer],
             memory.strips(tiling, consumer)},
            bias,
            {rows_scales, rows_row_stride, rows_group_stride, rows_row_shift},
            {columns_scales, columns_row_stride, columns_group_stride, columns_row_shift},
            row_count,
            column_count,
            scale};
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
#ifndef NOPREFETCH
    if (warp == 3 && streams_weight && elect_one_lane()) {
      const OperandLoader<X> weight(tiling, form == kTokenRows ? columns : rows,
                                    form != kTokenRows);
#pragma unroll 1
      for (int step = 0; step < min(kPrefetchedSteps, split.steps); ++step)
        weight.prefetch(tile, split.first_step + step);
    }
    __syncwarp();
#endif
    auto job = job_of(warp - 2);
    await_predecessor();
    for (;; tile = own_tile(index += cluster_count())) {
      job.store(tile);
      if (tile.is_last) break;
    }
    STAMP(7);
  }
}

}  // namespace sglang
