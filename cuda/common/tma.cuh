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

#undef SGLANG_LOAD_BOX

}  // namespace sglang
