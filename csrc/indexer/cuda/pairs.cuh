// The arithmetic that queries and keys share. A pair is two neighbouring bf16 values.
#pragma once

#include "csrc/common/cuda/numeric.cuh"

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

// Turns a row into int8 codes and an fp16 scale.
class Quantiser {
 public:
  __device__ explicit Quantiser(uint32_t peak) { gain_ = __fdiv_rn(127, __uint_as_float(peak)); }

  __device__ Quantiser of_lane(int lane) const {
    Quantiser other = *this;
    other.gain_ = __shfl_sync(kAllLanes, gain_, lane);
    return other;
  }

  // The four codes of two pairs.
  __device__ uint32_t codes(uint32_t low, uint32_t high) const {
    return gain_ > 0 && gain_ < INFINITY ? __byte_perm(codes(low), codes(high), 0x5410) : 0;
  }

  __device__ uint16_t scale() const {
    constexpr float kLargest = 65504;
    const float scale = __frcp_rn(gain_);
    return __half_as_ushort(__float2half_rn(scale > kLargest ? kLargest : scale));
  }

 private:
  __device__ uint32_t codes(uint32_t pair) const {
    const float2 x = unpack<bf16>(pair);
    return __byte_perm(code(x.x), code(x.y), 0x40);
  }

  // The sum rounds half to even, and leaves the code in the low byte, faster than a conversion.
  __device__ uint32_t code(float value) const {
    return __float_as_uint(__fadd_rn(__fmul_rn(value, gain_), 0x1.8p23f));
  }

  float gain_;
};

}  // namespace tilewright::indexer
