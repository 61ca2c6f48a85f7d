// Copies the input's rows for a block of pairs into the columns of a stage.
#pragma once

#include "../common/tensor_core.cuh"
#include "../gemm/tile_stages.cuh"

namespace sglang {

// A warpgroup does this. Eight lanes copy a panel of every sixteenth row.
template <typename X>
class PairGatherer {
 public:
  // `row_of(column)` is negative for padding. The plan has checked that the starts fit 31 bits.
  template <typename Row>
  __device__ __forceinline__ PairGatherer(const X* input, int64_t stride, int width, Row row_of)
      : input_(input), width_(width) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = row_of(first_column() + 16 * (8 * i + chunk()));
      starts_[i] = row < 0 ? -1 : row * int(stride / kVector);
    }
  }

  __device__ __forceinline__ void copy(const TileStages& stages, int columns, int step) const {
    const int depth = (8 * step + chunk()) * kVector;
    const auto* from =
        computed_now(reinterpret_cast<const uint4*>(input_ + min(depth, width_ - kVector)));
    const uint32_t to =
        shared_address(&stages.columns(first_column()).chunk(first_column() % 8, chunk()));
#pragma unroll
    for (int first = 0; first < kWideColumns / 16; first += kBatch) {
      if (16 * first >= columns) break;
      // The addresses come first, or each copy would wait for the last one's registers.
      int starts[kBatch];
      const uint4* rows[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        starts[i] = __shfl_sync(kAllLanes, starts_[first / 8], first % 8 + i, 8);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) rows[i] = computed_now(from + starts[i]);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        // Padding keeps whatever the stage had, since its sums are dropped.
        if (starts[i] >= 0)
          copy_async(to + 16 * (first + i) * kPanelRowBytes, rows[i], depth < width_);
      }
    }
  }

 private:
  static constexpr int kVector = 16 / sizeof(X), kBatch = 4;
  __device__ __forceinline__ static int chunk() { return threadIdx.x % 8; }
  __device__ __forceinline__ static int first_column() { return threadIdx.x / 8; }

  const X* input_;
  // The eight lanes hold the starts of their sixteen rows between them.
  int width_, starts_[2];
};

}  // namespace sglang
