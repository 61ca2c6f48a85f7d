// One warp's share of decode attention: an online softmax over some of a sequence's tokens, for up
// to kHeads query heads that share a KV head.
#pragma once

#include "../common/tensor_core.cuh"
#include "attention_merge.cuh"
#include "paged_cache.cuh"

namespace sglang {

constexpr int kTokenTile = 16;

template <typename T, typename Element>
struct AttentionTask {
  const T* query;  // at the tile's first head; not to be read before the call of `await_query`
  int64_t query_head_stride;
  PagedCache<Element> cache;  // at the KV head
  const int* pages;
  int heads, head_dim;
  int begin, end, step;  // the warp takes kTokenTile tokens at begin, begin + step, ...
  float scale;           // for exp2
  int first_page;        // of this lane's first token; loaded early, before the length is known
  bool streams_cache;    // whether it is too large to keep in the L2 cache

  __device__ int page_of(int token) const { return cache.page_of(pages, token, end); }
};

template <int kDim, int kHeads>
struct alignas(16) WarpSoftmax {
  float peak[kHeads];           // the running maximum of the scores
  float mass[kHeads];           // the softmax's denominator, relative to the peak
  float sum[kHeads][kDim + 4];  // padded to avoid bank conflicts
};

// A double buffer in shared memory. Each stage holds a tile's keys, then its values.
template <typename Element, int kDim>
struct TileStages {
  static constexpr int kRowBytes = sizeof(Element) * kDim, kTileBytes = kTokenTile * kRowBytes;
  static constexpr int kBytes = 2 * 2 * kTileBytes;

  // Where a row has 16 of its bytes. They are swizzled to avoid bank conflicts, since padding would
  // split the copies across lines.
  __device__ __forceinline__ static uint32_t place(int row, int chunk) {
    return row * kRowBytes + (chunk ^ (kRowBytes < 128 ? row / 2 % 4 : row % 8)) * 16;
  }

  // Where a lane points for `read`, from the start of a tile.
  __device__ __forceinline__ static uint32_t own_row() {
    const int lane = threadIdx.x % kWarp;
    return kIsFp8<Element> ? place(lane % 16, 0) : place(lane % 8 + lane / 16 * 8, lane / 8 % 2);
  }

  // Reads 16 dimensions of a tile's tokens as four matrices: both halves of the dimensions for the
  // first eight tokens, and then for the others. In FP8 the dimensions come in another order.
  template <typename T, bool kTransposed>
  __device__ __forceinline__ static void read(uint32_t (&m)[4], uint32_t row, int step,
                                              int offset) {
    constexpr int kStepBytes = 16 * sizeof(Element), kInLine = 128 / kStepBytes;
    const uint32_t address = (row ^ step % kInLine * kStepBytes) + step / kInLine * 128 + offset;
    if constexpr (kIsFp8<Element>) {
      uint32_t bytes[2];
      load_matrices<kTransposed>(bytes, address);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const uint32_t pairs = kTransposed ? __byte_perm(bytes[i], 0, 0x3120) : bytes[i];
        m[2 * i] = widen_pair<T>(pairs), m[2 * i + 1] = widen_pair<T>(pairs >> 16);
      }
    } else {
      load_matrices<kTransposed>(m, address);
    }
  }

  // The first of the two dimensions that lane t of a quad has in a half of a step's keys.
  __device__ __forceinline__ static int key_dim(int half, int t) {
    return kIsFp8<Element> ? 4 * t + 2 * half : 8 * half + 2 * t;
  }
  // The dimension that the lanes of quad g have in a half of a step's values.
  __device__ __forceinline__ static int value_dim(int half, int g) {
    return kIsFp8<Element> ? 2 * g + half : 8 * half + g;
  }
};

// A software pipeline: while one tile is computed, the next is copied and the page of the one after
// that is looked up. `result` reuses the stages' memory. With g and t as in tensor_core.cuh:
//   scores  = Q K^T    the lane gets head g, tokens {2t, 2t + 1, 2t + 8, 2t + 9}
//   output' = V^T P^T  that is just the fragment needed for P^T; the lane gets heads {2t, 2t + 1}
// With 16 heads, the lane also gets the heads that are 8 further on.
template <typename T, typename Element, int kDim, int kHeads, typename Await>
__device__ __forceinline__ void attend_with_tensor_cores(const AttentionTask<T, Element>& task,
                                                         WarpSoftmax<kDim, kHeads>& result,
                                                         Await await_query) {
  using Stages = TileStages<Element, kDim>;
  // FP8 widens to fp16 in one instruction, and the softmax's weights always fit it.
  using Value = std::conditional_t<kIsFp8<Element>, __half, T>;
  constexpr int kChunk = 16 / sizeof(Element);
  constexpr int kSteps = kDim / 16, kLanesPerRow = kDim / kChunk, kHalves = kHeads / 8;
  constexpr uint32_t kAbsent = PagedCache<Element>::kAbsent;
  const int lane = threadIdx.x % kWarp, g = lane / 4, t = lane % 4;
  const uint32_t stages = __cvta_generic_to_shared(&result);
  const uint64_t policy = cache_policy(task.streams_cache);

  // Starts copying a tile into a stage. Returns a bit mask of its valid tokens.
  auto request = [&](int tile, int page, int stage) {
    const int own = tile + lane % kTokenTile;
    const uint32_t vectors = task.cache.vectors_to(own < task.end ? page : -1, own);
    const int dim = lane % kLanesPerRow * kChunk;
    const auto* keys =
        reinterpret_cast<const uint4*>(task.cache.keys + min(dim, task.head_dim - kChunk));
    const auto* values =
        reinterpret_cast<const uint4*>(task.cache.values + min(dim, task.head_dim - kChunk));
#pragma unroll
    for (int first = 0; first < kTokenTile; first += kWarp / kLanesPerRow) {
      const int token = first + lane / kLanesPerRow;
      const uint32_t at = __shfl_sync(kAllLanes, vectors, token);
      const bool wanted = at != kAbsent && dim < task.head_dim;
      const uint32_t to =
          stages + stage * 2 * Stages::kTileBytes + Stages::place(token, dim / kChunk);
      copy_async(to, keys + (wanted ? at : 0), wanted, policy);
      copy_async(to + Stages::kTileBytes, values + (wanted ? at : 0), wanted, policy);
    }
    return __ballot_sync(kAllLanes, vectors != kAbsent);
  };

  auto request_if_any = [&](int tile, int page, int stage) {
    const uint32_t present = tile < task.end ? request(tile, page, stage) : 0;
    commit_copies();
    return present;
  };
  int page = task.page_of(task.begin + task.step + lane % kTokenTile);
  uint32_t present = request_if_any(task.begin, task.first_page, 0);
  uint32_t upcoming = request_if_any(task.begin + task.step, page, 1);
  await_query();
  uint32_t q[2][2 * kSteps] = {};
  float peak[kHalves], mass[kHalves] = {}, sum[kHalves][kSteps][4] = {};
#pragma unroll
  for (int half = 0; half < kHalves; ++half) {
    peak[half] = -INFINITY;
    const T* query = task.query + (8 * half + g) * task.query_head_stride;
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) {
      if (8 * half + g < task.heads && 8 * i < task.head_dim) {
        q[half][i] = load<2>(query + i / 2 * 16 + Stages::key_dim(i % 2, t)).pairs[0];
      }
    }
  }
  const uint32_t own_row = Stages::own_row();

  for (int tile = task.begin, stage = 0; tile < task.end; tile += task.step, stage ^= 1) {
    page = task.page_of(tile + 2 * task.step + lane % kTokenTile);
    await_copies<1>();

    const uint32_t keys = stages + stage * 2 * Stages::kTileBytes + own_row;
    float products[2][4] = {};
    uint32_t m[4];
#pragma unroll
    for (int s = 0; s < 2 * kSteps; s += 2) {
      Stages::template read<T, false>(m, keys, s / 2, 0);
      mma<T>(products[0], q[0][s], q[1][s], q[0][s + 1], q[1][s + 1], m[0], m[1]);
      mma<T>(products[1], q[0][s], q[1][s], q[0][s + 1], q[1][s + 1], m[2], m[3]);
    }
    uint32_t weights[kHalves][2];
    float decays[kHalves][2];
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      float scores[4], raised = peak[half];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const bool seen = present >> (i / 2 * 8 + 2 * t + i % 2) & 1;
        scores[i] = seen ? products[i / 2][2 * half + i % 2] * task.scale : -INFINITY;
        raised = fmaxf(raised, scores[i]);
      }
      raised = warp_reduce<4>(raised, Max{});
      const float decay = relative_weight(peak[half], raised);
      peak[half] = raised;
      mass[half] *= decay;
#pragma unroll
      for (int i = 0; i < 4; ++i) mass[half] += scores[i] = relative_weight(scores[i], raised);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        weights[half][i] = round_pair<Value>(scores[2 * i], scores[2 * i + 1]);
        decays[half][i] = __shfl_sync(kAllLanes, decay, 8 * t + 4 * i);
      }
    }
#pragma unroll
    for (int s = 0; s < kSteps; ++s) {
      Stages::template read<Value, true>(m, keys, s, Stages::kTileBytes);
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
#pragma unroll
        for (int i = 0; i < 4; ++i) sum[half][s][i] *= decays[half][i % 2];
        mma<Value>(sum[half][s], m[0], m[1], m[2], m[3], weights[half][0], weights[half][1]);
      }
    }
    __syncwarp();  // before this stage is written again
    present = upcoming;
    upcoming = request_if_any(tile + 2 * task.step, page, stage);
  }

#pragma unroll
  for (int half = 0; half < kHalves; ++half) {
    const float whole_mass = warp_reduce<4>(mass[half], Sum{});
    if (t == 0) {
      result.peak[8 * half + g] = peak[half];
      result.mass[8 * half + g] = whole_mass;
    }
#pragma unroll
    for (int s = 0; s < kSteps; ++s) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        result.sum[8 * half + 2 * t + i % 2][16 * s + Stages::value_dim(i / 2, g)] =
            sum[half][s][i];
      }
    }
  }
}

// The general path, for fp32, odd head sizes and misaligned views: one head and one token at a
// time.
template <typename T, typename Element, int kDim, int kHeads>
__device__ __forceinline__ void attend_generally(const AttentionTask<T, Element>& task,
                                                 WarpSoftmax<kDim, kHeads>& result) {
  constexpr int kPerLane = kDim / kWarp;
  const int lane = threadIdx.x % kWarp;
  auto read = [&](const auto* row, int i) {
    return i * kWarp + lane < task.head_dim ? static_cast<float>(row[i * kWarp + lane]) : 0.f;
  };
  for (int head = 0; head < task.heads; ++head) {
    float q[kPerLane], sum[kPerLane] = {}, peak = -INFINITY, mass = 0;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) q[i] = read(task.query + head * task.query_head_stride, i);
    for (int tile = task.begin; tile < task.end; tile += task.step) {
#pragma unroll 1
      for (int token = tile; token < tile + kTokenTile; ++token) {
        const int page = task.page_of(token);
        if (!task.cache.has_page(page)) continue;
        const int64_t offset = task.cache.offset_of(page, token);
        float score = 0;
#pragma unroll
        for (int i = 0; i < kPerLane; ++i) score += q[i] * read(task.cache.keys + offset, i);
        score = warp_reduce(score, Sum{}) * task.scale;
        const float new_peak = fmaxf(peak, score);
        const float decay = relative_weight(peak, new_peak);
        const float weight = relative_weight(score, new_peak);
        peak = new_peak;
        mass = mass * decay + weight;
#pragma unroll
        for (int i = 0; i < kPerLane; ++i) {
          sum[i] = sum[i] * decay + weight * read(task.cache.values + offset, i);
        }
      }
    }
    if (lane == 0) {
      result.peak[head] = peak;
      result.mass[head] = mass;
    }
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) result.sum[head][i * kWarp + lane] = sum[i];
  }
}

}  // namespace sglang
