// Takes a consumer's sums to global memory.
//
// They are rounded into strips in shared memory, with a row for each token. As many strips as fit
// stay there, and are stored one at a time between the next tile's steps.
#pragma once

#include "../common/tensor_core.cuh"
#include "tile_splits.cuh"

namespace sglang {

template <typename T>
struct GemmOutput {
  T* out;
  // It may be null, or `out` itself.
  const T* residual;
  int64_t out_stride, residual_stride;
  // The sizes of `out`.
  int tokens, outputs;
  int form;
};

// A sum becomes sum * row.x * column.x + row.y + column.y. If gated, column.y is not added, and
// multiplies the result instead.
struct TileFactors {
  float2 rows[2];
  // Of the columns t and t + 128, for thread t of the consumer.
  float2 columns[2];
  // If not, a plain result ignores them.
  bool matter;
  // The rows of `out` for the same columns, in a grouped product. A negative one is left out.
  int tokens[2];
};

template <typename T, bool kGrouped>
class TileWriter {
 public:
  // Each consumer has room for `capacity` strips after the stages.
  __device__ __forceinline__ TileWriter(GemmMemory& memory, const TileStages& stages,
                                        const GemmOutput<T>& output, Split split, int capacity,
                                        int consumer)
      : memory_(memory),
        output_(output),
        strips_(reinterpret_cast<Strip*>(stages.end()) + consumer * capacity),
        split_(split),
        capacity_(capacity),
        consumer_(consumer) {}

  __device__ __forceinline__ void write(Tile tile, const TileSums& totals,
                                        const TileFactors& factors) {
    flush();
    sync();
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int column = threadIdx.x % kWarpgroup + i * kWarpgroup;
      memory_.column_factors[consumer_][column] = factors.columns[i];
      if (kGrouped) memory_.column_tokens[consumer_][column] = factors.tokens[i];
    }
    const int strips = ceil_div<unsigned>(tile.columns, kStripColumns);
    SplitSums split_sums(memory_, split_, totals, strips);
    sync();
    tile_ = tile, next_strip_ = split_.rank;
    // The last batch is the full one, since only that is stored during the next tile.
    int left = split_.share_of(strips);
    int batch = left;
    while (batch > capacity_) batch -= capacity_;
#pragma unroll 1
    for (; left; batch = capacity_) {
      stored_ = 0, staged_ = batch, left -= batch;
      if (has_residual()) load_residuals();
#pragma unroll 1
      for (int place = 0; place < batch; ++place) {
        const int strip = next_strip_ + place * split_.blocks;
        StripSums sums;
        take_strip(sums, totals, strip);
        split_sums.add_others(sums);
        const float2* columns =
            memory_.column_factors[consumer_] + strip * kStripColumns + threadIdx.x % 4 * 2;
        if (output_.form == kGatedRows) {
          stage_gated(strips_[place], sums, factors.rows, columns);
        } else {
          if (factors.matter) apply(sums, factors.rows, columns);
          stage_plain(strips_[place], sums);
        }
      }
      sync();
      if (left) flush(), sync();
    }
  }

  __device__ __forceinline__ void store_a_strip() {
    if (stored_ == staged_) return;
    each_vector(next_strip_, strips_[stored_], [&](const uint4& values, int token, int output) {
      *reinterpret_cast<uint4*>(output_.out + token * output_.out_stride + output) = values;
    });
    ++stored_, next_strip_ += split_.blocks;
  }

  __device__ __forceinline__ void flush() {
#pragma unroll 1
    while (stored_ < staged_) store_a_strip();
  }

 private:
  // 256 vectors of eight results, or 128 if gated.
  using Strip = Panel<32>;

  __device__ __forceinline__ static uint4& vector_of(Strip& strip, unsigned vector) {
    return strip.chunk(vector / 8, vector % 8);
  }

  __device__ __forceinline__ void sync() const { named_sync(1 + consumer_, kWarpgroup); }

  __device__ __forceinline__ bool has_token_rows() const {
    return !kGrouped && output_.form == kTokenRows;
  }
  __device__ __forceinline__ bool has_residual() const { return !kGrouped && output_.residual; }

  // Calls visit(vector, token, output) for those of this thread's vectors that lie within `out`.
  template <typename Visit>
  __device__ __forceinline__ void each_vector(int strip, Strip& staged, Visit visit) const {
    const bool of_tokens = has_token_rows(), gated = output_.form == kGatedRows;
    const int first_row = (tile_.first_row + 64 * consumer_) >> gated;
    const int row_bits = of_tokens || gated ? 2 : 3;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int vector = threadIdx.x % kWarpgroup + i * kWarpgroup;
      const int down = vector >> row_bits, across = 8 * (vector & (1 << row_bits) - 1);
      const int column = strip * kStripColumns + (of_tokens ? across : down);
      if ((i && gated) || column >= tile_.columns) continue;
      const int output = of_tokens ? tile_.first_column + column : first_row + across;
      int token = of_tokens ? first_row + down : tile_.first_column + column;
      if (kGrouped) token = memory_.column_tokens[consumer_][column];
      if (unsigned(token) < output_.tokens && output < output_.outputs) {
        visit(vector_of(staged, vector), token, output);
      }
    }
  }

  // They go where the batch's results will, so that each sum is rounded only once.
  __device__ __forceinline__ void load_residuals() const {
#pragma unroll 1
    for (int place = 0; place < staged_; ++place) {
      each_vector(next_strip_ + place * split_.blocks, strips_[place],
                  [&](uint4& to, int token, int output) {
                    copy_async(shared_address(&to),
                               output_.residual + token * output_.residual_stride + output, true);
                  });
    }
    commit_copies();
    await_copies<0>();
    sync();
  }

  template <bool kTransposed, typename Value>
  __device__ __forceinline__ void stage(uint4& row, Value value) const {
    if (has_residual()) {
      Vec<T, 8> residuals;
      load_matrices<kTransposed>(residuals.pairs, shared_address(&row));
      store_matrices<kTransposed>(row,
                                  Vec<T, 8>::from([&](int j) { return residuals[j] + value(j); }));
    } else {
      store_matrices<kTransposed>(row, Vec<T, 8>::from(value));
    }
  }

  __device__ __forceinline__ static void apply(StripSums& sums, const float2 (&rows)[2],
                                               const float2* columns) {
#pragma unroll
    for (int i = 0; i < kStripColumns / 2; ++i) {
      const auto both = load<4>(&columns[i / 4 * 8].x);
      const float2 row = rows[i / 2 % 2];
      sums[i] = sums[i] * row.x * both[i % 2 * 2] + (row.y + both[i % 2 * 2 + 1]);
    }
  }

  __device__ __forceinline__ void stage_plain(Strip& strip, const StripSums& sums) const {
    const int warp = threadIdx.x / kWarp % 4, line = threadIdx.x % 8, half = threadIdx.x / 8 % 2;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      auto value = [&](int j) { return sums[8 * i + j]; };
      const int eight = 2 * i + threadIdx.x / 16 % 2;
      if (has_token_rows()) {
        stage<false>(vector_of(strip, (16 * warp + 8 * half + line) * 4 + eight), value);
      } else {
        stage<true>(vector_of(strip, (8 * eight + line) * 8 + 2 * warp + half), value);
      }
    }
  }

  __device__ __forceinline__ void stage_gated(Strip& strip, const StripSums& sums,
                                              const float2 (&rows)[2],
                                              const float2* columns) const {
    const auto gated = Vec<float, 8>::from([&](int j) {
      const auto both = load<4>(&columns[j / 2 * 8].x);
      auto value = [&](int half) {
        return sums[j / 2 * 4 + 2 * half + j % 2] * rows[half].x * both[j % 2 * 2] + rows[half].y;
      };
      return fast_silu(value(0)) * value(1) * both[j % 2 * 2 + 1];
    });
    const int warp = threadIdx.x / kWarp % 4;
    stage<true>(vector_of(strip, threadIdx.x % kWarp * 4 + warp), [&](int j) { return gated[j]; });
  }

  GemmMemory& memory_;
  const GemmOutput<T> output_;
  Strip* strips_;
  const Split split_;
  const int capacity_, consumer_;
  Tile tile_{};
  int next_strip_ = 0, stored_ = 0, staged_ = 0;
};

// The rows of an operand in which the calling consumer thread's upper and lower sums lie. Those
// past the `count` rows, or the `count` gate rows, become the last one.
__device__ __forceinline__ int2 rows_of_sums(Tile tile, int count, bool gated) {
  const int first = tile.first_row + (threadIdx.x / kWarp - 4) * 16;
  const int upper = min((first >> gated) + int(threadIdx.x % kWarp / 4), count - 1);
  return {upper, gated ? upper + count : min(upper + 8, count - 1)};
}

}  // namespace sglang
