// wgmma's text names each of its accumulator registers, so each of its sizes has to be spelt out.
#pragma once

// Calls F for each four registers after the first four.
#define SGLANG_UP_TO_4(F)
#define SGLANG_UP_TO_8(F) SGLANG_UP_TO_4(F) F(4, 5, 6, 7)
#define SGLANG_UP_TO_12(F) SGLANG_UP_TO_8(F) F(8, 9, 10, 11)
#define SGLANG_UP_TO_16(F) SGLANG_UP_TO_12(F) F(12, 13, 14, 15)
#define SGLANG_UP_TO_20(F) SGLANG_UP_TO_16(F) F(16, 17, 18, 19)
#define SGLANG_UP_TO_24(F) SGLANG_UP_TO_20(F) F(20, 21, 22, 23)
#define SGLANG_UP_TO_28(F) SGLANG_UP_TO_24(F) F(24, 25, 26, 27)
#define SGLANG_UP_TO_32(F) SGLANG_UP_TO_28(F) F(28, 29, 30, 31)
#define SGLANG_UP_TO_36(F) SGLANG_UP_TO_32(F) F(32, 33, 34, 35)
#define SGLANG_UP_TO_40(F) SGLANG_UP_TO_36(F) F(36, 37, 38, 39)
#define SGLANG_UP_TO_44(F) SGLANG_UP_TO_40(F) F(40, 41, 42, 43)
#define SGLANG_UP_TO_48(F) SGLANG_UP_TO_44(F) F(44, 45, 46, 47)
#define SGLANG_UP_TO_52(F) SGLANG_UP_TO_48(F) F(48, 49, 50, 51)
#define SGLANG_UP_TO_56(F) SGLANG_UP_TO_52(F) F(52, 53, 54, 55)
#define SGLANG_UP_TO_60(F) SGLANG_UP_TO_56(F) F(56, 57, 58, 59)
#define SGLANG_UP_TO_64(F) SGLANG_UP_TO_60(F) F(60, 61, 62, 63)
#define SGLANG_UP_TO_68(F) SGLANG_UP_TO_64(F) F(64, 65, 66, 67)
#define SGLANG_UP_TO_72(F) SGLANG_UP_TO_68(F) F(68, 69, 70, 71)
#define SGLANG_UP_TO_76(F) SGLANG_UP_TO_72(F) F(72, 73, 74, 75)
#define SGLANG_UP_TO_80(F) SGLANG_UP_TO_76(F) F(76, 77, 78, 79)
#define SGLANG_UP_TO_84(F) SGLANG_UP_TO_80(F) F(80, 81, 82, 83)
#define SGLANG_UP_TO_88(F) SGLANG_UP_TO_84(F) F(84, 85, 86, 87)
#define SGLANG_UP_TO_92(F) SGLANG_UP_TO_88(F) F(88, 89, 90, 91)
#define SGLANG_UP_TO_96(F) SGLANG_UP_TO_92(F) F(92, 93, 94, 95)
#define SGLANG_UP_TO_100(F) SGLANG_UP_TO_96(F) F(96, 97, 98, 99)
#define SGLANG_UP_TO_104(F) SGLANG_UP_TO_100(F) F(100, 101, 102, 103)
#define SGLANG_UP_TO_108(F) SGLANG_UP_TO_104(F) F(104, 105, 106, 107)
#define SGLANG_UP_TO_112(F) SGLANG_UP_TO_108(F) F(108, 109, 110, 111)
#define SGLANG_UP_TO_116(F) SGLANG_UP_TO_112(F) F(112, 113, 114, 115)
#define SGLANG_UP_TO_120(F) SGLANG_UP_TO_116(F) F(116, 117, 118, 119)
#define SGLANG_UP_TO_124(F) SGLANG_UP_TO_120(F) F(120, 121, 122, 123)
#define SGLANG_UP_TO_128(F) SGLANG_UP_TO_124(F) F(124, 125, 126, 127)

// Calls F with each count of columns, and then the numbers of the five operands after its
// registers. The first of those is also the count of registers.
// clang-format off
#define SGLANG_EACH_SIZE(F) \
  F(8, 4, 5, 6, 7, 8) F(16, 8, 9, 10, 11, 12) \
  F(24, 12, 13, 14, 15, 16) F(32, 16, 17, 18, 19, 20) \
  F(40, 20, 21, 22, 23, 24) F(48, 24, 25, 26, 27, 28) \
  F(56, 28, 29, 30, 31, 32) F(64, 32, 33, 34, 35, 36) \
  F(72, 36, 37, 38, 39, 40) F(80, 40, 41, 42, 43, 44) \
  F(88, 44, 45, 46, 47, 48) F(96, 48, 49, 50, 51, 52) \
  F(104, 52, 53, 54, 55, 56) F(112, 56, 57, 58, 59, 60) \
  F(120, 60, 61, 62, 63, 64) F(128, 64, 65, 66, 67, 68) \
  F(136, 68, 69, 70, 71, 72) F(144, 72, 73, 74, 75, 76) \
  F(152, 76, 77, 78, 79, 80) F(160, 80, 81, 82, 83, 84) \
  F(168, 84, 85, 86, 87, 88) F(176, 88, 89, 90, 91, 92) \
  F(184, 92, 93, 94, 95, 96) F(192, 96, 97, 98, 99, 100) \
  F(200, 100, 101, 102, 103, 104) F(208, 104, 105, 106, 107, 108) \
  F(216, 108, 109, 110, 111, 112) F(224, 112, 113, 114, 115, 116) \
  F(232, 116, 117, 118, 119, 120) F(240, 120, 121, 122, 123, 124) \
  F(248, 124, 125, 126, 127, 128) F(256, 128, 129, 130, 131, 132)
// clang-format on

#define SGLANG_PLACES(i, j, k, l) ",%" #i ",%" #j ",%" #k ",%" #l
#define SGLANG_SUMS(i, j, k, l) , "+f"(d[i]), "+f"(d[j]), "+f"(d[k]), "+f"(d[l])

// Accumulates in the array `d`, if the operand `add` is not zero.
#define SGLANG_WGMMA(type, shape, size, add, operands, ...)                                     \
  asm volatile("{\n.reg .pred add;\nsetp.ne.b32 add, " add                                      \
               ", 0;\n"                                                                         \
               "wgmma.mma_async.sync.aligned.m64n" shape ".f32." type "." type                  \
               " {%0,%1,%2,%3" SGLANG_UP_TO_##size(SGLANG_PLACES) "}, " operands ";\n}"         \
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])SGLANG_UP_TO_##size(SGLANG_SUMS) \
               : __VA_ARGS__)
