// Copies to shared memory by the tensor memory accelerator (TMA), which signal a barrier.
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

// With several blocks, the box goes to the same place in each block of the cluster, and signals
// each one's barrier.
template <int kBlocks = 1>
__device__ __forceinline__ void load_box(void* to, Barrier& barrier, const CUtensorMap& map, int x,
                                         int y) {
  if constexpr (kBlocks == 1) {
    SGLANG_LOAD_BOX("2d", "%3, %4", "r"(x), "r"(y));
  } else {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".multicast::cluster [%0], [%2, {%3, %4}], [%1], %5;" ::"r"(shared_address(to)),
        "r"(barrier.address()), "l"(&map), "r"(x), "r"(y), "h"(uint16_t{(1 << kBlocks) - 1})
        : "memory");
  }
}

#undef SGLANG_LOAD_BOX

// As load_box, for data that is read once. The L2 cache drops it first, and so keeps the small
// things that every layer reads, the kernels' code among them.
__device__ __forceinline__ void stream_box(void* to, Barrier& barrier, const CUtensorMap& map,
                                           int x, int y) {
  asm volatile(
      "{\n.reg .b64 policy;\ncreatepolicy.fractional.L2::evict_first.b64 policy;\n"
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%2, {%3, %4}], [%1], policy;\n}" ::"r"(shared_address(to)),
      "r"(barrier.address()), "l"(&map), "r"(x), "r"(y)
      : "memory");
}

// Starts bringing a box into the L2 cache.
__device__ __forceinline__ void prefetch_box(const CUtensorMap& map, int x, int y) {
  asm volatile(
      "{\n.reg .b64 policy;\ncreatepolicy.fractional.L2::evict_first.b64 policy;\n"
      "cp.async.bulk.prefetch.tensor.2d.L2.global.L2::cache_hint [%0, {%1, %2}], policy;\n}" ::"l"(
          &map),
      "r"(x), "r"(y)
      : "memory");
}

}  // namespace sglang
