// The warpgroup of Hopper's linear layer that multiplies, for each pair of types that it takes.
#pragma once

#include "linear_stages.cuh"

namespace sglang {

template <typename T, int kTokens, int kSplit, int kStages>
__device__ __forceinline__ void multiply_stages(
    float (&products)[kTokens / 2], LinearStages<T, T, kTokens, kSplit, kStages>& stages,
    Barrier* ready, int steps, std::nullptr_t /* no scales */) {
  Cursor<kStages> at;
  auto multiply = [&] {
    ready[at.stage].wait(at.parity);
    fence_async_proxy();  // for the inputs
    begin_products();
    multiply_panels<T>(products, stages.weights[at.stage], stages.inputs[at.stage], true);
    commit_products();
  };
  pin(products);
#pragma unroll 1
  for (; steps > kStages; --steps, at.advance()) {
    multiply();
    await_products<0>();
    stages.ring.release(at.stage);
  }
  // Nothing is loaded after the last lap, so its products need not wait for each other.
#pragma unroll 1
  for (; steps > 0; --steps, at.advance()) multiply();
  await_products<0>();
  pin(products);
}

// The scales of a warp's 16 rows, which must lie in one block if the scales are by block.
class WarpScales {
 public:
  __device__ __forceinline__ WarpScales(Scales scales, int first_row, int rows, int first_step,
                                        int steps)
      : scales_(scales), row_(min(first_row, rows - 1)), first_step_(first_step), steps_(steps) {
    const int own_row = first_row + threadIdx.x % kWarp / 4;
    rows_ = {scales.of_row(min(own_row, rows - 1)), scales.of_row(min(own_row + 8, rows - 1))};
    hold(0);
  }

  __device__ __forceinline__ float of_step(int step) {
    if (step && step % kWarp == 0) hold(step);
    return __shfl_sync(kAllLanes, held_, step);
  }
  template <int kSize>
  __device__ __forceinline__ void finish(float (&products)[kSize]) const {
#pragma unroll
    for (int i = 0; i < kSize; ++i) products[i] *= i / 2 % 2 ? rows_.y : rows_.x;
  }

 private:
  // A lane holds the scale of one of the next 32 steps.
  __device__ __forceinline__ void hold(int step) {
    held_ = scales_.of_group(row_, first_step_ + min(step + int(threadIdx.x % kWarp), steps_ - 1));
  }

  Scales scales_;
  int row_, first_step_, steps_;
  float2 rows_;
  float held_;
};

// FP8 weights are widened in registers, so the inputs keep their precision. From there mma has less
// latency than wgmma.
template <typename T, int kTokens, int kSplit, int kStages,
          typename = std::enable_if_t<sizeof(T) == 2>>
__device__ __forceinline__ void multiply_stages(
    float (&products)[kTokens / 2], LinearStages<T, Fp8, kTokens, kSplit, kStages>& stages,
    Barrier* ready, int steps, WarpScales scales) {
  const int g = threadIdx.x % kWarp / 4, t = threadIdx.x % 4, row = threadIdx.x / kWarp * 16 + g;
  constexpr int kChains = kTokens == 8 ? 2 : 1;  // so that one mma need not wait for the last
  Cursor<kStages> at;
#pragma unroll 1
  for (int step = 0; step < steps; ++step, at.advance()) {
    ready[at.stage].wait(at.parity);
    float sums[kChains][kTokens / 8][4] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      // In this order, neither the weights' loads nor the inputs' have bank conflicts.
      const int chunk = 2 * t + (half ^ t / 2);
      auto& weights = stages.weights[at.stage];
      const uint4 upper = weights.chunk(row, chunk), lower = weights.chunk(row + 8, chunk);
#pragma unroll
      for (int part = 0; part < 2; ++part) {
        const uint4 wide_upper = widen_eight<T>(upper, part),
                    wide_lower = widen_eight<T>(lower, part);
        auto& inputs = stages.inputs[2 * at.stage + t / 2];
#pragma unroll
        for (int i = 0; i < kTokens / 8; ++i) {
          mma_eight<T>(sums[part % kChains][i], wide_upper, wide_lower,
                       inputs.chunk(8 * i + g, chunk % 4 * 2 + part));
        }
      }
    }
    if (step + kStages < steps) {  // nothing is loaded after the last lap
      fence_async_proxy();         // TMA will overwrite the weights that were just read
      stages.ring.release_as_thread(at.stage);
    }
    const float scale = scales.of_step(step);
#pragma unroll
    for (int i = 0; i < kChains * kTokens / 2; ++i) {
      products[i / kChains] += sums[i % kChains][i / kChains / 4][i / kChains % 4] * scale;
    }
  }
  scales.finish(products);
}

template <int kTokens, int kSplit, int kStages>
__device__ __forceinline__ void multiply_stages(
    float (&products)[kTokens / 2], LinearStages<Fp8, Fp8, kTokens, kSplit, kStages>& stages,
    Barrier* ready, int steps, WarpScales scales) {
  Cursor<kStages> at;
#pragma unroll 1
  for (int step = 0; step < steps; ++step, at.advance()) {
    ready[at.stage].wait(at.parity);
    fence_async_proxy();  // for the inputs
    float sums[kTokens / 2];
    begin_products();
    multiply_fp8_panels(sums, stages.weights[at.stage], stages.inputs[at.stage]);
    commit_products();
    const float scale = scales.of_step(step);
    await_products<0>();
    pin(sums);
    stages.ring.release(at.stage);
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i) products[i] += sums[i] * scale;
  }
  scales.finish(products);
}

// The scales of a block's FP8 inputs. A lane holds two, which load while the products run.
class TokenScales {
 public:
  __device__ __forceinline__ TokenScales(const float* scales, int64_t stride, int tokens) {
    const int lane = threadIdx.x % kWarp;
    held_ = {lane < tokens ? scales[lane * stride] : 0,
             lane + kWarp < tokens ? scales[(lane + kWarp) * stride] : 0};
  }

  template <int kSize>
  __device__ __forceinline__ void finish(float (&products)[kSize]) const {
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      const int token = i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2;
      products[i] *= __shfl_sync(kAllLanes, i < 16 ? held_.x : held_.y, token);
    }
  }

 private:
  float2 held_;
};

}  // namespace sglang
