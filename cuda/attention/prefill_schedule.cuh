// Cuts each sequence's new tokens into tiles, and lists the tiles in the order that they should
// run.
#pragma once

#include "../common/reduce.cuh"

namespace sglang {

// Rows `first_row` to `end_row` of the query. The list ends with empty tiles.
struct alignas(16) PrefillTile {
  int sequence, first_row;
  // The end of the sequence's rows, and its length with them.
  int end_row, length;
};

// The longest sequences come first, and the last tiles of each, so that only cheap tiles are left
// to even out the end. A sequence's tiles stay together, since they share its keys in the L2 cache.
// It also clears `counters`: each token's splits, if keys are split, and then the items claimed.
template <int kThreads>
__global__ void __launch_bounds__(kThreads)
    prefill_schedule(int* schedule, int* counters, const int* seq_lens, const int* query_starts,
                     int capacity, int counter_count, int batch, int tokens, int max_length,
                     int tile_tokens) {
  __shared__ PrefillTile runs[kThreads];
  __shared__ int counts[kThreads];
  auto* tiles = reinterpret_cast<PrefillTile*>(schedule);
  const int lane = threadIdx.x % kWarp;

  await_predecessor();
  for (int i = threadIdx.x; i < counter_count; i += kThreads) counters[i] = 0;
  int64_t listed = 0;  // starts that go back and forth can ask for more than the capacity
  // Only kThreads sequences are sorted at a time, which keeps the cost linear.
  for (int64_t first = 0; first < batch; first += kThreads) {
    const int sorted = min(batch - first, int64_t{kThreads});
    if (threadIdx.x < sorted) {
      const int sequence = first + threadIdx.x;
      const int start = min(max(query_starts[sequence], 0), tokens);
      const int end = min(max(query_starts[sequence + 1], start), tokens);
      runs[threadIdx.x] = {sequence, start, end, min(max(seq_lens[sequence], 0), max_length)};
      counts[threadIdx.x] = ceil_div<unsigned>(end - start, tile_tokens);
    }
    __syncthreads();

    auto tiles_of = [&](auto chosen) {
      int64_t sum = 0;
      for (int other = lane; other < sorted; other += kWarp) sum += chosen(other) * counts[other];
      return warp_reduce(sum, Sum{});
    };
    for (int own = threadIdx.x / kWarp; own < sorted; own += kThreads / kWarp) {
      const PrefillTile run = runs[own];
      const int64_t offset = listed + tiles_of([&](int other) {
                               return runs[other].length > run.length ||
                                      (runs[other].length == run.length && other < own);
                             });
      for (int i = lane; i < counts[own] && offset + i < capacity; i += kWarp) {
        const int first_row = run.first_row + (counts[own] - 1 - i) * tile_tokens;
        tiles[offset + i] = {run.sequence, first_row, run.end_row, run.length};
      }
    }
    listed += tiles_of([](int) { return true; });
    __syncthreads();
  }
  for (int64_t i = listed + threadIdx.x; i < capacity; i += kThreads) tiles[i] = {};
}

}  // namespace sglang
