// One warp's share of decode attention: an online softmax over some of a sequence's tokens, for up
// to kHeadTile query heads that share a KV head.
#pragma once

#include <cmath>

#include "../common/reduce.cuh"
#include "../common/tensor_core.cuh"

namespace sglang {

constexpr int kHeadTile = 8;
constexpr int kTokenTile = 16;

template <typename T>
struct AttentionTask {
  const T* query;  // at the tile's first head; not to be read before the call of `await_query`
  const T* keys;   // at the KV head
  const T* values;
  const int* page_table;  // at the sequence
  int64_t query_head_stride, page_stride, token_stride;
  int pages, page_size, heads, head_dim;
  int begin, end, step;  // the warp takes kTokenTile tokens at begin, begin + step, ...
  float scale;           // for exp2
  int first_page;        // of this lane's first token; loaded early, before the length is known

  __device__ int page_of(int token) const {
    return token < end ? page_table[token / page_size] : -1;
  }

  // Negative for a token that is past the end, or on a page that the cache does not have.
  __device__ int64_t offset(int token, int page) const {
    if (token >= end || page < 0 || page >= pages) return -1;
    return page * page_stride + token % page_size * token_stride;
  }
};

template <int kDim>
struct WarpSoftmax {
  float peak[kHeadTile];           // the running maximum of the scores
  float mass[kHeadTile];           // the softmax's denominator, relative to the peak
  float sum[kHeadTile][kDim + 4];  // padded to avoid bank conflicts
};

// exp2(score - peak). A score of -inf gives 0, even while the peak is still -inf.
__device__ __forceinline__ float relative_weight(float score, float peak) {
  return score == -INFINITY ? 0.f : exp2f(score - peak);
}

// A double buffer in shared memory. Each stage holds a tile's keys, then its values. Rows are
// padded to avoid bank conflicts.
template <int kDim>
struct TileStages {
  static constexpr int kRowBytes = 2 * kDim + 16, kTileBytes = kTokenTile * kRowBytes;
  static constexpr int kBytes = 2 * 2 * kTileBytes;
};

// A software pipeline: while one tile is computed, the next is copied and the page of the one after
// that is looked up. `result` reuses the stages' memory. With g and t as in tensor_core.cuh:
//   scores  = Q K^T    the lane gets head g, tokens {2t, 2t + 1, 2t + 8, 2t + 9}
//   output' = V^T P^T  that is just the fragment needed for P^T; the lane gets heads {2t, 2t + 1}
template <typename T, int kDim, typename Await>
__device__ __forceinline__ void attend_with_tensor_cores(const AttentionTask<T>& task,
                                                         WarpSoftmax<kDim>& result,
                                                         Await await_query) {
  using Stages = TileStages<kDim>;
  constexpr int kSteps = kDim / 16, kLanesPerRow = kDim / 8;
  constexpr uint32_t kAbsent = UINT32_MAX;
  const int lane = threadIdx.x % kWarp, g = lane / 4, t = lane % 4;
  const uint32_t stages = __cvta_generic_to_shared(&result);

  // Starts copying a tile into a stage. Returns a bit mask of its valid tokens.
  auto request = [&](int tile, int page, int stage) {
    const int64_t offset = task.offset(tile + lane % kTokenTile, page);
    const uint32_t vectors = offset < 0 ? kAbsent : offset / 8;  // the plan has checked the range
    const int dim = lane % kLanesPerRow * 8;
    const auto* keys = reinterpret_cast<const uint4*>(task.keys + min(dim, task.head_dim - 8));
    const auto* values = reinterpret_cast<const uint4*>(task.values + min(dim, task.head_dim - 8));
#pragma unroll
    for (int first = 0; first < kTokenTile; first += kWarp / kLanesPerRow) {
      const int token = first + lane / kLanesPerRow;
      const uint32_t at = __shfl_sync(kAllLanes, vectors, token);
      const bool wanted = at != kAbsent && dim < task.head_dim;
      const uint32_t to =
          stages + stage * 2 * Stages::kTileBytes + token * Stages::kRowBytes + 2 * dim;
      copy_async(to, keys + (wanted ? at : 0), wanted);
      copy_async(to + Stages::kTileBytes, values + (wanted ? at : 0), wanted);
    }
    return __ballot_sync(kAllLanes, offset >= 0);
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
  uint32_t q[kSteps][2] = {};
#pragma unroll
  for (int i = 0; i < 2 * kSteps; ++i) {
    if (g < task.heads && 8 * i < task.head_dim) {
      q[i / 2][i % 2] = load<2>(task.query + g * task.query_head_stride + 8 * i + 2 * t).pairs[0];
    }
  }
  float peak = -INFINITY, mass = 0, sum[kSteps][4] = {};
  const uint32_t own_row = (lane % 8 + lane / 16 * 8) * Stages::kRowBytes + lane / 8 % 2 * 16;

  for (int tile = task.begin, stage = 0; tile < task.end; tile += task.step, stage ^= 1) {
    page = task.page_of(tile + 2 * task.step + lane % kTokenTile);
    await_copies<1>();

    const uint32_t keys = stages + stage * 2 * Stages::kTileBytes + own_row;
    float products[2][4] = {}, scores[4], tile_peak = peak;
    uint32_t m[4];
#pragma unroll
    for (int s = 0; s < kSteps; ++s) {
      load_matrices<false>(m, keys + 32 * s);
      mma<T>(products[0], q[s][0], 0, q[s][1], 0, m[0], m[1]);
      mma<T>(products[1], q[s][0], 0, q[s][1], 0, m[2], m[3]);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const bool seen = present >> (i / 2 * 8 + 2 * t + i % 2) & 1;
      scores[i] = seen ? products[i / 2][i % 2] * task.scale : -INFINITY;
      tile_peak = fmaxf(tile_peak, scores[i]);
    }
    tile_peak = warp_reduce<4>(tile_peak, Max{});
    const float decay = relative_weight(peak, tile_peak);
    peak = tile_peak;
    mass *= decay;
#pragma unroll
    for (int i = 0; i < 4; ++i) mass += scores[i] = relative_weight(scores[i], peak);

    const uint32_t p0 = round_pair<T>(scores[0], scores[1]),
                   p1 = round_pair<T>(scores[2], scores[3]);
    const float decays[2] = {__shfl_sync(kAllLanes, decay, 8 * t),
                             __shfl_sync(kAllLanes, decay, 8 * t + 4)};
#pragma unroll
    for (int s = 0; s < kSteps; ++s) {
      load_matrices<true>(m, keys + Stages::kTileBytes + 32 * s);
#pragma unroll
      for (int i = 0; i < 4; ++i) sum[s][i] *= decays[i % 2];
      mma<T>(sum[s], m[0], m[1], m[2], m[3], p0, p1);
    }
    __syncwarp();  // before this stage is written again
    present = upcoming;
    upcoming = request_if_any(tile + 2 * task.step, page, stage);
  }

  mass = warp_reduce<4>(mass, Sum{});
  if (t == 0) {
    result.peak[g] = peak;
    result.mass[g] = mass;
  }
#pragma unroll
  for (int s = 0; s < kSteps; ++s) {
#pragma unroll
    for (int i = 0; i < 4; ++i) result.sum[2 * t + i % 2][16 * s + g + i / 2 * 8] = sum[s][i];
  }
}

// The general path, for fp32, odd head sizes and misaligned views: one head and one token at a
// time.
template <typename T, int kDim>
__device__ __forceinline__ void attend_generally(const AttentionTask<T>& task,
                                                 WarpSoftmax<kDim>& result) {
  constexpr int kPerLane = kDim / kWarp;
  const int lane = threadIdx.x % kWarp;
  auto read = [&](const T* row, int i) {
    return i * kWarp + lane < task.head_dim ? static_cast<float>(row[i * kWarp + lane]) : 0.f;
  };
  for (int head = 0; head < task.heads; ++head) {
    float q[kPerLane], sum[kPerLane] = {}, peak = -INFINITY, mass = 0;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) q[i] = read(task.query + head * task.query_head_stride, i);
    for (int tile = task.begin; tile < task.end; tile += task.step) {
#pragma unroll 1
      for (int token = tile; token < tile + kTokenTile; ++token) {
        const int64_t offset = task.offset(token, task.page_of(token));
        if (offset < 0) continue;
        float score = 0;
#pragma unroll
        for (int i = 0; i < kPerLane; ++i) score += q[i] * read(task.keys + offset, i);
        score = warp_reduce(score, Sum{}) * task.scale;
        const float new_peak = fmaxf(peak, score);
        const float decay = relative_weight(peak, new_peak);
        const float weight = relative_weight(score, new_peak);
        peak = new_peak;
        mass = mass * decay + weight;
#pragma unroll
        for (int i = 0; i < kPerLane; ++i) {
          sum[i] = sum[i] * decay + weight * read(task.values + offset, i);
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
