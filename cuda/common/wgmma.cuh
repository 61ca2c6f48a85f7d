// Hopper's asynchronous matrix product, which a warpgroup of four warps issues together.
//
// The result has 64 rows, 16 for each warp. With g = lane / 4 and t = lane % 4, a thread's element
// i is in its warp's row g + 8 * (i / 2 % 2), and in column 8 * (i / 4) + 2 * t + i % 2.
#pragma once

#include "tma.cuh"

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

// The instruction names each of its accumulator registers.
#define SGLANG_PLACES_4 "%0,%1,%2,%3"
#define SGLANG_PLACES_8 SGLANG_PLACES_4 ",%4,%5,%6,%7"
#define SGLANG_PLACES_12 SGLANG_PLACES_8 ",%8,%9,%10,%11"
#define SGLANG_PLACES_16 SGLANG_PLACES_12 ",%12,%13,%14,%15"
#define SGLANG_PLACES_20 SGLANG_PLACES_16 ",%16,%17,%18,%19"
#define SGLANG_PLACES_24 SGLANG_PLACES_20 ",%20,%21,%22,%23"
#define SGLANG_PLACES_28 SGLANG_PLACES_24 ",%24,%25,%26,%27"
#define SGLANG_PLACES_32 SGLANG_PLACES_28 ",%28,%29,%30,%31"
#define SGLANG_PLACES_64                                             \
  SGLANG_PLACES_32                                                   \
  ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47" \
  ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define SGLANG_PLACES_128                                                        \
  SGLANG_PLACES_64                                                               \
  ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79"             \
  ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"             \
  ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111" \
  ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define SGLANG_SUMS_4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define SGLANG_SUMS_8(i) SGLANG_SUMS_4(i), SGLANG_SUMS_4(i + 4)
#define SGLANG_SUMS_12(i) SGLANG_SUMS_8(i), SGLANG_SUMS_4(i + 8)
#define SGLANG_SUMS_16(i) SGLANG_SUMS_12(i), SGLANG_SUMS_4(i + 12)
#define SGLANG_SUMS_20(i) SGLANG_SUMS_16(i), SGLANG_SUMS_4(i + 16)
#define SGLANG_SUMS_24(i) SGLANG_SUMS_20(i), SGLANG_SUMS_4(i + 20)
#define SGLANG_SUMS_28(i) SGLANG_SUMS_24(i), SGLANG_SUMS_4(i + 24)
#define SGLANG_SUMS_32(i) SGLANG_SUMS_28(i), SGLANG_SUMS_4(i + 28)
#define SGLANG_SUMS_64(i) SGLANG_SUMS_32(i), SGLANG_SUMS_32(i + 32)
#define SGLANG_SUMS_128(i) SGLANG_SUMS_64(i), SGLANG_SUMS_64(i + 64)

#define SGLANG_WGMMA_OF(type, shape, size, add, operands, ...)                 \
  asm volatile("{\n.reg .pred add;\nsetp.ne.b32 add, " add                     \
               ", 0;\n"                                                        \
               "wgmma.mma_async.sync.aligned.m64n" shape ".f32." type "." type \
               " {" SGLANG_PLACES_##size "}, " operands ";\n}"                 \
               : SGLANG_SUMS_##size(0)                                         \
               : __VA_ARGS__)

#define SGLANG_WGMMA(n, size, ...)                            \
  if constexpr (kSize == size && std::is_same_v<T, __half>) { \
    SGLANG_WGMMA_OF("f16", #n "k16", size, __VA_ARGS__);      \
  } else if constexpr (kSize == size) {                       \
    SGLANG_WGMMA_OF("bf16", #n "k16", size, __VA_ARGS__);     \
  }

// d (+)= a @ b.T over the 64 columns of two panels. `a` has 64 rows, and `b` has 2 * kSize.
template <typename T, int kSize>
__device__ __forceinline__ void multiply_panels(float (&d)[kSize], Operand a, Operand b, bool add) {
  static_assert((kSize <= 32 && kSize % 4 == 0) || kSize == 64 || kSize == 128);
#pragma unroll
  for (int bytes = 0; bytes < kPanelRowBytes; bytes += 32) {
#define SGLANG_INPUTS "l"(a.at(bytes)), "l"(b.at(bytes)), "r"(int{add || bytes})
    SGLANG_WGMMA(8, 4, "%6", "%4, %5, add, 1, 1, 0, 0", SGLANG_INPUTS)
    SGLANG_WGMMA(16, 8, "%10", "%8, %9, add, 1, 1, 0, 0", SGLANG_INPUTS)
    SGLANG_WGMMA(24, 12, "%14", "%12, %13, add, 1, 1, 0, 0", SGLANG_INPUTS)
    SGLANG_WGMMA(32, 16, "%18", "%16, %17, add, 1, 1, 0, 0", SGLANG_INPUTS)
    SGLANG_WGMMA(40, 20, "%22", "%20, %21, add, 1, 1, 0, 0", SGLANG_INPUTS)
    SGLANG_WGMMA(48, 24, "%26", "%24, %25, add, 1, 1, 0, 0", SGLANG_INPUTS)
    SGLANG_WGMMA(56, 28, "%30", "%28, %29, add, 1, 1, 0, 0", SGLANG_INPUTS)
    SGLANG_WGMMA(64, 32, "%34", "%32, %33, add, 1, 1, 0, 0", SGLANG_INPUTS)
    SGLANG_WGMMA(128, 64, "%66", "%64, %65, add, 1, 1, 0, 0", SGLANG_INPUTS)
    SGLANG_WGMMA(256, 128, "%130", "%128, %129, add, 1, 1, 0, 0", SGLANG_INPUTS)
#undef SGLANG_INPUTS
  }
}

// d = a @ b.T over the 128 columns of two panels of FP8. The tensor cores keep only about 13 bits
// of such a sum, so the caller adds the panels' sums up itself.
template <int kSize>
__device__ __forceinline__ void multiply_fp8_panels(float (&d)[kSize], Operand a, Operand b) {
  static_assert((kSize <= 32 && kSize % 8 == 0) || kSize == 64);
#pragma unroll
  for (int bytes = 0; bytes < kPanelRowBytes; bytes += 32) {
#define SGLANG_WGMMA_FP8(n, size, add, operands)                                           \
  if constexpr (kSize == size) {                                                           \
    SGLANG_WGMMA_OF("e4m3", #n "k32", size, add, operands ", add, 1, 1", "l"(a.at(bytes)), \
                    "l"(b.at(bytes)), "r"(bytes));                                         \
  }
    SGLANG_WGMMA_FP8(16, 8, "%10", "%8, %9")
    SGLANG_WGMMA_FP8(32, 16, "%18", "%16, %17")
    SGLANG_WGMMA_FP8(48, 24, "%26", "%24, %25")
    SGLANG_WGMMA_FP8(64, 32, "%34", "%32, %33")
    SGLANG_WGMMA_FP8(128, 64, "%66", "%64, %65")
#undef SGLANG_WGMMA_FP8
  }
}

// d += a @ b, where `a` is an earlier result, rounded in pairs. `b` has 2 * kSize columns.
template <typename T, int kSize, int kPairs>
__device__ __forceinline__ void multiply_registers(float (&d)[kSize], const uint32_t (&a)[kPairs],
                                                   Operand b) {
  static_assert(kSize == 32 || kSize == 64);
#pragma unroll
  for (int i = 0; i < kPairs; i += 4) {
#define SGLANG_INPUTS \
  "r"(a[i]), "r"(a[i + 1]), "r"(a[i + 2]), "r"(a[i + 3]), "l"(b.at(4 * i * kPanelRowBytes))
    SGLANG_WGMMA(64, 32, "1", "{%32,%33,%34,%35}, %36, add, 1, 1, 1", SGLANG_INPUTS)
    SGLANG_WGMMA(128, 64, "1", "{%64,%65,%66,%67}, %68, add, 1, 1, 1", SGLANG_INPUTS)
#undef SGLANG_INPUTS
  }
}

// Rounds value(0) to value(31), a thread's share of 64 columns of a result, into its warp's 16 rows
// of a panel. From there they can go to global memory in whole cache lines.
template <typename T, typename Value>
__device__ __forceinline__ void stage_result(Panel<16>& panel, Value value) {
  const int lane = threadIdx.x % kWarp;
#pragma unroll
  for (int i = 0; i < 32; i += 8) {
    const auto rounded = Vec<T, 8>::from([&](int j) { return value(i + j); });
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(
                     shared_address(&panel.chunk(lane % 16, i / 4 + lane / 16))),
                 "r"(rounded.pairs[0]), "r"(rounded.pairs[1]), "r"(rounded.pairs[2]),
                 "r"(rounded.pairs[3])
                 : "memory");
  }
}

}  // namespace sglang
