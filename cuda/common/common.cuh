// Small pieces that most kernels use.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

namespace sglang {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffff;

// Programmatic dependent launch (PDL): waits for the previous kernel in the stream, and lets the
// next one start its prologue. A kernel that declares PDL calls this before it touches global
// memory. No pointer is __restrict__, since the compiler could then move a load above the wait.
__device__ __forceinline__ void await_predecessor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Lets the next kernel start even before this one's wait is over, so that it can load its constants
// while several kernels before it run. Its own wait still covers all of them.
__device__ __forceinline__ void launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Keeps the compiler from putting off the calculation of `value` until after a wait.
template <typename Value>
__device__ __forceinline__ Value computed_now(Value value) {
  if constexpr (sizeof(Value) == 8) {
    asm volatile("" : "+l"(value));
  } else {
    asm volatile("" : "+r"(value));
  }
  return value;
}

__device__ __forceinline__ void prefetch_line(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// The L2 cache drops data that is read once first, and so keeps the small things that every layer
// reads, the kernels' code among them.
__device__ __forceinline__ uint64_t cache_policy(bool read_once) {
  uint64_t first, normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
  return read_once ? first : normal;
}

// A grid has at most 65,535 blocks in y, so a longer axis is spread over y and z. The last few
// blocks may be past its end.
__device__ __forceinline__ unsigned block_in_y_and_z() {
  return blockIdx.z * gridDim.y + blockIdx.y;
}

template <typename T>
__device__ __forceinline__ uint32_t round_pair(float low, float high) {
  uint32_t pair;
  if constexpr (std::is_same_v<T, __half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

__device__ __forceinline__ uint32_t multiply_bf16_pairs(uint32_t a, uint32_t b) {
  const auto product =
      __hmul2(reinterpret_cast<__nv_bfloat162&>(a), reinterpret_cast<__nv_bfloat162&>(b));
  return reinterpret_cast<const uint32_t&>(product);
}

__device__ __forceinline__ float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Its error is far below the rounding to 16 bits that must follow.
__device__ __forceinline__ float fast_sigmoid(float x) {
  float inverse = 1 + fast_exp2(x * -1.44269504f);
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(inverse));
  return inverse;
}

__device__ __forceinline__ float fast_silu(float x) { return x * fast_sigmoid(x); }

// SiLU is x * sigmoid(x), and GELU's form with tanh is x * sigmoid of a cubic.
__device__ __forceinline__ float sigmoid_input(float x, bool gelu) {
  return gelu ? x * (1.59576912f + 0.0713548163f * x * x) : x;
}

__device__ __forceinline__ float fast_gate(float x, bool gelu) {
  return x * fast_sigmoid(sigmoid_input(x, gelu));
}

// kSize consecutive elements, moved with the widest accesses that their size allows.
template <typename T, int kSize, bool kPaired = sizeof(T) == 2 && kSize % 2 == 0>
struct alignas(sizeof(T) * kSize < 16 ? sizeof(T) * kSize : 16) Vec {
  T items[kSize];

  __device__ __forceinline__ float operator[](int i) const { return static_cast<float>(items[i]); }

  // Rounds value(0), value(1), ... to T.
  template <typename Value>
  __device__ __forceinline__ static Vec from(Value value) {
    Vec vec;
#pragma unroll
    for (int i = 0; i < kSize; ++i) vec.items[i] = static_cast<T>(value(i));
    return vec;
  }
};

// 16-bit floats are packed two to a register. In an array of T, each would take a whole one.
template <typename T, int kSize>
struct alignas(2 * kSize < 16 ? 2 * kSize : 16) Vec<T, kSize, true> {
  uint32_t pairs[kSize / 2];

  __device__ __forceinline__ float operator[](int i) const {
    const uint32_t pair = pairs[i / 2];
    if constexpr (std::is_same_v<T, __half>) {
      return __half2float(__ushort_as_half(i % 2 ? pair >> 16 : pair & 0xffff));
    } else {
      return __uint_as_float(i % 2 ? pair & 0xffff0000 : pair << 16);
    }
  }

  template <typename Value>
  __device__ __forceinline__ static Vec from(Value value) {
    Vec vec;
#pragma unroll
    for (int i = 0; i < kSize; i += 2) vec.pairs[i / 2] = round_pair<T>(value(i), value(i + 1));
    return vec;
  }
};

template <int kSize, typename T>
__device__ __forceinline__ Vec<T, kSize> load(const T* from) {
  return *reinterpret_cast<const Vec<T, kSize>*>(from);
}

template <int kSize, typename T>
__device__ __forceinline__ void store(T* to, const Vec<T, kSize>& vec) {
  *reinterpret_cast<Vec<T, kSize>*>(to) = vec;
}

// Index tensors may be int32 or int64. A run-time flag avoids doubling the number of variants.
__device__ __forceinline__ int64_t load_index(const void* indices, int is_int64, int64_t i) {
  return is_int64 ? static_cast<const int64_t*>(indices)[i] : static_cast<const int*>(indices)[i];
}

// Where a row starts in a tensor whose leading dimensions collapse into two (ops/common/rows.py).
struct RowIndex {
  int64_t outer, inner;

  __device__ RowIndex(int64_t row, int64_t inner_rows)
      : outer(row / inner_rows), inner(row - outer * inner_rows) {}
  __device__ int64_t offset(int64_t outer_stride, int64_t inner_stride) const {
    return outer * outer_stride + inner * inner_stride;
  }
};

template <typename T>
__host__ __device__ constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

}  // namespace sglang
