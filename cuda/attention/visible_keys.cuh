// The rule for which keys a query sees. visible_keys.py has the same one, for the references.
#pragma once

#include "paged_cache.cuh"

namespace sglang {

// A sequence's new tokens, as rows of the query, and its length with them.
struct alignas(16) Run {
  int sequence, first_row, end_row, length;

  __device__ __forceinline__ int rows() const { return end_row - first_row; }

  // A query sees so many of its sequence's first keys, less those before its window and those whose
  // page is missing. With more queries than keys, the result may be negative.
  __device__ __forceinline__ int seen_by(int row) const { return length - (end_row - 1 - row); }
};

// Which rows of the query each sequence has.
struct Queries {
  Sequences sequences;
  // When decoding it is null, and each sequence has one row.
  const int* starts;
  int tokens;

  __device__ __forceinline__ Run run_of(int sequence) const {
    if (sequence >= sequences.batch) return {};
    const int start = min(max(starts[sequence], 0), tokens);
    return {sequence, start, min(max(starts[sequence + 1], start), tokens),
            sequences.length_of(sequence)};
  }

  // Where the window starts, for a query whose Run::seen_by is `seen`.
  __device__ __forceinline__ int first_seen(int seen) const {
    return max(seen, sequences.window) - sequences.window;
  }

  // Likeliest for a row, and known without a load.
  __device__ __forceinline__ int guess_sequence(int row) const {
    return min(row, sequences.batch - 1);
  }

  // The run has no rows if no sequence has this one.
  __device__ __forceinline__ Run run_with(int row) const {
    if (!starts) return {row, row, row + 1, sequences.length_of(row)};
    auto has_row = [&](const Run& run) { return run.first_row <= row && row < run.end_row; };
    Run run = run_of(guess_sequence(row));
    if (has_row(run)) return run;
    // A batch that is padded with starts of 0 ends before them.
    int sequence = 0, end = sequences.batch;
#pragma unroll 1
    while (end > 1 && starts[end] == 0) --end;
#pragma unroll 1
    for (int bit = 1 << 31 - __clz(end); bit; bit /= 2) {
      if (sequence + bit < end && starts[sequence + bit] <= row) sequence += bit;
    }
    run = run_of(sequence);
    return has_row(run) ? run : Run{};
  }
};

}  // namespace sglang
