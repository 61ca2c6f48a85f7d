// Shares a batch's keys among the blocks that decode one KV head. It is done on the device, so that
// a launch captured in a CUDA graph suits every set of lengths.
#pragma once

#include "../common/reduce.cuh"
#include "visible_keys.cuh"

namespace sglang {

// What a block does for one row of the query: it takes kRound keys at begin, begin + step, ...
struct Piece {
  // The sequence is negative for a row that none has. The row sees `length` keys from its
  // sequence's key `first` on, and `begin` and `end` count from there.
  int row, sequence, first, length, begin, end, step;
  // The pieces of a row have adjacent parts. Only the first one knows how many there are.
  int part, splits;

  __device__ __forceinline__ bool is_first() const { return begin == 0; }
  __device__ __forceinline__ bool is_whole() const { return is_first() && splits == 1; }
};

// A round is the keys that a block's warps take at once. There are two ways to share the rounds:
// - Evenly: each row has `splits` blocks, which take turns. A block knows its first round before
//   any length has loaded.
// - In runs: the rows' keys are laid end to end, and each block takes an equal run of their rounds.
//   That leaves no block idle, but each further piece costs a block some latency.
// Every warp works this out for itself.
template <int kRound, int kMinRounds>
class Share {
 public:
  __device__ __forceinline__ Share(const Queries& queries, unsigned block, int splits)
      : queries_(queries), block_(block), splits_(splits), even_split_(block / queries.tokens) {}

  __device__ __forceinline__ int even_row() const { return block_ - even_split_ * queries_.tokens; }
  __device__ __forceinline__ int even_begin() const { return even_split_ * kRound; }

  // Returns false if the block has nothing to do. The first `runs` blocks take runs, if there are
  // any and the longest even share would be clearly longer than a run, and than `long_share`
  // rounds.
  __device__ __forceinline__ bool first(Piece& piece, int runs, int long_share) {
    piece = whole(even_row());
    if (runs) {
      const auto [total, most] = count_rounds();
      run_ = unsigned(total) / runs, longer_runs_ = total - run_ * runs;
      if (most > int64_t{max(run_ + run_ / 16 + 2, long_share)} * splits_) {
        return block_ < runs && first_in_run(piece);
      }
    }
    piece.splits = min(max(ceil_div<unsigned>(piece.length, kRound * kMinRounds), 1u), splits_);
    piece.begin = even_begin(), piece.step *= piece.splits;
    piece.part = piece.row * splits_ + even_split_;
    return even_split_ < piece.splits;
  }

  __device__ __forceinline__ bool next(Piece& piece) {
    if (left_ <= 0) return false;
    piece = take(piece.row + 1, 0);
    return true;
  }

 private:
  __device__ __forceinline__ Piece whole(int row) const {
    const Run run = queries_.run_with(row);
    const int seen = run.rows() ? max(run.seen_by(row), 0) : 0, first = queries_.first_seen(seen);
    return {row, run.rows() ? run.sequence : -1, first, seen - first, 0, seen - first, kRound};
  }

  // A row that sees nothing has one too, in which its zeros are written.
  __device__ __forceinline__ static int rounds_in(int length) {
    return max(ceil_div<unsigned>(length, kRound), 1u);
  }

  __device__ __forceinline__ int rounds_of(int row) const {
    return row < queries_.tokens ? rounds_in(whole(row).length) : 0;
  }

  __device__ __forceinline__ int2 count_rounds() const {
    int total = 0, most = 0;
    auto add = [&](int rounds) { total += rounds, most = max(most, rounds); };
    const int lane = threadIdx.x % kWarp, rows = queries_.tokens;
    if (queries_.starts) {
#pragma unroll 1
      for (int row = lane; row < rows; row += kWarp) add(rounds_of(row));
    } else {
      // These loads depend on no search, so many can be in flight.
      constexpr int kAtOnce = 8;
#pragma unroll 1
      for (int first = lane; first < rows; first += kAtOnce * kWarp) {
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          const int row = first + i * kWarp;
          const Sequences& all = queries_.sequences;
          add(row < rows ? rounds_in(min(all.length_of(row), all.window)) : 0);
        }
      }
    }
    return {__reduce_add_sync(kAllLanes, total), __reduce_max_sync(kAllLanes, most)};
  }

  // The first blocks' runs are one round longer.
  __device__ __forceinline__ int start_of(int block) const {
    return block * run_ + min(block, longer_runs_);
  }

  __device__ __forceinline__ int block_with(unsigned round) const {
    const bool is_longer = round < start_of(longer_runs_);
    return (round - (is_longer ? 0 : longer_runs_)) / (run_ + is_longer);
  }

  __device__ __forceinline__ bool first_in_run(Piece& piece) {
    left_ = start_of(block_ + 1) - start_of(block_);
    if (!left_) return false;
    int first = 0, skipped = start_of(block_), own;
    for (;; first += kWarp) {
      own = rounds_of(first + threadIdx.x % kWarp);
      const int rounds = __reduce_add_sync(kAllLanes, own);
      if (skipped < rounds) break;
      skipped -= rounds;
    }
    const bool is_skipped = warp_inclusive_sum(own) <= skipped;
    piece = take(first + __popc(__ballot_sync(kAllLanes, is_skipped)),
                 skipped - __reduce_add_sync(kAllLanes, is_skipped ? own : 0));
    return true;
  }

  __device__ __forceinline__ Piece take(int row, int first_round) {
    Piece piece = whole(row);
    const int rounds = rounds_in(piece.length) - first_round;
    piece.begin = first_round * kRound;
    piece.end = min(piece.begin + min(rounds, left_) * kRound, piece.length);
    left_ -= rounds;
    piece.part = block_ + row;
    piece.splits = left_ >= 0 ? 1 : block_with(start_of(block_ + 1) - left_ - 1) - block_ + 1;
    return piece;
  }

  const Queries queries_;
  const int block_, splits_, even_split_;
  int run_ = 0, longer_runs_ = 0, left_ = 0;
};

}  // namespace sglang
