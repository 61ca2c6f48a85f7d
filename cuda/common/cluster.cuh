// Thread block clusters, whose blocks can write to each other's shared memory.
#pragma once

#include "pipeline.cuh"

namespace sglang {

#define SGLANG_SPECIAL_REGISTER(function, name)   \
  __device__ __forceinline__ int function() {     \
    int value;                                    \
    asm("mov.u32 %0, %%" name ";" : "=r"(value)); \
    return value;                                 \
  }

// The block's place in its cluster, and the cluster's place along the grid's x.
SGLANG_SPECIAL_REGISTER(cluster_rank, "cluster_ctarank")
SGLANG_SPECIAL_REGISTER(cluster_size, "cluster_nctarank")
SGLANG_SPECIAL_REGISTER(cluster_index, "clusterid.x")
SGLANG_SPECIAL_REGISTER(cluster_count, "nclusterid.x")
#undef SGLANG_SPECIAL_REGISTER

// After it, every block of the cluster has started, and has initialised its barriers.
__device__ __forceinline__ void await_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned;\nbarrier.cluster.wait.aligned;" ::
                   : "memory");
}

// As __syncthreads() and await_cluster() together.
__device__ __forceinline__ void sync_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
  __syncthreads();
  asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
}

// As await_cluster(). After it, the blocks also see what the others have stored.
__device__ __forceinline__ void share_with_cluster() {
  asm volatile("barrier.cluster.arrive.aligned;\nbarrier.cluster.wait.aligned;" ::: "memory");
}

__device__ __forceinline__ uint32_t address_in_block(int rank, const void* own) {
  uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(own)), "r"(rank));
  return address;
}

// Reads four floats in the block `rank`.
__device__ __forceinline__ float4 fetch(int rank, const float* own) {
  float4 value;
  asm volatile("ld.shared::cluster.v4.f32 {%0,%1,%2,%3}, [%4];"
               : "=f"(value.x), "=f"(value.y), "=f"(value.z), "=f"(value.w)
               : "r"(address_in_block(rank, own))
               : "memory");
  return value;
}

// `barrier` is from address_in_block. This has no branch, so that it stays where it is written.
__device__ __forceinline__ void arrive_in_cluster(uint32_t barrier, bool wanted) {
  asm volatile(
      "{\n.reg .pred wanted;\nsetp.ne.b32 wanted, %1, 0;\n"
      "@wanted mbarrier.arrive.shared::cluster.b64 _, [%0];\n}" ::"r"(barrier),
      "r"(int{wanted})
      : "memory");
}

// Writes to `to` in the block `rank`, and counts the bytes on that block's `barrier`. This needs no
// fence, which for a cluster would take a microsecond.
__device__ __forceinline__ void send(int rank, float4& to, Barrier& barrier, float4 value) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%2,%3,%4,%5}, "
      "[%1];" ::"r"(address_in_block(rank, &to)),
      "r"(address_in_block(rank, &barrier)), "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w)
      : "memory");
}

__device__ __forceinline__ void send(int rank, float& to, Barrier& barrier, float value) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %2, [%1];" ::"r"(
          address_in_block(rank, &to)),
      "r"(address_in_block(rank, &barrier)), "f"(value)
      : "memory");
}

}  // namespace sglang
