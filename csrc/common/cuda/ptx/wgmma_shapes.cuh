// The wgmma instruction at each width. Inline PTX names every register, so only macros can write
// it. Kernels call `wgmma` of wgmma.cuh.
#pragma once

#include "csrc/common/cuda/ptx/math.cuh"

namespace tilewright::wgmma_shapes {

// With A in shared memory, and with A in registers.
template <int kN>
struct Ss;
template <int kN>
struct Rs;

// clang-format off
// Calls X with the number of each register of an accumulator but the first.
#define TILEWRIGHT_N8(X) X(1) X(2) X(3)
#define TILEWRIGHT_N16(X) TILEWRIGHT_N8(X) X(4) X(5) X(6) X(7)
#define TILEWRIGHT_N24(X) TILEWRIGHT_N16(X) X(8) X(9) X(10) X(11)
#define TILEWRIGHT_N32(X) TILEWRIGHT_N24(X) X(12) X(13) X(14) X(15)
#define TILEWRIGHT_N40(X) TILEWRIGHT_N32(X) X(16) X(17) X(18) X(19)
#define TILEWRIGHT_N48(X) TILEWRIGHT_N40(X) X(20) X(21) X(22) X(23)
#define TILEWRIGHT_N56(X) TILEWRIGHT_N48(X) X(24) X(25) X(26) X(27)
#define TILEWRIGHT_N64(X) TILEWRIGHT_N56(X) X(28) X(29) X(30) X(31)
#define TILEWRIGHT_N72(X) TILEWRIGHT_N64(X) X(32) X(33) X(34) X(35)
#define TILEWRIGHT_N80(X) TILEWRIGHT_N72(X) X(36) X(37) X(38) X(39)
#define TILEWRIGHT_N88(X) TILEWRIGHT_N80(X) X(40) X(41) X(42) X(43)
#define TILEWRIGHT_N96(X) TILEWRIGHT_N88(X) X(44) X(45) X(46) X(47)
#define TILEWRIGHT_N104(X) TILEWRIGHT_N96(X) X(48) X(49) X(50) X(51)
#define TILEWRIGHT_N112(X) TILEWRIGHT_N104(X) X(52) X(53) X(54) X(55)
#define TILEWRIGHT_N120(X) TILEWRIGHT_N112(X) X(56) X(57) X(58) X(59)
#define TILEWRIGHT_N128(X) TILEWRIGHT_N120(X) X(60) X(61) X(62) X(63)
#define TILEWRIGHT_N136(X) TILEWRIGHT_N128(X) X(64) X(65) X(66) X(67)
#define TILEWRIGHT_N144(X) TILEWRIGHT_N136(X) X(68) X(69) X(70) X(71)
#define TILEWRIGHT_N152(X) TILEWRIGHT_N144(X) X(72) X(73) X(74) X(75)
#define TILEWRIGHT_N160(X) TILEWRIGHT_N152(X) X(76) X(77) X(78) X(79)
#define TILEWRIGHT_N168(X) TILEWRIGHT_N160(X) X(80) X(81) X(82) X(83)
#define TILEWRIGHT_N176(X) TILEWRIGHT_N168(X) X(84) X(85) X(86) X(87)
#define TILEWRIGHT_N184(X) TILEWRIGHT_N176(X) X(88) X(89) X(90) X(91)
#define TILEWRIGHT_N192(X) TILEWRIGHT_N184(X) X(92) X(93) X(94) X(95)
#define TILEWRIGHT_N200(X) TILEWRIGHT_N192(X) X(96) X(97) X(98) X(99)
#define TILEWRIGHT_N208(X) TILEWRIGHT_N200(X) X(100) X(101) X(102) X(103)
#define TILEWRIGHT_N216(X) TILEWRIGHT_N208(X) X(104) X(105) X(106) X(107)
#define TILEWRIGHT_N224(X) TILEWRIGHT_N216(X) X(108) X(109) X(110) X(111)
#define TILEWRIGHT_N232(X) TILEWRIGHT_N224(X) X(112) X(113) X(114) X(115)
#define TILEWRIGHT_N240(X) TILEWRIGHT_N232(X) X(116) X(117) X(118) X(119)
#define TILEWRIGHT_N248(X) TILEWRIGHT_N240(X) X(120) X(121) X(122) X(123)
#define TILEWRIGHT_N256(X) TILEWRIGHT_N248(X) X(124) X(125) X(126) X(127)

#define TILEWRIGHT_NAME(i) ", %" #i
#define TILEWRIGHT_FLOAT(i) , "+f"(acc[i])
#define TILEWRIGHT_INT(i) , "+r"(acc[i])
#define TILEWRIGHT_FLOATS(n) "+f"(acc[0]) TILEWRIGHT_N##n(TILEWRIGHT_FLOAT)
#define TILEWRIGHT_INTS(n) "+r"(acc[0]) TILEWRIGHT_N##n(TILEWRIGHT_INT)

// `first` is the number of the first operand after the accumulator.
#define TILEWRIGHT_WGMMA(T_, n, types, ACC, first, operands, ...) \
  if constexpr (std::is_same_v<T, T_>) \
    asm volatile("{ .reg .pred add; setp.ne.b32 add, %" #first ", 0;" \
                 "wgmma.mma_async.sync.aligned.m64n" #n types \
                 " {%0" TILEWRIGHT_N##n(TILEWRIGHT_NAME) "}, " operands "; }" \
                 : ACC(n) : "r"(int{add}), __VA_ARGS__)

#define TILEWRIGHT_SS_OF(T_, n, types, ACC, first, i, j, options) \
  TILEWRIGHT_WGMMA(T_, n, types, ACC, first, "%" #i ", %" #j ", add" options, "l"(a), "l"(b))
#define TILEWRIGHT_SS(n, first, i, j) \
  template <> struct Ss<n> { \
    template <class T, class Acc> \
    __device__ __forceinline__ static void issue(Acc* acc, uint64_t a, uint64_t b, bool add) { \
      TILEWRIGHT_SS_OF(bf16, n, "k16.f32.bf16.bf16", TILEWRIGHT_FLOATS, first, i, j, ", 1, 1, 0, 0"); \
      TILEWRIGHT_SS_OF(fp16, n, "k16.f32.f16.f16", TILEWRIGHT_FLOATS, first, i, j, ", 1, 1, 0, 0"); \
      TILEWRIGHT_SS_OF(e4m3, n, "k32.f32.e4m3.e4m3", TILEWRIGHT_FLOATS, first, i, j, ", 1, 1"); \
      TILEWRIGHT_SS_OF(int8_t, n, "k32.s32.s8.s8", TILEWRIGHT_INTS, first, i, j, ""); \
    } \
  };

#define TILEWRIGHT_RS_OF(T_, n, types, first, operands) \
  TILEWRIGHT_WGMMA(T_, n, types, TILEWRIGHT_FLOATS, first, operands, \
                   "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(kTransposesB))
#define TILEWRIGHT_RS(n, first, operands) \
  template <> struct Rs<n> { \
    template <class T, int kTransposesB> \
    __device__ __forceinline__ static void issue(float* acc, const uint32_t* a, uint64_t b, bool add) { \
      TILEWRIGHT_RS_OF(bf16, n, "k16.f32.bf16.bf16", first, operands); \
      TILEWRIGHT_RS_OF(fp16, n, "k16.f32.f16.f16", first, operands); \
    } \
  };

TILEWRIGHT_SS(8, 4, 5, 6) TILEWRIGHT_SS(16, 8, 9, 10)
TILEWRIGHT_SS(24, 12, 13, 14) TILEWRIGHT_SS(32, 16, 17, 18)
TILEWRIGHT_SS(40, 20, 21, 22) TILEWRIGHT_SS(48, 24, 25, 26)
TILEWRIGHT_SS(56, 28, 29, 30) TILEWRIGHT_SS(64, 32, 33, 34)
TILEWRIGHT_SS(72, 36, 37, 38) TILEWRIGHT_SS(80, 40, 41, 42)
TILEWRIGHT_SS(88, 44, 45, 46) TILEWRIGHT_SS(96, 48, 49, 50)
TILEWRIGHT_SS(104, 52, 53, 54) TILEWRIGHT_SS(112, 56, 57, 58)
TILEWRIGHT_SS(120, 60, 61, 62) TILEWRIGHT_SS(128, 64, 65, 66)
TILEWRIGHT_SS(136, 68, 69, 70) TILEWRIGHT_SS(144, 72, 73, 74)
TILEWRIGHT_SS(152, 76, 77, 78) TILEWRIGHT_SS(160, 80, 81, 82)
TILEWRIGHT_SS(168, 84, 85, 86) TILEWRIGHT_SS(176, 88, 89, 90)
TILEWRIGHT_SS(184, 92, 93, 94) TILEWRIGHT_SS(192, 96, 97, 98)
TILEWRIGHT_SS(200, 100, 101, 102) TILEWRIGHT_SS(208, 104, 105, 106)
TILEWRIGHT_SS(216, 108, 109, 110) TILEWRIGHT_SS(224, 112, 113, 114)
TILEWRIGHT_SS(232, 116, 117, 118) TILEWRIGHT_SS(240, 120, 121, 122)
TILEWRIGHT_SS(248, 124, 125, 126) TILEWRIGHT_SS(256, 128, 129, 130)
TILEWRIGHT_RS(16, 8, "{%9, %10, %11, %12}, %13, add, 1, 1, %14")
TILEWRIGHT_RS(32, 16, "{%17, %18, %19, %20}, %21, add, 1, 1, %22")
TILEWRIGHT_RS(64, 32, "{%33, %34, %35, %36}, %37, add, 1, 1, %38")
TILEWRIGHT_RS(128, 64, "{%65, %66, %67, %68}, %69, add, 1, 1, %70")
// clang-format on

}  // namespace tilewright::wgmma_shapes
