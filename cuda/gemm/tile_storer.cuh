// Takes results from a consumer's strips to global memory. A warp does that for each consumer,
// which meanwhile multiplies the next tile.
#pragma once

#include "../common/tensor_core.cuh"
#include "tile_stages.cuh"

namespace sglang {

// Takes the strips to stage together out of `left`. The last batch is the full one, since only
// that one is stored while nobody waits.
__device__ __forceinline__ uint32_t take_batch(uint32_t& left, int capacity) {
  uint32_t batch = left;
  int count = __popc(left);
  left = 0;
#pragma unroll 1
  for (; count > capacity; count -= capacity) {
#pragma unroll 1
    for (int i = 0; i < capacity; ++i) {
      const uint32_t last = 1u << 31 - __clz(batch);
      batch ^= last, left |= last;
    }
  }
  return batch;
}

__device__ __forceinline__ uint4& vector_of(Strip& strip, unsigned vector) {
  return strip.chunk(vector / 8, vector % 8);
}

template <typename T, bool kGrouped>
struct TileStorer {
  T* out;
  // It may be null, or `out` itself.
  const T* residual;
  int64_t out_stride, residual_stride;
  // The sizes of `out`.
  int tokens, outputs;
  int form, consumer;
  ResultHandover& handover;
  Strip* strips;

  // The warp's work for a tile, once it has filled `handover`'s tables. The consumer stores the
  // very last batch itself, since it has more threads.
  __device__ __forceinline__ void serve(const Tile& tile, uint32_t left, int capacity,
                                        uint32_t& parity) const {
    for (; left; parity ^= 1) {
      const uint32_t batch = take_batch(left, capacity);
      if (!kGrouped && residual) load_residuals(tile, batch);
      handover.prepared.arrive();
      if (tile.is_last && !left) return;
      handover.staged.wait(parity);
      store<kWarp>(tile, batch);
      __syncwarp();
    }
  }

  template <int kThreads>
  __device__ __forceinline__ void store(const Tile& tile, uint32_t batch) const {
    each_vector<kThreads>(tile, batch,
                          [&](const uint4& staged, int token, int output, bool inside) {
                            const uint4 values = kGrouped && tile.expert < 0 ? uint4{} : staged;
                            store_if(inside, out + output + token * out_stride, values);
                          });
  }

 private:
  // They go where the results will, so that each sum is rounded only once.
  __device__ __forceinline__ void load_residuals(const Tile& tile, uint32_t batch) const {
    each_vector<kWarp>(tile, batch, [&](uint4& to, int token, int output, bool inside) {
      if (inside)
        copy_async(shared_address(&to), residual + output + token * residual_stride, true);
    });
    commit_copies();
    await_copies<0>();
  }

  // Calls visit(vector, token, output, whether it lies within `out`) for this thread's vectors.
  template <int kThreads, typename Visit>
  __device__ __forceinline__ void each_vector(const Tile& tile, uint32_t batch, Visit visit) const {
    const bool of_tokens = !kGrouped && form == kTokenRows, gated = form == kGatedRows;
    const int thread = threadIdx.x % kThreads, row_bits = of_tokens || gated ? 2 : 3;
    const int down = thread >> row_bits, across = 8 * (thread & (1 << row_bits) - 1);
    const int first_row = (tile.first_row + kConsumerShare * consumer) >> gated;
    const int end_column = tile.first_column + tile.columns;
    const int end_token = of_tokens ? tokens : end_column,
              end_output = of_tokens ? end_column : outputs;
#pragma unroll 1
    for (Strip* strip = strips; batch; batch &= batch - 1, ++strip) {
      const int column = tile.first_column + (__ffs(batch) - 1) * kStripColumns;
      const int output = (of_tokens ? column : first_row) + across;
      const int first_token = (of_tokens ? first_row : column) + down;
#pragma unroll
      for (int i = 0; i < 256 / kThreads; ++i) {
        if (gated && i == 128 / kThreads) break;
        int token = first_token + i * (kThreads >> row_bits);
        bool inside = token < end_token && output < end_output;
        if (kGrouped) token = handover.tokens[token - tile.first_column], inside &= token >= 0;
        visit(vector_of(*strip, thread + i * kThreads), token, output, inside);
      }
    }
  }

  __device__ __forceinline__ static void store_if(bool wanted, T* to, uint4 values) {
    asm volatile(
        "{\n.reg .pred wanted;\nsetp.ne.b32 wanted, %5, 0;\n"
        "@wanted st.global.v4.b32 [%0], {%1,%2,%3,%4};\n}" ::"l"(to),
        "r"(values.x), "r"(values.y), "r"(values.z), "r"(values.w), "r"(int{wanted}));
  }
};

}  // namespace sglang
