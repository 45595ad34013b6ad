// The element types, and 16-bit floats packed two to a register.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cstdint>
#include <type_traits>

#include "csrc/common/cuda/integers.h"

namespace tilewright {

using bf16 = __nv_bfloat16;
using fp16 = __half;
using e4m3 = __nv_fp8_e4m3;
using e5m2 = __nv_fp8_e5m2;

template <class T>
constexpr bool kIsFp8 = std::is_same_v<T, e4m3> || std::is_same_v<T, e5m2>;

constexpr int kWarpSize = 32;
constexpr unsigned kAllLanes = 0xffffffffu;

// Calls `visit(i)` for each i below `kCount`, unrolled.
template <int kCount, class Visit>
__device__ __forceinline__ void unrolled(Visit visit) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) visit(i);
}

// Flushes denormals, which spares five instructions.
__device__ __forceinline__ float exp2_fast(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ float rsqrt_fast(float x) {
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// One instruction, with a relative error of at most 2^-11.
__device__ __forceinline__ float tanh_fast(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ float reciprocal_fast(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Keeps the compiler from holding all that follows from `value` in registers for the whole
// kernel, where it would spill.
__device__ __forceinline__ int unhoisted(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

// `kCount` consecutive 16-bit values.
template <int kCount>
struct alignas(kCount < 8 ? 2 * kCount : 16) Packed {
  uint32_t pairs[kCount / 2];
};

template <class T>
__device__ __forceinline__ uint32_t pack(float low, float high) {
  uint32_t pair;
  if constexpr (std::is_same_v<T, bf16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

template <class T>
__device__ __forceinline__ float2 unpack(uint32_t pair) {
  if constexpr (std::is_same_v<T, bf16>) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)};
  } else {
    return __half22float2(reinterpret_cast<const __half2&>(pair));
  }
}

// To two sums, which halves the chain of additions.
template <class T>
__device__ __forceinline__ void add_squares(float& even, float& odd, const Packed<8>& values) {
#pragma unroll
  for (const uint32_t pair : values.pairs) {
    const float2 x = unpack<T>(pair);
    even = fmaf(x.x, x.x, even), odd = fmaf(x.y, x.y, odd);
  }
}

}  // namespace tilewright
