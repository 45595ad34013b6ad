// The form in which the intermediate meets B: the precision of the weights, and the range of fp32.
//
// For bf16 that is bf16 itself. For fp16 it is tf32, which has the same ten bits of fraction and
// takes four bytes. B widens to tf32 exactly, so the expand runs on tf32 MMAs.
#pragma once

#include "csrc/common/cuda/ptx/mma.cuh"

namespace tilewright::lora {

template <class T>
constexpr bool kExpandsInTf32 = std::is_same_v<T, fp16>;

template <class T>
using Intermediate = std::conditional_t<kExpandsInTf32<T>, float, T>;

// To nearest, ties to even. The tensor cores would truncate.
__device__ __forceinline__ float round_to_tf32(float value) {
  uint32_t bits;
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  return __uint_as_float(bits);
}

// Four ranks, rounded.
template <class T>
__device__ __forceinline__ auto to_intermediate(const float (&values)[4]) {
  if constexpr (kExpandsInTf32<T>) {
    return float4{round_to_tf32(values[0]), round_to_tf32(values[1]), round_to_tf32(values[2]),
                  round_to_tf32(values[3])};
  } else {
    return uint2{pack<T>(values[0], values[1]), pack<T>(values[2], values[3])};
  }
}

template <class T>
using IntermediateQuad = std::conditional_t<kExpandsInTf32<T>, float4, uint2>;

// acc[16, 8] += hidden[16, 16] * b[8, 16]^T, with the operands dealt to the lanes as for `mma`. It
// takes two m16n8k8 MMAs: of each lane's first two ranks, and then of its other two.
__device__ __forceinline__ void expand_in_tf32(float* acc, float4 upper, float4 lower,
                                               const uint32_t* b) {
  const float2 first = unpack<fp16>(b[0]), second = unpack<fp16>(b[1]);
  mma_tf32(acc, {upper.x, lower.x, upper.y, lower.y}, {first.x, first.y});
  mma_tf32(acc, {upper.z, lower.z, upper.w, lower.w}, {second.x, second.y});
}

}  // namespace tilewright::lora
