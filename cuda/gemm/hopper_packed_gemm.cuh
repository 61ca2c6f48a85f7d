// A PackedJob on Hopper, in tiles of up to 128 tokens.
//
// The first warpgroup copies. The other two widen the weights in registers, as wgmma's rows, and
// multiply them by the tokens. The blocks of a cluster divide the columns of one tile.
#pragma once

#include "../common/cluster.cuh"
#include "packed_stages.cuh"

namespace sglang {

constexpr int kPackedConsumers = 2 * kWarpgroup;

// The first of a consumer thread's rows. It has another 8 further on, and so in each 128 rows.
__device__ __forceinline__ int first_packed_row() {
  return (threadIdx.x / kWarp - 4) * 16 + threadIdx.x % kWarp / 4;
}

// Half a stage is widened while the half before it is multiplied.
template <bool kIsMxfp4, bool kIsByWord, typename T, int kRows, int kTokens, int kStages>
__device__ __forceinline__ void multiply_packed_stages(
    float (&sums)[kRows / 128][kTokens / 2], PackedMemory<T, kRows, kTokens, kStages>& memory,
    int steps) {
  uint32_t operands[2][16];
  Cursor<kStages> at;
#pragma unroll 1
  for (int step = 0, last = 0; step < steps; ++step, last = at.stage, at.advance()) {
    auto& stage = memory.stages[at.stage];
    memory.ring.await(at);
    fence_async_proxy();  // for the inputs
#pragma unroll
    for (int slab = 0; slab < kRows / 128; ++slab) {
      const int row = 128 * slab + first_packed_row();
      const uint4 words[2] = {stage.words[row][threadIdx.x % 4],
                              stage.words[row + 8][threadIdx.x % 4]};
      Widener<T, kIsMxfp4> wideners[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        await_products<1>();
        if (slab == 0 && half == 1 && step) memory.ring.release_as_thread(last);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int word = 2 * half + i / 2, lower = i % 2;
          if (kIsByWord || word == 0) {
            wideners[lower] = {stage.scales[word][row + 8 * lower],
                               stage.zeros[word][row + 8 * lower]};
          }
          const uint4 pairs = wideners[lower].weights(word_of(words[lower], word));
#pragma unroll
          for (int pair = 0; pair < 4; ++pair) {
            operands[half][i / 2 * 8 + 2 * pair + lower] = word_of(pairs, pair);
          }
        }
        pin(operands[half]);
        begin_products();
        multiply_registers<T, false>(sums[slab], operands[half], stage.inputs[half]);
        commit_products();
      }
    }
  }
  await_products<0>();
#pragma unroll
  for (auto& slab : sums) pin(slab);
}

// A thread finishes eight adjacent outputs, for some of the tokens that fall to its block.
template <bool kGated, typename T, int kRows, int kTokens, int kStages>
__device__ __forceinline__ void store_packed_results(
    const PackedJob<T, kRows, kTokens>& job, PackedMemory<T, kRows, kTokens, kStages>& memory) {
  constexpr int kBatch = kTokens < 64 ? 1 : 4, kAcross = kRows / 8 >> kGated;
  const unsigned thread = threadIdx.x - kWarpgroup;
  const int row = thread % kAcross * 8, output = job.first_output + row, blocks = cluster_size();
  const int apart = kPackedConsumers / kAcross * blocks;
  if (output >= job.outputs) return;
  Vec<T, 8> biases[2] = {};
  if (job.bias) biases[0] = load<8>(job.bias + output);
  if (job.bias && kGated) biases[1] = load<8>(job.bias + job.outputs + output);

#pragma unroll 1
  for (int first = thread / kAcross * blocks + cluster_rank(); first < kTokens;
       first += kBatch * apart) {
    int tokens[kBatch];
    Vec<T, 8> residuals[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      tokens[i] = first + i * apart < kTokens ? memory.tokens[first + i * apart] : -1;
      if (job.residual && tokens[i] >= 0) {
        residuals[i] = load<8>(job.residual + tokens[i] * job.residual_stride + output);
      }
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (tokens[i] < 0) continue;
      const int place = first + i * apart;
      float sums[2][8] = {};
#pragma unroll 1
      for (int block = 0; block < blocks; ++block) {
#pragma unroll
        for (int j = 0; j < 8 << kGated; j += 4) {
          const float4 part = fetch(block, &memory.sums[place][row + j / 8 * kRows / 2 + j % 8]);
          float* own = &sums[j / 8][j % 8];
          own[0] += part.x, own[1] += part.y, own[2] += part.z, own[3] += part.w;
        }
      }
      const float factor = memory.factors[place];
      store(job.out + tokens[i] * job.out_stride + output, Vec<T, 8>::from([&](int j) {
              const float sum = sums[0][j] + biases[0][j];
              const float y = kGated ? job.activate(sum, sums[1][j] + biases[1][j]) : sum;
              return job.scaled(y, factor) + residuals[i][j];
            }));
    }
  }
}

template <typename T, int kRows, int kTokens, int kStages, int kResidentBlocks, int kSharedBytes>
__global__ void __launch_bounds__(kWarpgroup + kPackedConsumers, kResidentBlocks)
    hopper_packed_gemm(SGLANG_PACKED_PARAMETERS(T)) {
  auto& memory =
      held_in_register(dynamic_shared<PackedMemory<T, kRows, kTokens, kStages>, kSharedBytes>());
  PackedJob<T, kRows, kTokens> job{SGLANG_PACKED_ARGUMENTS(T), cluster_index() * (kRows >> gated)};
  const unsigned blocks = cluster_size(), all_steps = ceil_div(width, kPackedBlock);
  const int first_step = cluster_rank() * all_steps / blocks;
  const int steps = (cluster_rank() + 1) * all_steps / blocks - first_step;
  if (threadIdx.x == 0) memory.ring.init(kWarpgroup, kPackedConsumers);
  // The L2 cache is coherent, so this is safe even while another kernel writes the weights.
  if (!expert_ids && threadIdx.x < kRows) {
    const uint8_t* row = weight + job.row_at(threadIdx.x) * weight_stride;
#pragma unroll 1
    for (int step = 0; step < min(steps, kStages); step += 2) {
      prefetch_line(row + (first_step + step) * kPackedBlock / 2);
    }
  }
  if (!group_zeros && !is_mxfp4) fill_default_zeros(memory.stages);
  await_predecessor();
  if (!job.has_tokens()) return;
  job.select_expert();
  if (threadIdx.x < kTokens) {
    const int token = job.token_at(threadIdx.x);
    memory.tokens[threadIdx.x] = token < tokens ? token : -1;
    memory.input_rows[threadIdx.x] = token < tokens ? token / pairs_per_row : -1;
    memory.factors[threadIdx.x] = token < tokens ? job.factor_of(token) : 0;
  }
  __syncthreads();

  if (warpgroup_index() == 0) {
    shrink_registers<kResidentBlocks == 1 ? 88 : 48>();
    const PackedCopier<T, kRows, kTokens> copier(job, memory.input_rows);
    Cursor<kStages> at;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, at.advance()) {
      Barrier& filled = memory.ring.claim(at);
      copier.copy(memory.stages[at.stage], (first_step + step) * kPackedBlock);
      filled.arrive_after_copies();
    }
    commit_copies();
    await_copies<0>();
    if (blocks > 1) share_with_cluster(), await_cluster();
    return;
  }

  grow_registers<kResidentBlocks == 1 ? 208 : 96>();
  float sums[kRows / 128][kTokens / 2] = {};
  if (!is_by_word) {
    multiply_packed_stages<false, false>(sums, memory, steps);
  } else if (is_mxfp4) {
    multiply_packed_stages<true, true>(sums, memory, steps);
  } else {
    multiply_packed_stages<false, true>(sums, memory, steps);
  }
  named_sync(1, kPackedConsumers);
#pragma unroll
  for (int i = 0; i < kRows / 128 * kTokens / 2; ++i) {
    const int slab = i / (kTokens / 2), own = i % (kTokens / 2);
    memory.sums[own / 4 * 8 + threadIdx.x % 4 * 2 + own % 2]
               [128 * slab + first_packed_row() + own / 2 % 2 * 8] =
        sums[slab][own] * weights_factor<T>(is_mxfp4);
  }
  blocks > 1 ? share_with_cluster() : named_sync(1, kPackedConsumers);
  gated ? store_packed_results<true>(job, memory) : store_packed_results<false>(job, memory);
  __syncwarp();
  if (blocks > 1) await_cluster();  // the others may still be reading this block's sums
}

}  // namespace sglang
