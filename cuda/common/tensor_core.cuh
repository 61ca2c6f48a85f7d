// The m16n8k16 mma instruction, and loads of its fragments. With g = lane / 4 and t = lane % 4:
//   A (16 x 16)  a0: row g, columns 2t and 2t + 1; a1: row g + 8; a2, a3: the same, 8 columns on
//   B (16 x 8)   b0: rows 2t and 2t + 1, column g; b1: 8 rows on
//   C (16 x 8)   c[0], c[1]: row g, columns 2t and 2t + 1; c[2], c[3]: row g + 8
#pragma once

#include "common.cuh"

namespace sglang {

template <typename T>
__device__ __forceinline__ void mma(float (&c)[4], uint32_t a0, uint32_t a1, uint32_t a2,
                                    uint32_t a3, uint32_t b0, uint32_t b1) {
#define SGLANG_MMA(type)                                           \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type       \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])             \
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, __half>) {
    SGLANG_MMA("f16");
  } else {
    SGLANG_MMA("bf16");
  }
#undef SGLANG_MMA
}

// Two mma, for a lane that has eight adjacent columns of A's rows g and g + 8, and the same eight
// of B's column g. The order of columns does not matter to a dot product.
template <typename T>
__device__ __forceinline__ void mma_eight(float (&c)[4], uint4 upper, uint4 lower, uint4 b) {
  mma<T>(c, upper.x, lower.x, upper.y, lower.y, b.x, b.y);
  mma<T>(c, upper.z, lower.z, upper.w, lower.w, b.z, b.w);
}

// Transposes the 4 x 4 words of four adjacent lanes.
__device__ __forceinline__ uint4 transpose_in_quad(uint4 words) {
  auto trade = [](uint32_t& low, uint32_t& high, int distance) {
    const bool is_upper = threadIdx.x & distance;
    const uint32_t other = __shfl_xor_sync(kAllLanes, is_upper ? low : high, distance);
    low = is_upper ? other : low;
    high = is_upper ? high : other;
  };
  trade(words.x, words.y, 1), trade(words.z, words.w, 1);
  trade(words.x, words.z, 2), trade(words.y, words.w, 2);
  return words;
}

// Loads 8 or 16 bytes of weights that will not be read again, or gives zeros unless `wanted`. The
// L2 cache fetches the kFetched bytes around them.
template <int kBytes, int kFetched = 128>
__device__ __forceinline__ uint4 stream_in(const void* from, bool wanted) {
  uint4 words{};
  if (!wanted) return words;
  if constexpr (kBytes == 8) {
    asm volatile("ld.global.L1::no_allocate.L2::%3B.v2.u32 {%0,%1}, [%2];"
                 : "=r"(words.x), "=r"(words.y)
                 : "l"(from), "n"(kFetched));
  } else {
    asm volatile("ld.global.L1::no_allocate.L2::%5B.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                 : "l"(from), "n"(kFetched));
  }
  return words;
}

// Loads four 8 x 8 matrices from shared memory; each lane gives the address of one row.
template <bool kTransposed>
__device__ __forceinline__ void load_matrices(uint32_t (&m)[4], uint32_t shared_address) {
#define SGLANG_LDMATRIX(suffix)                                                          \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" suffix ".shared.b16 {%0,%1,%2,%3}, [%4];" \
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])                          \
               : "r"(shared_address)                                                     \
               : "memory")
  if constexpr (kTransposed) {
    SGLANG_LDMATRIX(".trans");
  } else {
    SGLANG_LDMATRIX("");
  }
#undef SGLANG_LDMATRIX
}

// The same for two matrices, whose rows the first 16 lanes give.
template <bool kTransposed>
__device__ __forceinline__ void load_matrices(uint32_t (&m)[2], uint32_t shared_address) {
#define SGLANG_LDMATRIX(suffix)                                                    \
  asm volatile("ldmatrix.sync.aligned.m8n8.x2" suffix ".shared.b16 {%0,%1}, [%2];" \
               : "=r"(m[0]), "=r"(m[1])                                            \
               : "r"(shared_address)                                               \
               : "memory")
  if constexpr (kTransposed) {
    SGLANG_LDMATRIX(".trans");
  } else {
    SGLANG_LDMATRIX("");
  }
#undef SGLANG_LDMATRIX
}

// Starts an asynchronous copy of 16 bytes to shared memory, or fills them with zeros.
__device__ __forceinline__ void copy_async(uint32_t shared_address, const void* from, bool wanted) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared_address),
               "l"(from), "r"(wanted ? 16 : 0)
               : "memory");
}

// `policy` is from cache_policy.
__device__ __forceinline__ void copy_async(uint32_t shared_address, const void* from, bool wanted,
                                           uint64_t policy) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;" ::"r"(
                   shared_address),
               "l"(from), "r"(wanted ? 16 : 0), "l"(policy)
               : "memory");
}

__device__ __forceinline__ void commit_copies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits until at most kPending of this warp's groups of copies are in flight.
template <int kPending>
__device__ __forceinline__ void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
  __syncwarp();
}

}  // namespace sglang
