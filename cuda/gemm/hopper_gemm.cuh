// A dense product on Hopper, of 16-bit or FP8 matrices:
//   out = residual + scale * gate((input * its scales) @ (weight * its scales).T + bias)
//
// One block stays on each SM. Its first warpgroup loads, and the other two take 64 rows of a tile
// each. The blocks of a cluster either split one tile's depth, or take two tiles that share an
// operand, of which each block loads half for both.
#pragma once

#include "tile_writer.cuh"

namespace sglang {

enum Sharing { kSharesNothing, kSharesRows, kSharesColumns };

// `rows` and `columns` are the input and the weight, in the order that `form` says, and so are
// their scales. `streams_weight` says that it is read only once.
template <typename T, typename X, int kSharedBytes>
__global__ void __launch_bounds__(kGemmThreads, 1)
    hopper_gemm(const __grid_constant__ CUtensorMap rows,
                const __grid_constant__ CUtensorMap columns, T* out, const T* bias,
                const T* residual, const float* rows_scales, const float* columns_scales,
                int64_t out_stride, int64_t residual_stride, int64_t rows_row_stride,
                int64_t rows_group_stride, int64_t columns_row_stride, int64_t columns_group_stride,
                int rows_row_shift, int columns_row_shift, int tokens, int outputs, int steps,
                int form, int sharing, int tile_columns, int stage_count, int staged_strips,
                int tiles_down, int tiles_across, int band, int streams_weight, float scale) {
  constexpr bool kScaled = std::is_same_v<X, Fp8>;
  constexpr int kDepth = kPanelRowBytes / sizeof(X);
  auto& memory = dynamic_shared<GemmMemory, kSharedBytes>();
  const int blocks = cluster_size(), rank = cluster_rank();
  const Split split(sharing ? 0 : rank, sharing ? 1 : blocks, steps);
  if (threadIdx.x == 0) {
    prefetch_map(rows), prefetch_map(columns);
    memory.init(1, sharing ? 2 : 1, split.blocks);
  }

  const bool gated = form == kGatedRows, of_tokens = form == kTokenRows;
  const int row_count = of_tokens ? tokens : outputs, column_count = of_tokens ? outputs : tokens;
  const unsigned first_tile = cluster_index(), tiles = tiles_down * tiles_across;
  auto tile_at = [&](unsigned index) -> Tile {
    auto [down, across] = place_of_tile(index, tiles_down, tiles_across, band);
    if (sharing == kSharesColumns) down = 2 * down + rank;
    if (sharing == kSharesRows) across = 2 * across + rank;
    const int first_column = across * tile_columns;
    return {down * kGemmRows, first_column, min(max(column_count - first_column, 0), tile_columns)};
  };
  Tile tile = tile_at(first_tile);
  TileStages stages(memory, tile_columns, stage_count);
  const int warpgroup = warpgroup_index();
  const int own_rows = sharing == kSharesRows ? rank * kGemmRows / 2 : 0,
            own_columns = sharing == kSharesColumns ? rank * tile_columns / 2 : 0;
  // The L2 cache is coherent, so this is safe even if the kernel before is writing the weight.
  if (threadIdx.x / kWarp == 1 && elect_one_lane()) {
    const int first = of_tokens ? tile.first_column + own_columns : tile.first_row + own_rows;
    const int end = min(split.first_step + stage_count, split.end_step);
#pragma unroll 1
    for (int step = split.first_step; step < end && streams_weight; ++step) {
      prefetch_box(of_tokens ? columns : rows, operand_box(step * kDepth, first, gated));
    }
  }
  __syncthreads();
  if (blocks > 1) await_cluster();

  if (warpgroup == 0) {
    shrink_registers<40>();
    if (threadIdx.x >= kWarp || !elect_one_lane()) return;
    const uint64_t of_rows = cache_policy(streams_weight && !of_tokens),
                   of_columns = cache_policy(streams_weight && of_tokens);
    await_predecessor();
    for (unsigned index = first_tile; index < tiles; tile = tile_at(index)) {
#pragma unroll 1
      for (int step = split.first_step; step < split.end_step; ++step, stages.advance()) {
        Barrier& barrier = stages.claim();
        barrier.arrive_expecting(stages.bytes());
        load_box(&stages.rows(own_rows), barrier, rows,
                 operand_box(step * kDepth, tile.first_row + own_rows, gated), of_rows,
                 sharing == kSharesRows);
        load_box(&stages.columns(own_columns), barrier, columns,
                 operand_box(step * kDepth, tile.first_column + own_columns, false), of_columns,
                 sharing == kSharesColumns);
      }
      if ((index += cluster_count()) >= tiles) break;
    }
    // The block must outlive the other block's last arrivals at its barriers.
    for (int i = 0; sharing && i < stage_count; ++i, stages.advance()) stages.claim();
    return;
  }

  grow_registers<232>();
  const int consumer = warpgroup - 1;
  const Scales of_rows{rows_scales, rows_row_stride, rows_group_stride, rows_row_shift};
  const Scales of_columns{columns_scales, columns_row_stride, columns_group_stride,
                          columns_row_shift};
  TileWriter<T, false> writer(memory, stages,
                              {out, residual, out_stride, residual_stride, tokens, outputs, form},
                              split, staged_strips, consumer);
  await_predecessor();
  for (unsigned index = first_tile;; tile = tile_at(index)) {
    auto column_at = [&](int at) { return min(tile.first_column + at, column_count - 1); };
    const int2 own = rows_of_sums(tile, row_count, gated);
    const StepScales step_scales(of_rows, own, of_columns,
                                 {column_at(0), column_at(kMostColumns / 2)});
    // These load while the products run.
    float row_scales[2] = {1, 1}, column_scales[2] = {1, 1};
    T biases[2] = {};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int column = column_at(threadIdx.x % kWarpgroup + i * kWarpgroup);
      if (kScaled) row_scales[i] = of_rows.of_row(i ? own.y : own.x);
      if (kScaled) column_scales[i] = of_columns.of_row(column);
      if (bias) biases[i] = bias[of_tokens ? column : i ? own.y : own.x];
    }

    TileSums totals = {};
    // A narrower instruction would have its halves across blocks of scales.
    const int multiplied = kScaled && columns_group_stride ? tile_columns : tile.columns;
    multiply_tile<X, false>(totals, {stages, split.first_step, split.end_step, sharing != 0},
                            64 * consumer, multiplied, step_scales,
                            [&] { writer.store_a_strip(); });

    TileFactors factors{{}, {}, kScaled || bias || scale != 1, {}};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float before = gated ? 1 : scale, own_bias = before * static_cast<float>(biases[i]);
      factors.rows[i] = {before * row_scales[i], of_tokens ? 0 : own_bias};
      factors.columns[i] = {column_scales[i], of_tokens ? own_bias : gated ? scale : 0};
    }
    writer.write(tile, totals, factors);
    if ((index += cluster_count()) >= tiles) break;
  }
  writer.flush();
}

}  // namespace sglang
