// Writes packed weights out as a plain matrix, for a product with many tokens.
#pragma once

#include "../common/packed_weights.cuh"

namespace sglang {

__device__ __forceinline__ float e2m1_value(uint32_t half, int pair) {
  const uint32_t sign = half >> mxfp4_sign_bit(pair), others = half >> mxfp4_low_bit(pair) & 7;
  return __uint_as_float(sign << 31 | others << 22) * 0x1p126f;
}

// A thread takes eight adjacent columns of kRows rows. The rows of `out` are padded as the
// weights'.
template <typename T, int kRows, int kThreads>
__global__ void __launch_bounds__(kThreads)
    unpack_weights(T* out, const uint8_t* weight, int64_t weight_stride, int rows, int width,
                   SGLANG_GROUP_PARAMETERS(T)) {
  const int column = (blockIdx.y * kThreads + threadIdx.x) * 8, pair = column / 8 % 4;
  const int64_t group = SGLANG_GROUPS(T).offset_of(column);
  const int64_t out_stride = ceil_div(width, kPackedBlock) * kPackedBlock;
  weight += column / kPackedBlock * 64 + column / kPackedWord % 4 * 4;
  await_predecessor();
  if (column >= width) return;
  auto row_at = [&](int i) { return min(int(blockIdx.x) * kRows + i, rows - 1); };
  uint32_t words[kRows][4];
  float scales[kRows], zeros[kRows];
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
#pragma unroll
    for (int lane = 0; lane < 4; ++lane) {
      words[i][lane] =
          *reinterpret_cast<const uint32_t*>(weight + row_at(i) * weight_stride + 16 * lane);
    }
    scales[i] = group_scales[group + row_at(i)];
    zeros[i] = group_zeros ? float(group_zeros[group + row_at(i)]) : kDefaultZero;
  }
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    store(out + row_at(i) * out_stride + column, Vec<T, 8>::from([&](int j) {
            const uint32_t half = words[i][j / 2] >> j % 2 * 16, code = half >> 4 * pair & 15;
            return (is_mxfp4 ? e2m1_value(half, pair) : float(code) - zeros[i]) * scales[i];
          }));
  }
}

}  // namespace sglang
