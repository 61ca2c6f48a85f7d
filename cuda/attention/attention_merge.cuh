// Attention whose keys are split among several blocks: their partial results, and the merge.
#pragma once

#include <cmath>

#include "../common/reduce.cuh"

namespace sglang {

// exp2(score - peak). A score of -inf gives 0, even while the peak is still -inf.
__device__ __forceinline__ float relative_weight(float score, float peak) {
  return score == -INFINITY ? 0.f : fast_exp2(score - peak);
}

// A head's sink as a power of two, like a scaled score. `sinks` may be null.
__device__ __forceinline__ float sink_score(const float* sinks, int head) {
  return sinks ? sinks[head] * 1.44269504f : -INFINITY;
}

// A row of the output whose keys were split. A part has one split's result for all of its heads,
// and a token's parts are adjacent. With one split there are none, and nothing to merge.
struct alignas(16) SplitToken {
  int row, first_part, splits;
};

struct Parts {
  static constexpr int kVector = 4;

  // A head's result, which is already divided by its mass, and the mass's logarithm.
  float *sums, *log_masses;
  int heads, head_dim;

  __device__ __forceinline__ int vectors() const { return ceil_div(head_dim, kVector); }

  __device__ __forceinline__ float* sums_of(int part, int head) const {
    return sums + (int64_t{part} * heads + head) * (vectors() * kVector);
  }

  __device__ __forceinline__ float& log_mass_of(int part, int head) const {
    return log_masses[int64_t{part} * heads + head];
  }
};

// Writes four dimensions of a result, or those that are `left` of the head.
template <typename T>
__device__ __forceinline__ void write_rounded(T* to, const Vec<float, 4>& values, int left,
                                              bool is_aligned) {
  if (is_aligned) return store(to, Vec<T, 4>::from([&](int i) { return values[i]; }));
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (i < left) to[i] = static_cast<T>(values[i]);
  }
}

// Merges the first `*count` of `tokens`, or all `capacity` of them if `count` is null. Four
// dimensions of a head go to 2 ** way_bits adjacent lanes, which share the splits between them. The
// most lanes read kMaxSplits at once.
template <typename T, int kMaxSplits, int kMaxWays, int kThreads>
__global__ void __launch_bounds__(kThreads, 768 / kThreads)
    decode_attention_merge(T* out, float* parts, float* log_masses, const int* split_tokens,
                           const int* count, int64_t out_token_stride, int64_t out_head_stride,
                           int capacity, int heads, int head_dim, int way_bits,
                           int out_is_aligned) {
  constexpr int kBatch = kMaxSplits / kMaxWays, kVector = Parts::kVector;
  const Parts partial{parts, log_masses, heads, head_dim};
  const auto* tokens = reinterpret_cast<const SplitToken*>(split_tokens);
  const int ways = 1 << way_bits, way = threadIdx.x & ways - 1;
  const unsigned item = blockIdx.x * kThreads + threadIdx.x >> way_bits;
  const int own_head = item / partial.vectors(), dim = item % partial.vectors() * kVector;
  const int head = computed_now(min(own_head, heads - 1));  // spare lanes still shuffle
  const unsigned part_size = heads * partial.vectors() * kVector;

  auto merge = [&](const SplitToken& token) {
    float peak = -INFINITY, mass = 0, sum[kVector] = {};
    auto raise_peak = [&](float raised) {
      const float decay = relative_weight(peak, raised);
      peak = raised;
      mass *= decay;
#pragma unroll
      for (int j = 0; j < kVector; ++j) sum[j] *= decay;
    };
    const float* own_logs = &partial.log_mass_of(token.first_part, head);
    const float* own_sums = partial.sums_of(token.first_part, head) + dim;
    for (int first = way; first < token.splits; first += kBatch * ways) {
      float logs[kBatch], top = peak;
      Vec<float, kVector> values[kBatch] = {};
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        logs[i] = -INFINITY;
        if (const unsigned split = first + i * ways; split < token.splits) {
          logs[i] = own_logs[uint64_t{split} * unsigned(heads)];
          values[i] = load<kVector>(own_sums + uint64_t{split} * part_size);
        }
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) top = fmaxf(top, logs[i]);
      raise_peak(top);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const float weight = relative_weight(logs[i], peak);
        mass += weight;
#pragma unroll
        for (int j = 0; j < kVector; ++j) sum[j] += weight * values[i][j];
      }
    }
    for (int step = 1; step < ways; step *= 2) {
      raise_peak(fmaxf(peak, __shfl_xor_sync(kAllLanes, peak, step)));
      mass += __shfl_xor_sync(kAllLanes, mass, step);
#pragma unroll
      for (int j = 0; j < kVector; ++j) sum[j] += __shfl_xor_sync(kAllLanes, sum[j], step);
    }
    if (way || own_head >= heads) return;
    const float inverse = mass == 0 ? 0.f : __fdividef(1, mass);
    T* to = out + token.row * out_token_stride + head * out_head_stride + dim;
    write_rounded(to, Vec<float, kVector>::from([&](int j) { return sum[j] * inverse; }),
                  head_dim - dim, out_is_aligned);
  };

  launch_dependents();
  // A counted list is older than the kernel before, which has waited for it.
  if (!count) await_predecessor();
  const int listed = count ? *count : capacity;
  // Each lane reads one of the block's tokens, so that those with one split cost next to nothing.
  for (int first = blockIdx.y; first < listed; first += kWarp * gridDim.y) {
    const int index = first + threadIdx.x % kWarp * gridDim.y;
    const SplitToken own = index < listed ? tokens[index] : SplitToken{};
    await_predecessor();
    for (uint32_t left = __ballot_sync(kAllLanes, own.splits > 1); left; left &= left - 1) {
      auto chosen = [&](int value) { return __shfl_sync(kAllLanes, value, __ffs(left) - 1); };
      merge({chosen(own.row), chosen(own.first_part), chosen(own.splits)});
    }
  }
  // The next kernel's wait must cover the one before this, even if there was nothing to merge.
  if (blockIdx.x == 0 && blockIdx.y == 0) await_predecessor();
}

}  // namespace sglang
