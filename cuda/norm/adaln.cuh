// LayerNorm and modulation, bit for bit as eager torch computes layer_norm(x) * (1 + scale) +
// shift.
//
// Bit-exact results need exactly the order of operations of torch's vectorised kernel: 128 threads,
// each running Welford's update over every 128th vector of 4, then a fixed tree of merges. So
// nothing here may be reordered, and the file is compiled without FMA contraction.
#pragma once

#include "../common/common.cuh"

namespace sglang {

constexpr int kAdalnThreads = 128, kAdalnVec = 4;

struct Moments {
  float mean, m2, count;

  // `new_count` is a constant wherever the loop is unrolled, and so is its reciprocal.
  __device__ __forceinline__ void push(float value, float new_count) {
    const float delta = value - mean;
    count = new_count;
    mean = fmaf(delta, 1 / new_count, mean);
    m2 = fmaf(delta, value - mean, m2);
  }

  __device__ __forceinline__ Moments merged(const Moments& upper) const {
    const float total = upper.count + count;
    if (total == 0) return {};
    const float reciprocal = __frcp_rn(total), delta = mean - upper.mean;
    const float own_share = reciprocal * count, upper_share = upper.count * reciprocal;
    return {fmaf(upper.mean, upper_share, own_share * mean),
            fmaf(own_share, upper.count * (delta * delta), upper.m2 + m2), total};
  }
};

__device__ __forceinline__ Moments merge_block(Moments own) {
  __shared__ Moments warps[kAdalnThreads / kWarp];
#pragma unroll
  for (int step = kWarp / 2; step > 0; step /= 2) {
    own = own.merged({__shfl_down_sync(kAllLanes, own.mean, step),
                      __shfl_down_sync(kAllLanes, own.m2, step),
                      __shfl_down_sync(kAllLanes, own.count, step)});
  }
  if (threadIdx.x % kWarp == 0) warps[threadIdx.x / kWarp] = own;
  __syncthreads();
  return warps[0].merged(warps[2]).merged(warps[1].merged(warps[3]));
}

// Eager torch rounds to T after each of its four kernels.
template <typename T, int kSize>
__device__ __forceinline__ Vec<T, kSize> modulate(Vec<T, kSize> x, Vec<T, kSize> scale,
                                                  Vec<T, kSize> shift, float mean, float rstd) {
  using V = Vec<T, kSize>;
  V y = V::from([&](int i) { return rstd * (x[i] - mean); });
  if constexpr (sizeof(T) == 2 && kSize % 2 == 0) {
    // torch computes in fp32 and then rounds. Native 16-bit arithmetic gives the same bits, because
    // fp32 has more than twice the significand bits, which makes double rounding harmless.
    using Pair = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;
    auto pair = [](uint32_t& bits) -> Pair& { return reinterpret_cast<Pair&>(bits); };
    uint32_t ones = round_pair<T>(1, 1);
#pragma unroll
    for (int i = 0; i < kSize / 2; ++i) {
      const Pair gain = __hadd2_rn(pair(ones), pair(scale.pairs[i]));
      pair(y.pairs[i]) = __hadd2_rn(__hmul2_rn(pair(y.pairs[i]), gain), pair(shift.pairs[i]));
    }
    return y;
  } else {
    const V gain = V::from([&](int i) { return 1 + scale[i]; });
    const V product = V::from([&](int i) { return y[i] * gain[i]; });
    return V::from([&](int i) { return product[i] + shift[i]; });
  }
}

// One block per row. It keeps the row in registers, up to kRounds vectors per thread. With kRounds
// = 0 it reads the row twice, an element at a time, which works for any width and alignment.
template <typename T, int kRounds>
__global__ void __launch_bounds__(kAdalnThreads)
    adaln(T* out, const T* x, const T* scale, const T* shift, int64_t out_batch_stride,
          int64_t out_row_stride, int64_t x_batch_stride, int64_t x_row_stride,
          int64_t scale_stride, int64_t shift_stride, int rows_per_batch, int width, float eps) {
  constexpr int kStep = kAdalnThreads * kAdalnVec;
  const unsigned batch = blockIdx.x / rows_per_batch, row = blockIdx.x % rows_per_batch;
  out += batch * out_batch_stride + row * out_row_stride;
  x += batch * x_batch_stride + row * x_row_stride;
  scale += batch * scale_stride;
  shift += batch * shift_stride;
  const int first = threadIdx.x * kAdalnVec;

  await_predecessor();
  Moments moments{};
  [[maybe_unused]] Vec<T, kAdalnVec> held[kRounds + (kRounds == 0)] = {};
  if constexpr (kRounds > 0) {
#pragma unroll
    for (int r = 0; r < kRounds; ++r) {
      if (first + r * kStep < width) held[r] = load<kAdalnVec>(x + first + r * kStep);
    }
#pragma unroll
    for (int r = 0; r < kRounds; ++r) {
      if (first + r * kStep >= width) continue;
#pragma unroll
      for (int i = 0; i < kAdalnVec; ++i) moments.push(held[r][i], r * kAdalnVec + i + 1);
    }
  } else {
    for (int64_t start = first; start < width; start += kStep) {
      for (int64_t column = start; column < start + kAdalnVec && column < width; ++column) {
        moments.push(static_cast<float>(x[column]), moments.count + 1);
      }
    }
  }
  moments = merge_block(moments);
  const float mean = moments.mean, rstd = rsqrtf(moments.m2 / width + eps);

  if constexpr (kRounds > 0) {
    // The compiler cannot move a load above a store, so all the loads come first.
#pragma unroll
    for (int r = 0; r < kRounds; ++r) {
      const int column = min(first + r * kStep, width - kAdalnVec);
      held[r] = modulate(held[r], load<kAdalnVec>(scale + column), load<kAdalnVec>(shift + column),
                         mean, rstd);
    }
#pragma unroll
    for (int r = 0; r < kRounds; ++r) {
      if (first + r * kStep < width) store(out + first + r * kStep, held[r]);
    }
  } else {
    for (int64_t column = threadIdx.x; column < width; column += kAdalnThreads) {
      store(out + column, modulate(load<1>(x + column), load<1>(scale + column),
                                   load<1>(shift + column), mean, rstd));
    }
  }
}

}  // namespace sglang
