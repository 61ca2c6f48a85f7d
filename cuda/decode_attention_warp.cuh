// One warp's share of decode attention: a running softmax over some of a sequence's tokens, for
// up to kHeadTile query heads that share a KV head.
#pragma once

#include <cmath>

#include "reduce.cuh"

namespace sglang {

constexpr int kHeadTile = 8;
constexpr int kTokenTile = 16;

template <typename T>
struct AttentionTask {
  const T* query;  // at the tile's first head
  const T* keys;   // at the KV head
  const T* values;
  const int* page_table;  // at the sequence
  int64_t query_head_stride, page_stride, token_stride;
  int pages, page_size, heads, head_dim;
  int begin, end, step;  // the warp takes kTokenTile tokens at begin, begin + step, ...
  float scale;           // for exp2

  // Negative for a token that is past the end, or on a page that the cache does not have.
  __device__ int64_t offset(int token) const {
    if (token >= end) return -1;
    const int page = page_table[token / page_size];
    if (page < 0 || page >= pages) return -1;
    return page * page_stride + token % page_size * token_stride;
  }
};

template <int kDim>
struct WarpSoftmax {
  float peak[kHeadTile];
  float mass[kHeadTile];
  float sum[kHeadTile][kDim + 1];  // padded against bank conflicts
};

// exp2(score - peak), and 0 rather than NaN while nothing has been seen.
__device__ __forceinline__ float relative_weight(float score, float peak) {
  return score == -INFINITY ? 0.f : exp2f(score - peak);
}

template <typename T>
__device__ __forceinline__ void mma(float (&c)[4], uint32_t a0, uint32_t a1, uint32_t a2,
                                    uint32_t a3, uint32_t b0, uint32_t b1) {
#define SGLANG_MMA(type)                                           \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type       \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])             \
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, __half>) {
    SGLANG_MMA("f16");
  } else {
    SGLANG_MMA("bf16");
  }
#undef SGLANG_MMA
}

// Sixteen bytes that are read once, or zeros.
__device__ __forceinline__ void stream_in(uint32_t (&words)[4], const void* from, bool wanted) {
  words[0] = words[1] = words[2] = words[3] = 0;
  if (wanted) {
    asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "l"(from));
  }
}

// Keys and values go from global memory straight into tensor-core fragments. That works because
// a dot product may take the dimensions in any order, and an output may come in any order, so
// each lane just takes the 16 bytes that suit a coalesced load.
//
// With g = lane / 4 and t = lane % 4:
//   scores  = Q K^T    the lane gets head g, tokens {2t, 2t + 1, 2t + 8, 2t + 9}
//   output' = V^T P^T  that is just the fragment needed for P^T; the lane gets heads {2t, 2t + 1}
template <typename T, int kDim>
__device__ __forceinline__ void attend_with_tensor_cores(const AttentionTask<T>& task,
                                                         WarpSoftmax<kDim>& result) {
  constexpr int kKeyChunks = kDim / 32, kValueChunks = kDim / 64;
  const int lane = threadIdx.x % kWarp, g = lane / 4, t = lane % 4;

  int64_t upcoming = task.offset(task.begin + lane % kTokenTile);
  uint32_t q[kKeyChunks][4];
#pragma unroll
  for (int c = 0; c < kKeyChunks; ++c) {
    const int dim = 32 * c + 8 * t;
    stream_in(q[c], task.query + g * task.query_head_stride + dim,
              g < task.heads && dim < task.head_dim);
  }
  float peak = -INFINITY, mass = 0, sum[kValueChunks][4][4] = {};

  for (int tile = task.begin; tile < task.end; tile += task.step) {
    uint32_t k[2][kKeyChunks][4], v[4][kValueChunks][4];
    bool present[4];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int64_t offset = __shfl_sync(kAllLanes, upcoming, 8 * half + g);
#pragma unroll
      for (int c = 0; c < kKeyChunks; ++c) {
        const int dim = 32 * c + 8 * t;
        stream_in(k[half][c], task.keys + offset + dim, offset >= 0 && dim < task.head_dim);
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int64_t offset = __shfl_sync(kAllLanes, upcoming, i / 2 * 8 + 2 * t + i % 2);
      present[i] = offset >= 0;
#pragma unroll
      for (int c = 0; c < kValueChunks; ++c) {
        const int dim = 64 * c + 8 * g;
        stream_in(v[i][c], task.values + offset + dim, present[i] && dim < task.head_dim);
      }
    }
    upcoming = task.offset(tile + task.step + lane % kTokenTile);

    float products[2][4] = {}, scores[4], tile_peak = peak;
#pragma unroll
    for (int c = 0; c < kKeyChunks; ++c) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        mma<T>(products[half], q[c][0], 0, q[c][1], 0, k[half][c][0], k[half][c][1]);
        mma<T>(products[half], q[c][2], 0, q[c][3], 0, k[half][c][2], k[half][c][3]);
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      scores[i] = present[i] ? products[i / 2][i % 2] * task.scale : -INFINITY;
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
    for (int c = 0; c < kValueChunks; ++c) {
#pragma unroll
      for (int w = 0; w < 4; ++w) {
#pragma unroll
        for (int i = 0; i < 4; ++i) sum[c][w][i] *= decays[i % 2];
        constexpr int kLows = 0x5410, kHighs = 0x7632;
        mma<T>(sum[c][w], __byte_perm(v[0][c][w], v[1][c][w], kLows),
               __byte_perm(v[0][c][w], v[1][c][w], kHighs),
               __byte_perm(v[2][c][w], v[3][c][w], kLows),
               __byte_perm(v[2][c][w], v[3][c][w], kHighs), p0, p1);
      }
    }
  }

  mass = warp_reduce<4>(mass, Sum{});
  if (t == 0) {
    result.peak[g] = peak;
    result.mass[g] = mass;
  }
#pragma unroll
  for (int c = 0; c < kValueChunks; ++c) {
#pragma unroll
    for (int w = 0; w < 4; ++w) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        result.sum[2 * t + i % 2][64 * c + 8 * g + 2 * w + i / 2] = sum[c][w][i];
      }
    }
  }
}

// For fp32, odd head sizes and misaligned views: a head and a token at a time.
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
        const int64_t offset = task.offset(token);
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
