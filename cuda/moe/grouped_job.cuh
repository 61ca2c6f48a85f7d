// What a consumer of a grouped product does besides multiplying: it looks its tile's pairs up, and
// stores each one's results in that pair's row.
#pragma once

#include "../gemm/tile_consumer.cuh"

namespace sglang {

struct Slots {
  const int* sorted_ids;
  int pairs, tile_columns;

  // Negative for padding.
  __device__ __forceinline__ int pair_at(const Tile& tile, int column) const {
    return checked(unchecked(tile, column));
  }
  // A thread waits for a load only where it checks the result.
  __device__ __forceinline__ int unchecked(const Tile& tile, int column) const {
    return column < tile_columns ? sorted_ids[tile.first_column + column] : -1;
  }
  __device__ __forceinline__ int checked(int pair) const {
    return pair >= 0 && pair < pairs ? pair : -1;
  }
};

template <typename T, typename X>
struct GroupedJob {
  static constexpr bool kScaled = std::is_same_v<X, Fp8>;
  static constexpr int kColumns = kWideColumns;
  static constexpr bool kStoresAtOnce = true;

  const Split& split;
  const Slots slots;
  ResultHandover& handover;
  T* out;
  const float *pair_weights, *input_scales;
  Scales of_weights;
  int64_t out_stride, pair_weights_stride, scales_expert_stride;
  int consumer, outputs, pairs_per_row;
  bool has_sorted_input, sorts_output;
  // Those of the columns t and t + 128, for the consumer's thread t.
  int own_pairs[2];

  // These are for consume_tiles.
  __device__ __forceinline__ bool gathers() const { return !has_sorted_input; }
  __device__ __forceinline__ int columns_to_multiply(const Tile& tile) const {
    return tile.columns;
  }

  __device__ __forceinline__ StepScales start(const Tile& tile) {
#pragma unroll
    for (int i = 0; i < 2; ++i) own_pairs[i] = slots.unchecked(tile, own_column(i));
    if (!kScaled) return {};
    Scales own = of_weights;
    own.data += max(tile.expert, 0) * scales_expert_stride;
    const int2 rows = rows_of_sums(tile, outputs, pair_weights);
    return {{own, rows.x, split.first_step}, {own, rows.y, split.first_step}};
  }

  __device__ __forceinline__ void finish(const Tile& tile, float (&totals)[kColumns / 2],
                                         const ResultPlaces& places) {
    const RowFactors factors{kScaled};
    sync();  // the last tile has been stored
    fill_tables(tile);
    if (pair_weights) {
      stage_results<kGatedRows, T>(totals, places, factors, handover, false);
      sync(), store<true>(tile, places);
    } else {
      stage_results<kWeightRows, T>(totals, places, factors, handover, false);
      sync(), store<false>(tile, places);
    }
    if (!places.borrowed) return;
    fence_async_proxy();  // TMA will overwrite what was just read
    __syncwarp();
  }

 private:
  __device__ __forceinline__ static int own_column(int i) {
    return threadIdx.x % kWarpgroup + i * kWarpgroup;
  }
  __device__ __forceinline__ void sync() const { named_sync(1 + consumer, kWarpgroup); }

  __device__ __forceinline__ void fill_tables(const Tile& tile) {
    float2 factors[2] = {};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int pair = slots.checked(own_pairs[i]), slot = tile.first_column + own_column(i);
      handover.tokens[own_column(i)] = sorts_output && pair >= 0 ? slot : pair;
      if (pair < 0 || !(kScaled || pair_weights)) continue;
      const int row = unsigned(pair) / pairs_per_row, rank = pair - row * pairs_per_row;
      if (kScaled) factors[i].x = input_scales[has_sorted_input ? slot : row];
      if (pair_weights) factors[i].y = pair_weights[row * pair_weights_stride + rank];
    }
    if (!(kScaled || pair_weights)) return;
#pragma unroll
    for (int i = 0; i < 2; ++i) handover.factors[own_column(i)] = factors[i];
    sync();
  }

  template <bool kGated>
  __device__ __forceinline__ void store(const Tile& tile, const ResultPlaces& places) const {
    constexpr int kRowVectors = kGated ? 4 : 8, kOwn = kGated ? 1 : 2;
    const int thread = threadIdx.x % kWarpgroup;
    const int output =
        (tile.first_row + kConsumerShare * consumer >> kGated) + thread % kRowVectors * 8;
    if (output >= outputs) return;
    int place = 0;
#pragma unroll 2
    for (uint32_t left = places.strips; left; left &= left - 1, ++place) {
      const int column = (__ffs(left) - 1) * kStripColumns + thread / kRowVectors;
      int tokens[kOwn];
      uint4 values[kOwn];
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
        tokens[i] = handover.tokens[column + i * kColumnStep];
        values[i] = tile.expert < 0 ? uint4{} : places[place].at(thread + i * kWarpgroup, !kGated);
      }
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
        if (tokens[i] >= 0)
          *reinterpret_cast<uint4*>(out + output + tokens[i] * out_stride) = values[i];
      }
    }
  }
};

}  // namespace sglang
