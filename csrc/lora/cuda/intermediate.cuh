// The form in which the intermediate meets B: the precision of the weights, and the range of fp32.
//
// For bf16 that is bf16 itself. For fp16 it is tf32, which has the same ten bits of fraction and
// takes four bytes. B widens to tf32 exactly, so the expand runs on tf32 MMAs.
#pragma once

#include "csrc/common/cuda/ptx/math.cuh"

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
__device__ __forceinline__ void mma_tf32(float* acc, float4 upper, float4 lower,
                                         const uint32_t* b) {
  const auto mma_k8 = [&](float2 upper, float2 lower, float2 b) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])
        : "r"(__float_as_uint(upper.x)), "r"(__float_as_uint(lower.x)),
          "r"(__float_as_uint(upper.y)), "r"(__float_as_uint(lower.y)), "r"(__float_as_uint(b.x)),
          "r"(__float_as_uint(b.y)));
  };
  mma_k8({upper.x, upper.y}, {lower.x, lower.y}, unpack<fp16>(b[0]));
  mma_k8({upper.z, upper.w}, {lower.z, lower.w}, unpack<fp16>(b[1]));
}

}  // namespace tilewright::lora
