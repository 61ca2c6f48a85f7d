// A pipeline on Hopper: producer warps fill a ring of shared-memory stages, while consumer warps
// compute on the stages that have arrived.
#pragma once

#include "common.cuh"

namespace sglang {

constexpr int kWarpgroup = 4 * kWarp;

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}

// The block's dynamic shared memory, whose size the variant list states.
template <typename Layout, int kBytes>
__device__ __forceinline__ Layout& dynamic_shared() {
  static_assert(sizeof(Layout) <= kBytes);
  extern __shared__ __align__(1024) unsigned char memory[];
  return *reinterpret_cast<Layout*>(memory);
}

// An mbarrier. A phase ends when all its arrivals, and all the bytes that it expects, have come.
class Barrier {
 public:
  __device__ __forceinline__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals));
  }

  __device__ __forceinline__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  __device__ __forceinline__ void arrive_as_warp() {
    __syncwarp();
    if (threadIdx.x % kWarp == 0) arrive();
  }

  __device__ __forceinline__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  // Arrives later, once this thread's calls of copy_async so far have finished.
  __device__ __forceinline__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address())
                 : "memory");
  }

  __device__ __forceinline__ void wait(uint32_t parity) {
    asm volatile(
        "{\n.reg .pred ended;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
        "@!ended bra again;\n}" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

  // As `wait`, but it returns at once.
  __device__ __forceinline__ bool has_ended(uint32_t parity) {
    uint32_t ended;
    asm volatile(
        "{\n.reg .pred ended;\nmbarrier.test_wait.parity.shared::cta.b64 ended, [%1], %2;\n"
        "selp.u32 %0, 1, 0, ended;\n}"
        : "=r"(ended)
        : "r"(address()), "r"(parity)
        : "memory");
    return ended;
  }

  __device__ __forceinline__ uint32_t address() const { return shared_address(&state_); }

 private:
  uint64_t state_;
};

// Called after they are initialised.
__device__ __forceinline__ void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// One thread's position in a ring.
template <int kStages>
struct Cursor {
  uint32_t stage = 0, parity = 0;

  __device__ __forceinline__ static Cursor at(uint32_t step) {
    return {step % kStages, step / kStages % 2};
  }

  __device__ __forceinline__ void advance() {
    if (++stage == kStages) stage = 0, parity ^= 1;
  }
};

template <int kStages>
struct Ring {
  Barrier filled[kStages], emptied[kStages];

  // Called by one thread, before a __syncthreads(). `consumers` counts the warps or the threads
  // that release a stage.
  __device__ __forceinline__ void init(int producers, int consumers) {
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) {
      filled[stage].init(producers);
      emptied[stage].init(consumers);
    }
    publish_barriers();
  }

  // Waits until the stage is free, and returns the barrier that its copies must signal.
  __device__ __forceinline__ Barrier& claim(Cursor<kStages> at) {
    emptied[at.stage].wait(at.parity ^ 1);  // on the first lap, this returns at once
    return filled[at.stage];
  }

  __device__ __forceinline__ void await(Cursor<kStages> at) { filled[at.stage].wait(at.parity); }
  __device__ __forceinline__ void release(uint32_t stage) { emptied[stage].arrive_as_warp(); }
  // For a stage that threads read with ordinary loads. racecheck does not see one lane's arrival as
  // covering the reads of the others. If TMA refills what they read, they need fence_async_proxy().
  __device__ __forceinline__ void release_as_thread(uint32_t stage) { emptied[stage].arrive(); }
};

// A barrier for some of a block's warps. __syncthreads() has the number 0.
__device__ __forceinline__ void named_sync(int number, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

__device__ __forceinline__ void named_arrive(int number, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

// Orders ordinary loads and stores of shared memory before later accesses by TMA or wgmma, which
// a barrier alone does not.
__device__ __forceinline__ void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// A producer warpgroup gives up registers, so that the consumers can have more.
template <int kRegisters>
__device__ __forceinline__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Tells the compiler that a value is the same in every lane.
__device__ __forceinline__ int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

__device__ __forceinline__ int warp_index() { return uniform(threadIdx.x / kWarp); }
__device__ __forceinline__ int warpgroup_index() { return uniform(threadIdx.x / kWarpgroup); }

// In a cluster, the compiler otherwise works a shared address out again in each pass of a loop.
template <typename Layout>
__device__ __forceinline__ Layout& held_in_register(Layout& shared) {
  return *static_cast<Layout*>(
      __cvta_shared_to_generic(uint32_t(uniform(shared_address(&shared)))));
}

// True in one lane. Unlike after a test of the lane's number, the compiler knows that it is alone.
__device__ __forceinline__ bool elect_one_lane() {
  uint32_t elected;
  asm volatile("{\n.reg .pred one;\nelect.sync _|one, 0xffffffff;\nselp.u32 %0, 1, 0, one;\n}"
               : "=r"(elected));
  return elected;
}

}  // namespace sglang
