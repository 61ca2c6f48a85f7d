// The new token of a decode step, which attention takes straight from the QKV projection.
#pragma once

#include "rope_head.cuh"

namespace sglang {

template <typename T, typename Element>
struct RawToken {
  const T *queries, *key, *value;  // the queries start at the block's first head
  int64_t head_stride;
  // Each of these may be null.
  const T *query_gains, *key_gains;
  const float* cos_sin;  // at the token's position
  Element *cached_key, *cached_value;
  int heads, head_dim;
  float eps, gain_offset, key_scale, value_scale;
};

// The token after its norm and rotary embedding, in shared memory. Its key and value are as the
// cache has them, and so lack their scales.
template <typename T, int kDim, int kHeads>
struct alignas(16) DecodeToken {
  static constexpr int kStride = kDim + 8;  // padded to avoid bank conflicts
  static constexpr int kKey = 0, kValue = 1, kQueries = 2, kRows = kQueries + kHeads;
  T rows[kRows][kStride];

  // Only `raw`'s heads come from the kernel before, so all else is read before the wait for it.
  template <int kWarps, typename Element>
  __device__ __forceinline__ void prepare(const RawToken<T, Element>& raw) {
    using Head = Halves<T, 1, kDim / 2 / kWarp>;
    constexpr int kOwnRows = ceil_div(kRows, kWarps);
    const int size = raw.head_dim, warp = threadIdx.x / kWarp;
    const auto angles = Halves<float, 1, kDim / 2 / kWarp>::read(raw.cos_sin, size);
    Head gains[kOwnRows];
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      gains[i] = Head::read(warp + i * kWarps == kKey ? raw.key_gains : raw.query_gains, size);
    }

    await_predecessor();
    Head heads[kOwnRows];
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      const int row = warp + i * kWarps;
      const T* query =
          row - kQueries < raw.heads ? raw.queries + (row - kQueries) * raw.head_stride : nullptr;
      heads[i] = Head::read(row == kKey ? raw.key : row == kValue ? raw.value : query, size);
    }
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      const int row = warp + i * kWarps;
      if (row >= kQueries + raw.heads) break;
      if (row != kValue) {
        heads[i] = rotate_head(heads[i], row == kKey ? raw.key_gains : raw.query_gains, gains[i],
                               raw.cos_sin, angles, size, raw.eps, raw.gain_offset);
      }
      const auto cached =
          heads[i].template cached<Element>(row == kKey ? raw.key_scale : raw.value_scale);
      if (kIsFp8<Element> && row < kQueries) {
        heads[i] = cached.template converted<T>(
            [](const auto& own) { return Vec<T, 1>::from([&](int) { return own[0]; }); });
      }
      heads[i].write(rows[row], size);
      if (row < kQueries && raw.cached_key) {
        cached.write(row == kKey ? raw.cached_key : raw.cached_value, size);
      }
    }
    __syncthreads();
  }

  // A query's product with the token's own key. kLanes adjacent lanes share the work, and all get
  // it.
  template <int kLanes>
  __device__ __forceinline__ float own_score(int head, int head_dim) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kDim; i += 2 * kLanes) {
      if (const int dim = i + threadIdx.x % kLanes * 2; dim < head_dim) {
        const auto query = load<2>(&rows[kQueries + head][dim]), key = load<2>(&rows[kKey][dim]);
        sum += query[0] * key[0] + query[1] * key[1];
      }
    }
    return warp_reduce<kLanes>(sum, Sum{});
  }
};

}  // namespace sglang
