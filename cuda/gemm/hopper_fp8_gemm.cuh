// out = (a * a's scales) @ (b * b's scales).T + bias on Hopper, where both matrices are FP8.
//
// One block stays on each SM, and takes tiles of 128 rows of `a` by kParts * 128 rows of `b`. Its
// first warpgroup loads, and the other two take 64 rows each. The blocks of a cluster have the same
// rows of `b`, and each loads one part of them for both.
#pragma once

#include "../common/cluster.cuh"
#include "../common/fp8.cuh"
#include "../common/wgmma.cuh"

namespace sglang {

constexpr int kGemmRows = 128, kGemmConsumers = 2;

template <int kParts, int kStages>
struct GemmStages {
  Panel<kGemmRows> a[kStages], b[kStages][kParts];
  Panel<16> results[4 * kGemmConsumers];
  // The scale and the bias of each column of a tile, for even tiles and odd ones.
  float2 columns[kGemmConsumers][2][kParts * kGemmRows];
  Ring<kStages> ring;
};

// Tiles go down a band of 2,048 rows before they move right, so that those that run together share
// both matrices in the L2 cache.
template <int kRows, int kColumns>
struct GemmTiles {
  unsigned down, across;

  __device__ __forceinline__ int2 corner(unsigned tile) const {
    constexpr unsigned kBand = 2048 / kRows;
    const unsigned above = tile / (kBand * across) * kBand, inside = tile - above * across;
    const unsigned height = min(kBand, down - above);
    return {int((above + inside % height) * kRows), int(inside / height * kColumns)};
  }
};

template <typename T, int kParts, int kCluster, int kStages, int kSharedBytes>
__global__ void __launch_bounds__((1 + kGemmConsumers) * kWarpgroup, 1)
    hopper_fp8_gemm(const __grid_constant__ CUtensorMap a, const __grid_constant__ CUtensorMap b,
                    T* out, const T* bias, const float* a_scales, const float* b_scales,
                    int64_t out_stride, int64_t a_row_stride, int64_t a_group_stride,
                    int64_t b_row_stride, int64_t b_group_stride, int a_row_shift, int b_row_shift,
                    int m, int n, int k) {
  static_assert(kCluster == 1 || kCluster == kParts);
  constexpr int kColumns = kParts * kGemmRows;
  auto& stages = dynamic_shared<GemmStages<kParts, kStages>, kSharedBytes>();
  if (threadIdx.x == 0) {
    prefetch_map(a), prefetch_map(b);
    stages.ring.init(1, 4 * kGemmConsumers * kCluster);
  }
  __syncthreads();
  if (kCluster > 1) await_cluster();
  await_predecessor();

  const GemmTiles<kCluster * kGemmRows, kColumns> tiles{ceil_div<unsigned>(m, kCluster * kGemmRows),
                                                        ceil_div<unsigned>(n, kColumns)};
  const unsigned first_tile = blockIdx.x / kCluster, clusters = gridDim.x / kCluster;
  const int rank = blockIdx.x % kCluster, steps = ceil_div(k, kScaleGroup);
  const int warpgroup = warpgroup_index(), lane = threadIdx.x % kWarp;
  Cursor<kStages> at;
  if (warpgroup == 0) {
    shrink_registers<40>();
    if (threadIdx.x >= kWarp || !elect_one_lane()) return;
    for (unsigned tile = first_tile; tile < tiles.down * tiles.across; tile += clusters) {
      const auto [row, column] = tiles.corner(tile);
#pragma unroll 1
      for (int depth = 0; depth < k; depth += kScaleGroup, at.advance()) {
        Barrier& barrier = stages.ring.claim(at);
        barrier.arrive_expecting((1 + kParts) * sizeof(Panel<kGemmRows>));
        load_box(&stages.a[at.stage], barrier, a, depth, row + rank * kGemmRows);
#pragma unroll
        for (int i = 0; i < kParts; i += kCluster) {
          load_box<kCluster>(&stages.b[at.stage][i + rank], barrier, b, depth,
                             column + (i + rank) * kGemmRows);
        }
      }
    }
    // The block must outlive the other block's last arrivals at its barriers.
    for (int i = 0; kCluster > 1 && i < kStages; ++i, at.advance()) stages.ring.claim(at);
    return;
  }

  grow_registers<232>();
  const Scales of_a{a_scales, a_row_stride, a_group_stride, a_row_shift};
  const Scales of_b{b_scales, b_row_stride, b_group_stride, b_row_shift};
  const int consumer = warpgroup - 1, warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp - 4, 0);
  int parity = 0;
  for (unsigned tile = first_tile; tile < tiles.down * tiles.across; tile += clusters) {
    const int2 corner = tiles.corner(tile);
    const int first_row = corner.x + rank * kGemmRows + 16 * warp, first_column = corner.y;
    float row_scales[2], part_scales[kParts];
    auto load_scales = [&](int step) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        row_scales[i] = of_a.at(min(first_row + lane / 4 + 8 * i, m - 1), step);
      }
#pragma unroll
      for (int i = 0; i < kParts; ++i) {
        part_scales[i] = of_b.of_group(min(first_column + i * kGemmRows, n - 1), step);
      }
    };
    load_scales(0);
    float column_scales[kParts];
    T biases[kParts] = {};
#pragma unroll
    for (int i = 0; i < kParts; ++i) {
      const int column = min(first_column + i * kGemmRows + int(threadIdx.x % kWarpgroup), n - 1);
      column_scales[i] = of_b.of_row(column);
      if (bias) biases[i] = bias[column];
    }

    // While one warpgroup scales and adds a step's sums, the other has the tensor cores.
    float totals[kParts][64] = {}, sums[64];
#pragma unroll 1
    for (int step = 0; step < steps; ++step, at.advance()) {
      stages.ring.await(at);
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        begin_products();
        multiply_fp8_panels(sums, {stages.a[at.stage], 64 * consumer}, stages.b[at.stage][part]);
        commit_products();
        const float scales[2] = {row_scales[0] * part_scales[part],
                                 row_scales[1] * part_scales[part]};
        if (part == kParts - 1) load_scales(min(step + 1, steps - 1));
        await_products<0>();
        pin(sums);
        if (part == kParts - 1 && lane < kCluster) {
          Barrier& emptied = stages.ring.emptied[at.stage];
          kCluster > 1 ? arrive_in_block(lane, emptied) : emptied.arrive();
        }
#pragma unroll
        for (int i = 0; i < 64; ++i) totals[part][i] += sums[i] * scales[i / 2 % 2];
        pin(totals[part]);
      }
    }

    float2* columns = stages.columns[consumer][parity ^= 1];
#pragma unroll
    for (int i = 0; i < kParts; ++i) {
      columns[i * kGemmRows + threadIdx.x % kWarpgroup] = {column_scales[i], float(biases[i])};
    }
    named_sync(warpgroup, kWarpgroup);
    Panel<16>& staged = stages.results[warp];
#pragma unroll
    for (int panel = 0; panel < 2 * kParts; ++panel) {
      __syncwarp();
      stage_result<T>(staged, [&](int i) {
        const auto both = load<4>(&columns[panel * kPanelColumns + i / 4 * 8 + lane % 4 * 2].x);
        return totals[panel / 2][panel % 2 * 32 + i] * both[i % 2 * 2] + both[i % 2 * 2 + 1];
      });
      __syncwarp();
      const int column = first_column + panel * kPanelColumns + lane % 8 * 8;
#pragma unroll
      for (int i = 0; i < 16; i += 4) {
        const int row = first_row + i + lane / 8;
        const uint4 values = staged.chunk(i + lane / 8, lane % 8);
        if (row < m && column < n) {
          *reinterpret_cast<uint4*>(out + row * out_stride + column) = values;
        }
      }
    }
  }
}

}  // namespace sglang
