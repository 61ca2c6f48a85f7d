// A dense product on Hopper, of 16-bit or FP8 matrices:
//   out = residual + scale * gate((input * its scales) @ (weight * its scales).T + bias)
//
// One block stays on each SM. Its first warpgroup has two warps that load and two that store, and
// the other two warpgroups multiply.
#pragma once

#include "dense_job.cuh"
#include "tile_loader.cuh"
#include "tile_storer.cuh"

namespace sglang {

template <typename T, typename X, int kSharedBytes>
__global__ void __launch_bounds__((1 + kGemmConsumers) * kWarpgroup, 1)
    hopper_gemm(const __grid_constant__ CUtensorMap rows,
                const __grid_constant__ CUtensorMap columns,
                const __grid_constant__ CUtensorMap out,
                const __grid_constant__ CUtensorMap residual, const T* bias,
                const float* rows_scales, const float* columns_scales, int64_t rows_row_stride,
                int64_t rows_group_stride, int64_t columns_row_stride, int64_t columns_group_stride,
                int rows_row_shift, int columns_row_shift, int row_count, int column_count,
                int has_residual, int gelu, float scale, int constant_weight, int across,
                SGLANG_TILE_PARAMETERS) {
  const Tiling tiling{SGLANG_TILE_ARGUMENTS};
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
            has_residual != 0,
            gelu != 0};
  };
  cluster_size() > 1 ? sync_cluster() : __syncthreads();

  if (warp >= 4) {
    grow_registers<232>();
    await_predecessor();
    consume_tiles<X>(memory, tiling, split, warp / 4 - 1, job_of(warp / 4 - 1));
    return;
  }

  shrink_registers<40>();
  if (warp < 2) {
    const OperandLoader<X> loader(tiling, warp == 0 ? rows : columns, warp == 0);
    TileStages stages(memory, tiling);
    if (!elect_one_lane()) return;
    const bool loads_weight = (warp == 1) == (form == kTokenRows);
    if (!(loads_weight && constant_weight)) await_predecessor();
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
      job_of(storer.consumer).write_factors(tile, storer.consumer);
      if (places.strips) storer.serve(tile, places, last.stage());
      if (tile.is_last) break;
    }
  }
}

}  // namespace sglang
