// Weights of four bits, as ops/common/packed_weights.py lays them out.
//
// A row is in blocks of 128 columns. Lane t of a quad has 16 bytes of each, which are its share of
// the tensor cores' operand. Its word w has, in the nibbles p and p + 4, the two columns from
// 32 * w + 8 * p + 2 * t on. A word's columns are always in one group, which has a scale.
//
// MXFP4 has the same pairs, but each half of a word has their bits where bf16 needs fewest shifts.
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

// Where a half of an MXFP4 word has a pair's sign, and the lowest of its other three bits.
__host__ __device__ constexpr int mxfp4_sign_bit(int pair) { return 0xdecf >> 4 * pair & 15; }
__host__ __device__ constexpr int mxfp4_low_bit(int pair) { return 0x9036 >> 4 * pair & 15; }

// Turns the words of one row and group into pairs of T. These instructions limit a product with few
// tokens, so a code's bits become a float's where they lie, even if that float is subnormal.
template <typename T, bool kIsMxfp4>
class Widener {
  static constexpr bool kIsHalf = std::is_same_v<T, __half>;
  static constexpr bool kMultipliesOnce = kIsMxfp4 && !kIsHalf;

 public:
  // The results of `numbers` and of `weights` are too small by these factors.
  static constexpr float kNumbersFactor = kIsHalf || kIsMxfp4 ? 1 : 64;
  static constexpr float kWeightsFactor = kMultipliesOnce ? 0x1p26f : 1;

  Widener() = default;
  __device__ __forceinline__ Widener(T scale, T zero) {
    const Pair zeros(zero, zero);
    scale_ = Pair(scale, scale);
    if (!kIsHalf) scale_ = __hmul2_rn(scale_, power(kIsMxfp4 ? 100 : 6));
    auto negative = [](int exponent) { return pair_of(bits_of(power(exponent)) | kSigns); };
    low_offset_ = kIsHalf ? __hsub2_rn(negative(10), zeros) : __hmul2_rn(negative(-6), zeros);
    high_offset_ = kIsHalf ? __hsub2_rn(negative(6), zeros) : low_offset_;
  }

  // Without the scale, so they are exact.
  __device__ __forceinline__ uint4 numbers(uint32_t word) const {
    return each_pair([&](int index) { return number(word, index); });
  }

  __device__ __forceinline__ uint4 weights(uint32_t word) const {
    return each_pair([&](int index) {
      return __hmul2_rn(kMultipliesOnce ? mxfp4_bits(word, index) : number(word, index), scale_);
    });
  }

 private:
  using Pair = std::conditional_t<kIsHalf, __half2, __nv_bfloat162>;
  static constexpr int kFractionBits = kIsHalf ? 10 : 7, kBias = kIsHalf ? 15 : 127;
  static constexpr uint32_t kSigns = 0x80008000;

  __device__ __forceinline__ Pair number(uint32_t word, int index) const {
    if (kIsMxfp4) return __hmul2_rn(mxfp4_bits(word, index), power(kBias - 1));
    // In fp16 the bits are added to 1024. The higher nibble of a byte is worth 16 times its code.
    const bool is_high = index % 2;
    const uint32_t bits = masked_or(word >> index / 2 * 8, is_high ? 0x00f000f0 : 0x000f000f,
                                    kIsHalf ? 0x64006400 : 0);
    return __hfma2(pair_of(bits), power((kIsHalf ? 0 : kBias) - 4 * is_high),
                   is_high ? high_offset_ : low_offset_);
  }

  // With its exponent at the bottom of T's, a number is only too small by a constant factor.
  __device__ __forceinline__ static Pair mxfp4_bits(uint32_t word, int index) {
    constexpr uint32_t kOthers = 0x00070007 << kFractionBits - 1;
    const int sign_up = 15 - mxfp4_sign_bit(index), up = kFractionBits - 1 - mxfp4_low_bit(index);
    if (up == sign_up) return pair_of(word << up & (kSigns | kOthers));
    return pair_of(masked_or(up < 0 ? word >> -up : word << up, kOthers, word << sign_up & kSigns));
  }

  template <typename Make>
  __device__ __forceinline__ static uint4 each_pair(Make make) {
    return {bits_of(make(0)), bits_of(make(1)), bits_of(make(2)), bits_of(make(3))};
  }

  __device__ __forceinline__ static uint32_t bits_of(Pair pair) {
    return reinterpret_cast<const uint32_t&>(pair);
  }

  __device__ __forceinline__ static Pair pair_of(uint32_t bits) {
    return reinterpret_cast<const Pair&>(bits);
  }

  __device__ __forceinline__ static Pair power(int exponent) {
    return pair_of((exponent + kBias << kFractionBits) * 0x00010001);
  }

  // In one instruction. The compiler takes two if there are two constants.
  __device__ __forceinline__ static uint32_t masked_or(uint32_t value, uint32_t mask,
                                                       uint32_t set) {
    asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(value) : "r"(mask), "r"(set));
    return value;
  }

  Pair scale_, low_offset_, high_offset_;
};

// Gives each stage's `zeros` the default zero point. The whole block calls this.
template <typename Stage, int kStages>
__device__ __forceinline__ void fill_default_zeros(Stage (&stages)[kStages]) {
  using T = std::remove_all_extents_t<decltype(Stage::zeros)>;
  constexpr int kVectors = sizeof(Stage::zeros) / 16;
#pragma unroll 1
  for (unsigned i = threadIdx.x; i < kStages * kVectors; i += blockDim.x) {
    store(stages[i / kVectors].zeros[0] + i % kVectors * 8,
          Vec<T, 8>::from([](int) { return kDefaultZero; }));
  }
}

// What a sum of products with a Widener's `weights` must be multiplied by.
template <typename T>
__device__ __forceinline__ float weights_factor(bool is_mxfp4) {
  return is_mxfp4 ? Widener<T, true>::kWeightsFactor : Widener<T, false>::kWeightsFactor;
}

__device__ __forceinline__ uint32_t word_of(const uint4& words, int index) {
  return index == 0 ? words.x : index == 1 ? words.y : index == 2 ? words.z : words.w;
}

}  // namespace sglang
