// The arithmetic that differs between the formats. `T` is the type of `q_norm`.
#pragma once

#include "csrc/common/cuda/ptx/ld_st.cuh"
#include "csrc/indexer/cuda/prolog/params.h"

namespace tilewright::indexer {

template <class T>
constexpr bool kIsInt8 = std::is_same_v<T, int8_t>;

// What the tensor cores add its products in.
template <class T>
using Sum = std::conditional_t<kIsInt8<T>, int, float>;

__device__ __forceinline__ void round_to_bf16(float* pair) {
  const float2 rounded = unpack<bf16>(pack<bf16>(pair[0], pair[1]));
  pair[0] = rounded.x, pair[1] = rounded.y;
}

__device__ __forceinline__ float as_bf16(float value) {
  return unpack<bf16>(pack<bf16>(value, 0)).x;
}

// The larger magnitude. NaN is the largest.
__device__ __forceinline__ float larger(float one, float other) {
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(one) : "f"(fabsf(one)), "f"(fabsf(other)));
  return one;
}

// A head weight from its sum. In fp8 it is yet to be multiplied by its query's scale.
__device__ __forceinline__ float head_weight(const FinishParams& p, float sum) {
  return as_bf16(sum) * p.head_weight_factor;
}

// What turns a row into e4m3 codes, and its fp32 scale.
template <class T>
struct Quantiser {
  using Scale = float;

  float gain;
  Scale scale;

  __device__ Quantiser(const FinishParams& p, float peak) {
    constexpr float kLargestCode = 448, kLeastPeak = 1e-4f;
    scale = __fdiv_rn(larger(peak, kLeastPeak), kLargestCode);
    if (p.power_of_two && !isnan(scale)) {
      scale = __uint_as_float((__float_as_uint(scale) + 0x7fffff) & 0x7f800000);
    }
    gain = __frcp_rn(scale);
  }

  // Those of two pairs.
  __device__ static uint32_t codes(const float* low, const float* high, float gain) {
    const auto two = [&](const float* pair) -> uint32_t {
      return __nv_cvt_float2_to_fp8x2({pair[0] * gain, pair[1] * gain}, __NV_SATFINITE, __NV_E4M3);
    };
    return __byte_perm(two(low), two(high), 0x5410);
  }
};

// The same for int8 codes and an fp16 scale.
template <>
struct Quantiser<int8_t> {
  using Scale = uint16_t;

  float gain;
  Scale scale;

  __device__ Quantiser(const FinishParams&, float peak) {
    constexpr float kLargestCode = 127, kLargestScale = 65504;
    gain = __fdiv_rn(kLargestCode, peak);
    const float inverse = __frcp_rn(gain);
    scale = pack<fp16>(inverse > kLargestScale ? kLargestScale : inverse, 0);
    if (gain == INFINITY) gain = 0;
  }

  // A row that is not finite gets zeros.
  __device__ static uint32_t codes(const float* low, const float* high, float gain) {
    // Adding it rounds half to even and leaves the code in the low bits, faster than a conversion.
    constexpr float kRounder = 1.5f * (1 << 23);
    const auto one = [&](float x) { return __float_as_uint(__fmul_rn(x, gain) + kRounder); };
    const auto two = [&](const float* pair) {
      return __byte_perm(one(pair[0]), one(pair[1]), 0x40);
    };
    return gain > 0 ? __byte_perm(two(low), two(high), 0x5410) : 0;
  }
};

}  // namespace tilewright::indexer
