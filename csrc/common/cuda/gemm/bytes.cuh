// The 8-bit types of a result. All travel as plain bytes, so that the epilogue has one copy of its
// stores for the four of them.
#pragma once

#include "csrc/common/cuda/gemm/problem.h"
#include "csrc/common/cuda/ptx/math.cuh"

namespace tilewright::gemm {

__device__ __forceinline__ bool is_byte(Type type) {
  return type >= Type::kE4m3 && type <= Type::kU8;
}

// Calls `visit` with a function that rounds a float to the nearest finite value of `type`, with
// ties to even, and returns that in its low byte. NaN stays NaN, or becomes the integer 0.
template <class Visit>
__device__ __forceinline__ void with_byte_rounding(Type type, Visit visit) {
  if (type == Type::kE4m3) return visit([](float x) { return e4m3(x).__x; });
  if (type == Type::kE5m2) return visit([](float x) { return e5m2(x).__x; });
  const int lowest = type == Type::kI8 ? -128 : 0;
  visit([=](float x) { return min(max(__float2int_rn(x), lowest), lowest + 255); });
}

}  // namespace tilewright::gemm
