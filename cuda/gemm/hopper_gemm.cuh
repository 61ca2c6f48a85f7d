// A dense product on Hopper, of 16-bit or FP8 matrices:
//   out = residual + scale * gate((input * its scales) @ (weight * its scales).T + bias)
//
// One block stays on each SM. Its first warpgroup has a warp that loads and two that store, and the
// other two warpgroups multiply.
#pragma once
#ifndef STAMP
#define STAMP(i)
#endif

#include "tile_consumer.cuh"
#include "tile_loader.cuh"

namespace sglang {

// `rows` and `columns` are the input and the weight, in the order that `form` says, and so are
// their scales. The parameters from `form` on are those of Tiling.
template <typename T, typename X, int kSharedBytes>
__global__ void __launch_bounds__((1 + kGemmConsumers) * kWarpgroup, 1)
    hopper_gemm(const __grid_constant__ CUtensorMap rows,
                const __grid_constant__ CUtensorMap columns, T* out, const T* bias,
                const T* residual, const float* rows_scales, const float* columns_scales,
                int64_t out_stride, int64_t residual_stride, int64_t rows_row_stride,
                int64_t rows_group_stride, int64_t columns_row_stride, int64_t columns_group_stride,
                int rows_row_shift, int columns_row_shift, int tokens, int outputs, float scale,
                int across, int form, int sharing, int tile_columns, int stage_count,
                int staged_strips, int down, int band, int steps, int streams_weight,
                int loaded_rows, int last_row_start, int last_column_start) {
  constexpr bool kScaled = std::is_same_v<X, Fp8>;
  STAMP(0);
  const Tiling tiling{form,           sharing,     tile_columns,   stage_count,
                      staged_strips,  down,        band,           steps,
                      streams_weight, loaded_rows, last_row_start, last_column_start};
  auto& memory = held_in_register(dynamic_shared<GemmMemory, kSharedBytes>());
  const int warp = warp_index();
  if (threadIdx.x == kWarp) prefetch_map(rows), prefetch_map(columns);
  if (warp == 4) memory.init(1, tiling);

  const bool gated = form == kGatedRows, of_tokens = form == kTokenRows;
  const int row_count = of_tokens ? tokens : outputs, column_count = of_tokens ? outputs : tokens;
  auto own_tile = [&](unsigned index) {
    Tile tile = tile_at(tiling, across, index);
    tile.columns = min(max(column_count - tile.first_column, 0), tile_columns);
    return tile;
  };
  unsigned index = cluster_index();
  Tile tile = own_tile(index);
  const Split split(tiling);
  const BoxLoader<X> boxes(tiling, rows, &columns);
  const Scales of_columns{columns_scales, columns_row_stride, columns_group_stride,
                          columns_row_shift};
  const float ungated_scale = gated ? 1 : scale;
  const bool has_factors = kScaled || bias || scale != 1;
  auto storer_for = [&](int consumer) -> TileStorer<T, false> {
    return {
        out,     residual, out_stride, residual_stride,          tokens,
        outputs, form,     consumer,   memory.results[consumer], memory.strips(tiling, consumer)};
  };
  cluster_size() > 1 ? sync_cluster() : __syncthreads();

  if (warp >= 4) {
    grow_registers<232>();
    await_predecessor();
    STAMP(1);
    // A narrower instruction would have its halves across blocks of scales.
    const bool has_blocks = kScaled && columns_group_stride;
    consume_tiles<X>(
        memory, tiling, split, storer_for(warp / 4 - 1), false, has_blocks, [&](const Tile& tile) {
          const int2 own = rows_of_sums(tile, row_count, gated);
          RowFactors factors{{}, {}, has_factors};
          if (kScaled) {
            factors.scales.rows = {
                {rows_scales, rows_row_stride, rows_group_stride, rows_row_shift},
                own,
                split.first_step};
          }
          if (has_blocks) {
            const int first = min(tile.first_column, column_count - 1);
            factors.scales.halves = {
                of_columns, {first, min(first + kScaleGroup, column_count - 1)}, split.first_step};
          }
          if (bias && !of_tokens) {
            factors.biases = {ungated_scale * float(bias[own.x]),
                              ungated_scale * float(bias[own.y])};
          }
          return factors;
        });
    return;
  }

  shrink_registers<40>();
  if (warp == 0) {
    TileStages stages(memory, tiling);
    await_predecessor();
    for (;; tile = own_tile(index += cluster_count())) {
      load_tile(stages, boxes, split, tile, [](Barrier&, int) {});
      if (tile.is_last) break;
    }
    outlive_partner(stages, tiling);
  } else if (warp == 1) {
    if (!streams_weight || !elect_one_lane()) return;
#ifndef NOPREFETCH
#pragma unroll 1
    for (int step = 0; step < min(stage_count, split.steps); ++step) {
      boxes.prefetch_weights(tile, split.first_step + step);
    }
#endif
  } else {
    const auto storer = storer_for(warp - 2);
    await_predecessor();
    for (uint32_t parity = 0;; tile = own_tile(index += cluster_count())) {
#pragma unroll 4
      for (int i = threadIdx.x % kWarp; (has_factors || gated) && i < tile.columns; i += kWarp) {
        const int column = tile.first_column + i;
        const float second = of_tokens && bias ? scale * float(bias[column]) : gated ? scale : 0;
        storer.handover.factors[i] = {ungated_scale * (kScaled ? of_columns.of_row(column) : 1),
                                      second};
      }
      storer.serve(tile, split.strips_of(tile), staged_strips, parity);
      if (tile.is_last) break;
    }
  }
}

}  // namespace sglang
