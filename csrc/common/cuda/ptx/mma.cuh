// The warp-wide MMA.
#pragma once

#include "csrc/common/cuda/warp.cuh"

namespace tilewright {

// Lane 4g + t of a warp has row g and part t in an MMA.
__device__ __forceinline__ int lane_row(uint32_t thread = threadIdx.x) {
  return thread % kWarpSize / 4;
}
__device__ __forceinline__ int lane_part(uint32_t thread = threadIdx.x) { return thread % 4; }

// A warp's 16 x 16 block, as four 8 x 8 matrices: upper left, lower left, upper right, lower right.
// Lane 4g + t holds values 2t and 2t + 1 of each one's row g.
using Fragment = Packed<8>;

// One 8 x 8 matrix, transposed.
__device__ __forceinline__ uint32_t transpose(uint32_t matrix) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(matrix));
  return matrix;
}

// acc[16, 8] += left[16, 16] * right[8, 16]^T.
//
// Lane 4g + t brings four values each of left's rows g (`upper`) and g + 8 (`lower`) and of right's
// row g. They may be any four columns, if all three agree and the four t cover all 16. It holds
// columns 2t and 2t + 1 of `acc`: of row g in acc[0..1], of row g + 8 in acc[2..3].
template <class T>
__device__ __forceinline__ void mma(float (&acc)[4], const uint32_t* upper, const uint32_t* lower,
                                    const uint32_t* right) {
#define TILEWRIGHT_MMA(type)                                                 \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])               \
      : "r"(upper[0]), "r"(lower[0]), "r"(upper[1]), "r"(lower[1]), "r"(right[0]), "r"(right[1]))
  if constexpr (std::is_same_v<T, bf16>) {
    TILEWRIGHT_MMA("bf16");
  } else {
    TILEWRIGHT_MMA("f16");
  }
#undef TILEWRIGHT_MMA
}

// acc[16, 8] += left * right[16, 8], where `top` and `bottom` are the halves of right, transposed.
template <class T>
__device__ __forceinline__ void mma(float (&acc)[4], const Fragment& left, uint32_t top,
                                    uint32_t bottom) {
  const uint32_t* l = left.pairs;
  const uint32_t upper[] = {l[0], l[2]}, lower[] = {l[1], l[3]}, right[] = {top, bottom};
  mma<T>(acc, upper, lower, right);
}

// acc[16, 8] += left[16, 8] * right[8, 8]. Lane 4g + t brings two terms: of left's rows g and g + 8
// in turn, and of right's column g.
__device__ __forceinline__ void mma_tf32(float* acc, const float (&left)[4],
                                         const float (&right)[2]) {
  const auto bits = [](float x) { return __float_as_uint(x); };
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])
      : "r"(bits(left[0])), "r"(bits(left[1])), "r"(bits(left[2])), "r"(bits(left[3])),
        "r"(bits(right[0])), "r"(bits(right[1])));
}

}  // namespace tilewright
