// Weights of four bits, as ops/common/packed_weights.py lays them out.
//
// A row is in blocks of 128 columns. Lane t of a quad has 16 bytes of each, which are its share of
// the tensor cores' operand. Its word w has, in the nibbles p and p + 4, the two columns from
// 32 * w + 8 * p + 2 * t on. A word's columns are always in one group, which has a scale.
#pragma once

#include "common.cuh"

// What group_arguments gives a kernel, and the value that it makes of them.
#define SGLANG_GROUP_PARAMETERS(T)                                                           \
  const T *group_scales, const T *group_zeros, int64_t group_stride, unsigned group_inverse, \
      int is_by_word, int is_mxfp4
#define SGLANG_GROUPS(T) \
  Groups<T>{group_scales, group_zeros, group_stride, group_inverse, is_by_word != 0, is_mxfp4 != 0}

namespace sglang {

constexpr int kPackedBlock = 128, kPackedWord = 32;
constexpr int kDefaultZero = 8;

// The scales and the zero points, which may be null. Both are [groups, rows].
template <typename T>
struct Groups {
  const T *scales, *zeros;
  int64_t stride;
  unsigned inverse;
  // If not, all of a block's words are in one group.
  bool is_by_word, is_mxfp4;

  __device__ __forceinline__ int64_t offset_of(unsigned column) const {
    return __umulhi(column / kPackedWord * 2, inverse) * stride;
  }
};

// Turns the words of one row and group into pairs of T.
template <typename T, bool kIsMxfp4>
class Widener {
 public:
  Widener() = default;
  __device__ __forceinline__ Widener(T scale, T zero)
      : scale_(scale, scale), zero_(pair_of(kBase)) {
    if (!kIsMxfp4) zero_ = __hadd2(zero_, Pair(zero, zero));
  }

  __device__ __forceinline__ uint4 operator()(uint32_t word) const {
    return {pair(word, 0), pair(word, 1), pair(word, 2), pair(word, 3)};
  }

 private:
  static constexpr bool kIsHalf = std::is_same_v<T, __half>;
  using Pair = std::conditional_t<kIsHalf, __half2, __nv_bfloat162>;
  // The power of two whose lowest bit is worth 1.
  static constexpr uint32_t kBase = kIsHalf ? 0x64006400 : 0x43004300;

  __device__ __forceinline__ uint32_t pair(uint32_t word, int index) const {
    Pair number;
    if constexpr (kIsMxfp4) {
      // With its exponent at the bottom of T's, a number is only too small by a constant factor.
      constexpr int kShift = kIsHalf ? 3 : 6;
      const int up = 12 - 4 * index;
      const uint32_t moved = up >= kShift ? word << up - kShift : word >> kShift - up;
      const uint32_t bits = masked_or(moved, 0x70007000 >> kShift, word << up & 0x80008000);
      number = __hmul2_rn(pair_of(bits), pair_of(kIsHalf ? 0x74007400 : 0x7e807e80));
    } else {
      number = __hsub2_rn(pair_of(masked_or(word >> 4 * index, 0x000f000f, kBase)), zero_);
    }
    const Pair weights = __hmul2_rn(number, scale_);
    return reinterpret_cast<const uint32_t&>(weights);
  }

  __device__ __forceinline__ static Pair pair_of(uint32_t bits) {
    return reinterpret_cast<const Pair&>(bits);
  }

  // In one instruction. The compiler takes two if there are two constants.
  __device__ __forceinline__ static uint32_t masked_or(uint32_t value, uint32_t mask,
                                                       uint32_t set) {
    asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(value) : "r"(mask), "r"(set));
    return value;
  }

  Pair scale_, zero_;
};

__device__ __forceinline__ uint32_t word_of(const uint4& words, int index) {
  return index == 0 ? words.x : index == 1 ? words.y : index == 2 ? words.z : words.w;
}

}  // namespace sglang
