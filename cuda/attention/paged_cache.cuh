// Where a paged KV cache keeps each token.
#pragma once

#include "../common/fp8.cuh"

// A kernel's parameters are flat. These are what PagedCache.launch_arguments and
// Sequences.launch_arguments give it, and the values that it makes of them.
#define SGLANG_CACHE_PARAMETERS(Element)                                               \
  Element *key_cache, Element *value_cache, int64_t page_stride, int64_t token_stride, \
      int64_t head_stride, int64_t pages, int page_size, unsigned page_inverse, int page_bits
#define SGLANG_CACHE(Element)                                                          \
  PagedCache<Element> {                                                                \
    static_cast<Element*>(key_cache), static_cast<Element*>(value_cache), page_stride, \
        token_stride, head_stride, pages, page_size, page_inverse, page_bits           \
  }
#define SGLANG_SEQUENCES_PARAMETERS                                                            \
  const int *page_table, const int *seq_lens, int64_t table_stride, int max_length, int batch, \
      int window
#define SGLANG_SEQUENCES \
  Sequences { page_table, seq_lens, table_stride, max_length, batch, window }

namespace sglang {

template <typename Element>
constexpr bool kIsFp8 = std::is_same_v<std::remove_const_t<Element>, Fp8>;

// Keys or values as a cache keeps them. Only an FP8 one has a scale.
template <typename Element, typename T, int kSize>
__device__ __forceinline__ Vec<Element, kSize> as_cached(const Vec<T, kSize>& given, float scale) {
  if constexpr (kIsFp8<Element>) {
    return round_to_fp8<kSize>([&](int i) { return given[i] / scale; });
  } else {
    return given;
  }
}

// Offsets count elements, and serve both the keys and the values.
template <typename Element>
struct PagedCache {
  // What stands for a token's offset in a 32-bit word, if it has none.
  static constexpr uint32_t kAbsent = UINT32_MAX;

  Element *keys, *values;
  int64_t page_stride, token_stride, head_stride, pages;
  int page_size;
  // A product with one and a shift by the other divide by the page size.
  unsigned page_inverse;
  int page_bits;

  __device__ __forceinline__ PagedCache at_head(int head) const {
    PagedCache moved = *this;
    moved.keys += head * head_stride;
    moved.values += head * head_stride;
    return moved;
  }

  __device__ __forceinline__ bool has_page(int page) const {
    return unsigned(page) < unsigned(min(pages, int64_t{1} << 31));
  }

  __device__ __forceinline__ bool has_slot(int64_t slot) const {
    return slot >= 0 && slot < pages * page_size;
  }

  __device__ __forceinline__ int64_t offset_of_slot(int64_t slot) const {
    return RowIndex(slot, page_size).offset(page_stride, token_stride);
  }

  __device__ __forceinline__ unsigned index_of(unsigned position) const {
    return __umulhi(2 * position, page_inverse) >> page_bits;
  }

  // `own_pages` is a row of the page table. There is no page from `end` on.
  __device__ __forceinline__ int page_of(const int* own_pages, int position, int end) const {
    return position < end ? own_pages[index_of(position)] : -1;
  }

  __device__ __forceinline__ int place_in_page(int position) const {
    return position - index_of(position) * page_size;
  }

  __device__ __forceinline__ int64_t offset_of(int page, int position) const {
    return page * page_stride + place_in_page(position) * token_stride;
  }

  // The offset in vectors of 16 bytes, for one shuffle. PagedCache.fits_vectors checks the range.
  __device__ __forceinline__ uint32_t vectors_to(int page, int position) const {
    constexpr int kVector = 16 / sizeof(Element);
    const uint32_t to_page = page * uint32_t(uint64_t(page_stride) / kVector);
    const uint32_t in_page = place_in_page(position) * uint32_t(uint64_t(token_stride) / kVector);
    return has_page(page) ? to_page + in_page : kAbsent;
  }
};

// A batch's page table and lengths.
struct Sequences {
  const int *page_table, *lengths;
  int64_t table_stride;
  // A query sees at most `window` keys, which is never more than `max_length`.
  int max_length, batch, window;

  __device__ __forceinline__ const int* pages_of(int sequence) const {
    return page_table + sequence * table_stride;
  }

  __device__ __forceinline__ int length_of(int sequence) const {
    return min(max(lengths[sequence], 0), max_length);
  }
};

}  // namespace sglang
