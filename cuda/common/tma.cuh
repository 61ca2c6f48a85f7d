// Copies by the tensor memory accelerator (TMA). Those to shared memory signal a barrier.
#pragma once

#include <cuda.h>

#include "pipeline.cuh"

namespace sglang {

__device__ __forceinline__ void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Each load_box starts the copy of one box of a tensor. Coordinates go from the last dimension to
// the first. Whatever lies outside the tensor arrives as zeros, and its bytes count too.
#define SGLANG_LOAD_BOX(rank, places, ...)                                                \
  asm volatile("cp.async.bulk.tensor." rank                                               \
               ".shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%2, {" places \
               "}], [%1];" ::"r"(shared_address(to)),                                     \
               "r"(barrier.address()), "l"(&map), __VA_ARGS__                             \
               : "memory")

__device__ __forceinline__ void load_box(void* to, Barrier& barrier, const CUtensorMap& map, int x,
                                         int y, int z) {
  SGLANG_LOAD_BOX("3d", "%3, %4, %5", "r"(x), "r"(y), "r"(z));
}

__device__ __forceinline__ void load_box(void* to, Barrier& barrier, const CUtensorMap& map, int x,
                                         int y, int z, int w) {
  SGLANG_LOAD_BOX("4d", "%3, %4, %5, %6", "r"(x), "r"(y), "r"(z), "r"(w));
}

__device__ __forceinline__ void load_box(void* to, Barrier& barrier, const CUtensorMap& map, int x,
                                         int y) {
  SGLANG_LOAD_BOX("2d", "%3, %4", "r"(x), "r"(y));
}

#undef SGLANG_LOAD_BOX

struct Box5 {
  int x, y, z, w, v;
};

// With kMulticast, the box goes to the same place in each block of the cluster that has its bit in
// `receivers`, and signals each one's barrier.
#define SGLANG_LOAD_SHARED_BOX(Box, rank, places, ...)                                         \
  template <bool kMulticast>                                                                   \
  __device__ __forceinline__ void load_box(void* to, Barrier& barrier, const CUtensorMap& map, \
                                           Box at, uint64_t policy, uint16_t receivers) {      \
    if constexpr (kMulticast) {                                                                \
      SGLANG_LOAD_WITH(rank, ".multicast::cluster", places, "%4, ", __VA_ARGS__);              \
    } else {                                                                                   \
      SGLANG_LOAD_WITH(rank, "", places, "", __VA_ARGS__);                                     \
    }                                                                                          \
  }
#define SGLANG_LOAD_WITH(rank, multicast, places, mask, ...)                               \
  asm volatile("cp.async.bulk.tensor." rank                                                \
               ".shared::cluster.global.mbarrier::complete_tx::bytes" multicast            \
               ".L2::cache_hint [%0], [%2, {" places "}], [%1], " mask                     \
               "%3;" ::"r"(shared_address(to)),                                            \
               "r"(barrier.address()), "l"(&map), "l"(policy), "h"(receivers), __VA_ARGS__ \
               : "memory")

SGLANG_LOAD_SHARED_BOX(int3, "3d", "%5, %6, %7", "r"(at.x), "r"(at.y), "r"(at.z))
SGLANG_LOAD_SHARED_BOX(Box5, "5d", "%5, %6, %7, %8, %9", "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w),
                       "r"(at.v))
#undef SGLANG_LOAD_WITH
#undef SGLANG_LOAD_SHARED_BOX

// Starts copying a box from shared memory. What lies outside the tensor is left out.
__device__ __forceinline__ void store_box(const CUtensorMap& map, int x, int y, const void* from) {
  asm volatile(
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];" ::"l"(&map),
      "r"(x), "r"(y), "r"(shared_address(from))
      : "memory");
}

__device__ __forceinline__ void commit_stores() {
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Waits until at most kPending of this thread's groups of stores still read their shared memory.
template <int kPending>
__device__ __forceinline__ void await_stores_read() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

// As load_box, for data that is read once.
__device__ __forceinline__ void stream_box(void* to, Barrier& barrier, const CUtensorMap& map,
                                           int x, int y) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%2, {%3, %4}], [%1], %5;" ::"r"(shared_address(to)),
      "r"(barrier.address()), "l"(&map), "r"(x), "r"(y), "l"(cache_policy(true))
      : "memory");
}

// Starts bringing a box into the L2 cache.
__device__ __forceinline__ void prefetch_box(const CUtensorMap& map, int x, int y) {
  asm volatile(
      "cp.async.bulk.prefetch.tensor.2d.L2.global.L2::cache_hint [%0, {%1, %2}], %3;" ::"l"(&map),
      "r"(x), "r"(y), "l"(cache_policy(true))
      : "memory");
}

}  // namespace sglang
