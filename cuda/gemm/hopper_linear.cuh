// linear.cuh's product on Hopper, for up to 64 tokens in one pass over the weights.
//
// The weights are wgmma's 64 rows and the tokens are its columns, so that few tokens waste little.
// The first warpgroup multiplies, and the other warps load. Several blocks fit on an SM, so the
// next product can fill its ring with weights while this one runs.
#pragma once

#include "linear_packed.cuh"
#include "linear_products.cuh"

namespace sglang {

// Adds up the parts of a sum for a pair of tokens, always in the same order.
template <int kParts, typename Part>
__device__ __forceinline__ Vec<float, 2> add_parts(Part part_from) {
  Vec<float, 2> sum{};
#pragma unroll
  for (int i = 0; i < kParts; ++i) {
    const Vec<float, 2> part = load<2>(part_from(i));
    sum = {sum[0] + part[0], sum[1] + part[1]};
  }
  return sum;
}

// A block takes 64 rows of weights: if gated, 32 gate rows and the matching up rows. The kSplit
// blocks of a cluster divide the columns. Only bf16 takes `gains`, for linear.cuh's reason.
// The inputs have the type X, and the weights W. Either may be FP8, with scales, and the weights
// may be packed.
template <typename T, typename X, typename W, int kTokens, int kSplit, int kStages,
          int kResidentBlocks, int kSharedBytes>
__global__ void __launch_bounds__(LinearStages<X, W, kTokens, kSplit, kStages>::kThreads,
                                  kResidentBlocks)
    hopper_linear(const __grid_constant__ CUtensorMap weight, T* out, const X* input, const T* bias,
                  const X* gains, const T* residual, int64_t out_stride, int64_t input_stride,
                  int64_t residual_stride, int tokens, int outputs, int width, int gated, int gelu,
                  int constant_weight, float eps, float scale, const float* weight_scales,
                  int64_t weight_row_stride, int64_t weight_group_stride, int weight_row_shift,
                  const float* input_scales, int64_t input_scales_stride,
                  SGLANG_GROUP_PARAMETERS(X)) {
  using Stages = LinearStages<X, W, kTokens, kSplit, kStages>;
  Stages& stages = dynamic_shared<Stages, kSharedBytes>();
  const int rank = kSplit > 1 ? cluster_rank() : 0;
  const int first_output = blockIdx.x / kSplit * (gated ? kBoxRows : kTileRows);
  const int first_token = block_in_y_and_z() * kTokens;
  const int own_tokens = min(max(tokens - first_token, 0), kTokens),
            pairs = ceil_div(own_tokens, 2);
  const int all_steps = ceil_div(width, Stages::kStepColumns),
            first_step = rank * all_steps / kSplit;
  const int steps = (rank + 1) * all_steps / kSplit - first_step;
  const int first_column = first_step * Stages::kStepColumns;
  const int2 first_rows{first_output, first_output + (gated ? outputs : kBoxRows)};
  const auto copier = [&] {
    const X* own_input = input + first_token * input_stride + first_column;
    const X* own_gains = gains ? gains + first_column : nullptr;
    if constexpr (Stages::kIsPacked) {
      return PackedInputCopier<X, kTokens, Stages>(stages, own_input, own_gains, input_stride,
                                                   own_tokens, first_column, width,
                                                   SGLANG_GROUPS(X), first_rows, outputs << gated);
    } else {
      return InputCopier<X, kTokens, Stages>(stages, own_input, own_gains, input_stride, own_tokens,
                                             width - first_column);
    }
  }();
  const LinearLoader<X, W, kTokens, kSplit, kStages, decltype(copier)> loader{
      stages,     weight, copier, gains,           {first_rows.x, first_rows.y},
      first_step, steps,  width,  warp_index() - 4};

  if (constant_weight) launch_dependents();
  if (threadIdx.x == 0) {
    prefetch_map(weight);
    constexpr int kArrivals = Stages::kWidens ? kWarp : 1;  // see Ring::release_as_thread
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) stages.normalised[stage].init(kArrivals);
    stages.gathered.init(Stages::kGathersByArrivals ? kWarpgroup : 1);
    stages.ring.init(1 + kWarp, 4 * kArrivals);
    const int own_pairs = (pairs + kSplit - 1 - rank) / kSplit;
    const int pair_bytes = 2 * sizeof(float) * (kTileRows + (gains != nullptr));
    if (kSplit > 1) stages.gathered.arrive_expecting(kSplit * own_pairs * pair_bytes);
  }
  if constexpr (Stages::kIsPacked) {
    if (!group_zeros) fill_default_zeros(stages.groups);
  }
  __syncthreads();
  loader.prefetch_weights(constant_weight ? kStages : 0);
  if (!constant_weight) await_predecessor();
  loader.start_weights();
  const auto scales = [&] {
    if constexpr (std::is_same_v<W, Fp8>) {
      const int warp = threadIdx.x % kWarpgroup / kWarp;
      return WarpScales({weight_scales, weight_row_stride, weight_group_stride, weight_row_shift},
                        (warp < 2 ? loader.first_rows[0] : loader.first_rows[1]) + warp % 2 * 16,
                        outputs << gated, first_step, steps);
    } else {
      return nullptr;
    }
  }();
  if (kSplit > 1) await_cluster();
  await_predecessor();
  loader.start_inputs();

  // In the end a thread writes one column of `out`, for some of the block's pairs of tokens.
  constexpr int kItems = ceil_div(Stages::kOwnPairs * kTileRows, Stages::kThreads);
  const int row_bits = gated ? 5 : 6, row = threadIdx.x & (1 << row_bits) - 1;
  const int output = first_output + row;
  auto pair_of = [&](int item) { return int(item * Stages::kThreads + threadIdx.x) >> row_bits; };
  auto token_of = [&](int item, int i) { return 2 * (pair_of(item) * kSplit + rank) + i; };
  const int written_tokens = Stages::early(output < outputs ? own_tokens : 0);
  auto writes = [&](int item, int i) { return token_of(item, i) < written_tokens; };
  out += Stages::early(first_token * out_stride + output);
  // Where its row is among a pair's sums. The matching up row is half of them further on.
  const int place = Stages::early((row / 16 * 8 + row % 8) * 4 + row / 8 % 2 * 2);
  T own_bias{}, up_bias{};
  Vec<T, 2> residuals[kItems] = {};
  auto load_biases = [&] {
    if (bias && output < outputs) own_bias = bias[output];
    if (bias && output < outputs && gated) up_bias = bias[outputs + output];
  };
  if (!Stages::kLacksRegisters) load_biases();
  if (residual) {
    const auto* column =
        reinterpret_cast<const uint16_t*>(residual) + first_token * residual_stride + output;
#pragma unroll
    for (int item = 0; item < kItems; ++item) {
      auto bits = [&](int i) -> uint32_t {
        return writes(item, i) ? column[token_of(item, i) * residual_stride] : 0;
      };
      residuals[item].pairs[0] = bits(0) | bits(1) << 16;
    }
  }

  if (loader.loader >= 0) {
    loader.run(rank, pairs);
  } else {
    constexpr bool kQuantised = std::is_same_v<X, Fp8>;
    const TokenScales token_scales(input_scales + first_token * input_scales_stride,
                                   input_scales_stride, kQuantised ? own_tokens : 0);
    float products[kTokens / 2] = {};
    if constexpr (Stages::kIsPacked) {
      multiply_packed(products, stages, steps, SGLANG_GROUPS(X), gains, rank, pairs);
    } else {
      multiply_stages(products, stages, gains ? stages.normalised : stages.ring.filled, steps,
                      scales);
    }
    if (kQuantised) token_scales.finish(products);
#pragma unroll
    for (int i = 0; i < kTokens / 2; i += 4) {
      if (const int pair = i + threadIdx.x % 4; pair < pairs) {
        stages.hand_over(pair, stages.sums[rank][pair / kSplit][threadIdx.x / 4],
                         float4{products[i], products[i + 1], products[i + 2], products[i + 3]});
      }
    }
    if (Stages::kGathersByArrivals) stages.gathered.arrive();
  }
  if (Stages::kLacksRegisters) load_biases();
  kSplit > 1 || Stages::kGathersByArrivals ? stages.gathered.wait(0) : __syncthreads();

#pragma unroll
  for (int item = 0; item < kItems; ++item) {
    if (!writes(item, 0)) break;
    auto sums_at = [&](int at) {
      return add_parts<kSplit>(
          [&](int block) { return &stages.sums[block][pair_of(item)][0].x + at; });
    };
    const auto sums = sums_at(place), ups = sums_at(place | kTileRows);
    const auto squares = add_parts<Stages::kSquareParts>(
        [&](int part) { return stages.squares_of(part, pair_of(item)); });
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float rstd = gains ? rsqrtf(__fdividef(squares[i], width) + eps) : 1.f;
      float y = sums[i] * rstd + static_cast<float>(own_bias);
      if (gated) y = fast_gate(y, gelu) * (ups[i] * rstd + static_cast<float>(up_bias));
      if (writes(item, i)) {
        out[token_of(item, i) * out_stride] = static_cast<T>(residuals[item][i] + scale * y);
      }
    }
  }
}

}  // namespace sglang
