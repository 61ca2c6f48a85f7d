// Reductions and scans. Every thread of the warp or block must make the same call.
#pragma once

#include "common.cuh"

namespace sglang {

struct Sum {
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

// Ignores a NaN.
struct Max {
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return max(a, b);
  }
};

// Maps a float to an unsigned integer that sorts in the same order.
__device__ __forceinline__ uint32_t to_key(float value) {
  const uint32_t bits = __float_as_uint(value + 0.f);  // -0 and +0 tie
  return bits >> 31 ? ~bits : bits | 0x80000000;
}

__device__ __forceinline__ float from_key(uint32_t key) {
  return __uint_as_float(key >> 31 ? key & 0x7fffffff : ~key);
}

// Reduces each aligned group of kLanes lanes. Every lane of the group gets the result.
template <int kLanes = kWarp, typename T, typename Op>
__device__ __forceinline__ T warp_reduce(T value, Op op) {
#pragma unroll
  for (int step = kLanes / 2; step > 0; step /= 2) {
    value = op(value, __shfl_xor_sync(kAllLanes, value, step));
  }
  return value;
}

// Reduces each aligned group of kLanes threads in a block of kThreads. Other threads may still be
// reading its shared memory when it returns, so put a barrier between two calls with the same
// template arguments.
template <int kLanes, int kThreads, typename T, typename Op>
__device__ __forceinline__ T group_reduce(T value, Op op) {
  value = warp_reduce<(kLanes < kWarp ? kLanes : kWarp)>(value, op);
  if constexpr (kLanes > kWarp) {
    constexpr int kWarps = kLanes / kWarp;
    __shared__ T partial[kThreads / kWarp];
    if (threadIdx.x % kWarp == 0) partial[threadIdx.x / kWarp] = value;
    __syncthreads();
    value = warp_reduce<kWarps>(partial[threadIdx.x / kLanes * kWarps + threadIdx.x % kWarps], op);
  }
  return value;
}

template <typename T>
__device__ __forceinline__ T warp_inclusive_sum(T value) {
#pragma unroll
  for (int step = 1; step < kWarp; step *= 2) {
    const T below = __shfl_up_sync(kAllLanes, value, step);
    if (threadIdx.x % kWarp >= step) value += below;
  }
  return value;
}

template <typename T>
struct Prefix {
  T before;  // the sum over lower-numbered threads
  T total;
};

// Unlike block_reduce, this needs no barrier between two calls.
template <int kThreads, typename T>
__device__ __forceinline__ Prefix<T> block_prefix_sum(T value) {
  constexpr int kWarps = kThreads / kWarp;
  __shared__ T warp_totals[kWarps];
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  const T within = warp_inclusive_sum(value);
  if (lane == kWarp - 1) warp_totals[warp] = within;
  __syncthreads();
  const T own = lane < kWarps ? warp_totals[lane] : T{0};
  __syncthreads();
  const T across = warp_inclusive_sum(own);
  return {__shfl_sync(kAllLanes, across - own, warp) + within - value,
          __shfl_sync(kAllLanes, across, kWarp - 1)};
}

}  // namespace sglang
