// The arithmetic that queries and keys share. A pair is two neighbouring bf16 values.
#pragma once

#include "csrc/common/cuda/ptx/math.cuh"

namespace tilewright::indexer {

// RoPE, where `partners` are the values that the sines multiply. A product of two bf16 values is
// exact in fp32, so fusing it skips no rounding.
__device__ __forceinline__ uint32_t turn(uint32_t pair, float2 partners, uint32_t cosines,
                                         uint32_t sines) {
  const float2 x = unpack<bf16>(pair), cos = unpack<bf16>(cosines), sin = unpack<bf16>(sines);
  return pack<bf16>(fmaf(x.x, cos.x, partners.x * sin.x), fmaf(x.y, cos.y, partners.y * sin.y));
}

// Where 2i is paired with 2i + 1.
__device__ __forceinline__ float2 partners_within(uint32_t pair) {
  const float2 x = unpack<bf16>(pair);
  return {-x.y, x.x};
}

// Where i is paired with i + rope / 2, for the first half if `is_first`.
__device__ __forceinline__ float2 partners_across(uint32_t other_pair, bool is_first) {
  const float2 x = unpack<bf16>(other_pair);
  return is_first ? float2{-x.x, -x.y} : x;
}

// The larger magnitudes of two pairs, with any sign. NaN is the largest.
__device__ __forceinline__ uint32_t larger(uint32_t one, uint32_t other) {
  asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(one) : "r"(other));
  return one;
}

// The bits of a pair's larger magnitude as fp32, which order as the magnitudes do.
__device__ __forceinline__ uint32_t peak_of(uint32_t pair) {
  return larger(pair, pair << 16) & 0x7fff0000u;
}

// What turns a row into int8 codes, and its fp16 scale.
struct Quantiser {
  float gain;
  uint16_t scale;

  __device__ explicit Quantiser(uint32_t peak) {
    constexpr float kLargestCode = 127, kLargestScale = 65504;
    gain = __fdiv_rn(kLargestCode, __uint_as_float(peak));
    const float inverse = __frcp_rn(gain);
    scale = pack<fp16>(inverse > kLargestScale ? kLargestScale : inverse, 0);
    if (gain == INFINITY) gain = 0;
  }
};

// The four codes of two pairs, rounded half to even. NaN becomes 0.
__device__ __forceinline__ uint32_t codes_of(uint32_t low, uint32_t high, float gain) {
  uint32_t codes = 0;
  const auto shift_in = [&](float2 values) {
    asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, %0;"
        : "+r"(codes)
        : "r"(__float2int_rn(values.y * gain)), "r"(__float2int_rn(values.x * gain)));
  };
  shift_in(unpack<bf16>(high));
  shift_in(unpack<bf16>(low));
  return codes;
}

}  // namespace tilewright::indexer
