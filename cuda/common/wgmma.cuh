// Hopper's asynchronous matrix product, which a warpgroup of four warps issues together.
//
// The result has 64 rows, 16 for each warp. With g = lane / 4 and t = lane % 4, a thread's element
// i is in its warp's row g + 8 * (i / 2 % 2), and in column 8 * (i / 4) + 2 * t + i % 2.
#pragma once

#include "tma.cuh"
#include "wgmma_sizes.cuh"

namespace sglang {

constexpr int kPanelColumns = 64, kPanelRowBytes = 128;

// Rows of 64 16-bit elements or 128 FP8 ones, as TMA writes them with a swizzle of 128 bytes.
template <int kRows>
struct alignas(1024) Panel {
  uint4 rows[kRows][8];

  // Columns 8 * index to 8 * index + 7 of a row.
  __device__ __forceinline__ uint4& chunk(int row, int index) { return rows[row][index ^ row % 8]; }
};

// Tells wgmma where an operand is in shared memory.
struct Operand {
  uint32_t low;

  // Starts at a row that is a multiple of 8. Only a transposed operand runs on into the next panel.
  template <int kRows>
  __device__ __forceinline__ Operand(const Panel<kRows>& panel, int row = 0)
      : low((shared_address(panel.rows[row]) & 0x3ffff) / 16 | sizeof(panel) / 16 << 16) {}

  // The same, starting a multiple of 8 rows further on.
  __device__ __forceinline__ Operand below(int rows) const {
    Operand moved = *this;
    moved.low += rows * (kPanelRowBytes / 16);
    return moved;
  }

  __device__ __forceinline__ uint64_t at(int bytes) const {
    constexpr uint64_t kEightRows = uint64_t{8 * kPanelRowBytes / 16} << 32;
    constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
    return kSwizzle128 | kEightRows | (low + bytes / 16);
  }
};

// Keeps the compiler from moving accesses to these registers across the statement.
template <int kSize>
__device__ __forceinline__ void pin(float (&values)[kSize]) {
#pragma unroll
  for (int i = 0; i < kSize; ++i) asm volatile("" : "+f"(values[i])::"memory");
}

template <int kSize>
__device__ __forceinline__ void pin(uint32_t (&values)[kSize]) {
#pragma unroll
  for (int i = 0; i < kSize; ++i) asm volatile("" : "+r"(values[i])::"memory");
}

__device__ __forceinline__ void begin_products() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits until at most kPending groups of products are in flight.
template <int kPending>
__device__ __forceinline__ void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

#define SGLANG_WGMMA_16_BITS(n, size, ...)                    \
  if constexpr (kSize == size && std::is_same_v<T, __half>) { \
    SGLANG_WGMMA("f16", #n "k16", size, __VA_ARGS__);         \
  } else if constexpr (kSize == size) {                       \
    SGLANG_WGMMA("bf16", #n "k16", size, __VA_ARGS__);        \
  }

// d (+)= a @ b.T over the first 16 * kSteps columns of two panels. `a` has 64 rows, and `b` has
// 2 * kSize.
template <typename T, int kSteps = 4, int kSize>
__device__ __forceinline__ void multiply_panels(float (&d)[kSize], Operand a, Operand b, bool add) {
  static_assert(kSize % 4 == 0 && kSize <= 128);
#pragma unroll
  for (int bytes = 0; bytes < 32 * kSteps; bytes += 32) {
#define SGLANG_CASE(n, size, second, third, ...)                                         \
  SGLANG_WGMMA_16_BITS(n, size, "%" #third, "%" #size ", %" #second ", add, 1, 1, 0, 0", \
                       "l"(a.at(bytes)), "l"(b.at(bytes)), "r"(int{add || bytes}))
    SGLANG_EACH_SIZE(SGLANG_CASE)
#undef SGLANG_CASE
  }
}

// d = a @ b.T over the 128 columns of two panels of FP8. The tensor cores keep only about 13 bits
// of such a sum, so the caller adds the panels' sums up itself.
template <int kSize>
__device__ __forceinline__ void multiply_fp8_panels(float (&d)[kSize], Operand a, Operand b) {
  static_assert(kSize % 4 == 0 && kSize <= 128);
#pragma unroll
  for (int bytes = 0; bytes < kPanelRowBytes; bytes += 32) {
#define SGLANG_CASE(n, size, second, third, ...)                                            \
  if constexpr (kSize == size) {                                                            \
    SGLANG_WGMMA("e4m3", #n "k32", size, "%" #third, "%" #size ", %" #second ", add, 1, 1", \
                 "l"(a.at(bytes)), "l"(b.at(bytes)), "r"(bytes));                           \
  }
    SGLANG_EACH_SIZE(SGLANG_CASE)
#undef SGLANG_CASE
  }
}

// d += a @ b, where `a` is in pairs, as an earlier result would be. `b` has 2 * kSize columns,
// which are its panel's rows unless kTransposed.
template <typename T, bool kTransposed = true, int kSize, int kPairs>
__device__ __forceinline__ void multiply_registers(float (&d)[kSize], const uint32_t (&a)[kPairs],
                                                   Operand b) {
  static_assert(kSize % 4 == 0 && kSize <= 128);
#pragma unroll
  for (int i = 0; i < kPairs; i += 4) {
#define SGLANG_CASE_WITH(transposed, bytes, n, size, second, third, fourth, fifth)    \
  SGLANG_WGMMA_16_BITS(n, size, "1",                                                  \
                       "{%" #size ",%" #second ",%" #third ",%" #fourth "}, %" #fifth \
                       ", add, 1, 1, " #transposed,                                   \
                       "r"(a[i]), "r"(a[i + 1]), "r"(a[i + 2]), "r"(a[i + 3]), "l"(b.at(bytes)))
#define SGLANG_CASE(...)                                     \
  if constexpr (kTransposed) {                               \
    SGLANG_CASE_WITH(1, 4 * i * kPanelRowBytes, __VA_ARGS__) \
  } else {                                                   \
    SGLANG_CASE_WITH(0, 8 * i, __VA_ARGS__)                  \
  }
    SGLANG_EACH_SIZE(SGLANG_CASE)
#undef SGLANG_CASE
#undef SGLANG_CASE_WITH
  }
}

// Stores four 8 x 8 matrices of a result to shared memory; each lane gives the place of one row.
template <bool kTransposed, typename T>
__device__ __forceinline__ void store_matrices(uint4& row, const Vec<T, 8>& values) {
#define SGLANG_STMATRIX(suffix)                                                  \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" suffix                            \
               ".shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(shared_address(&row)),   \
               "r"(values.pairs[0]), "r"(values.pairs[1]), "r"(values.pairs[2]), \
               "r"(values.pairs[3])                                              \
               : "memory")
  if constexpr (kTransposed) {
    SGLANG_STMATRIX(".trans");
  } else {
    SGLANG_STMATRIX("");
  }
#undef SGLANG_STMATRIX
}

// Rounds value(0) to value(31), a thread's share of 64 columns of a result, into its warp's 16 rows
// of a panel. From there they can go to global memory in whole cache lines.
template <typename T, typename Value>
__device__ __forceinline__ void stage_result(Panel<16>& panel, Value value) {
  const int lane = threadIdx.x % kWarp;
#pragma unroll
  for (int i = 0; i < 32; i += 8) {
    const auto rounded = Vec<T, 8>::from([&](int j) { return value(i + j); });
    store_matrices<false>(panel.chunk(lane % 16, i / 4 + lane / 16), rounded);
  }
}

}  // namespace sglang
