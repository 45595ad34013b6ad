// The warp-wide tensor-core product.
#pragma once

#include "csrc/common/cuda/numeric.cuh"

namespace tilewright {

__device__ __forceinline__ int warp_index() { return threadIdx.x / kWarpSize; }

__device__ __forceinline__ int lane_index() { return threadIdx.x % kWarpSize; }

// A value on which all lanes of a warp agree, in a form that shows the compiler so. If all branches
// around a loop are by such values, its addresses stay in the warp's scalar registers.
template <class T>
__device__ __forceinline__ T uniform(T value) {
  static_assert(sizeof(T) % 4 == 0);
  uint32_t words[sizeof(T) / 4];
  memcpy(words, &value, sizeof(T));
#pragma unroll
  for (int i = 0; i < sizeof(T) / 4; ++i) words[i] = __shfl_sync(kAllLanes, words[i], 0);
  memcpy(&value, words, sizeof(T));
  return value;
}

// The sum over this lane and those below it.
template <class T>
__device__ __forceinline__ T running_sum(T value) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const T earlier = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_index() >= distance) value += earlier;
  }
  return value;
}

// Lane 4g + t of a warp has row g and part t in a product.
__device__ __forceinline__ int lane_row() { return threadIdx.x % kWarpSize / 4; }
__device__ __forceinline__ int lane_part() { return threadIdx.x % 4; }

// A warp's 16 x 16 block, as four 8 x 8 matrices: upper left, lower left, upper right, lower right.
// Lane 4g + t holds values 2t and 2t + 1 of each one's row g.
using Fragment = Packed<8>;

// One 8 x 8 matrix, transposed.
__device__ __forceinline__ uint32_t transpose(uint32_t matrix) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(matrix));
  return matrix;
}

// sum[16, 8] += left[16, 16] * right[8, 16]^T.
//
// Lane 4g + t brings four values each of left's rows g (`upper`) and g + 8 (`lower`) and of right's
// row g. They may be any four columns, if all three agree and the four t cover all 16. It holds
// columns 2t and 2t + 1 of the sum: of row g in sum[0..1], of row g + 8 in sum[2..3].
template <class T>
__device__ __forceinline__ void mma(float (&sum)[4], const uint32_t* upper, const uint32_t* lower,
                                    const uint32_t* right) {
#define TILEWRIGHT_MMA(type)                                                 \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])               \
      : "r"(upper[0]), "r"(lower[0]), "r"(upper[1]), "r"(lower[1]), "r"(right[0]), "r"(right[1]))
  if constexpr (std::is_same_v<T, bf16>) {
    TILEWRIGHT_MMA("bf16");
  } else {
    TILEWRIGHT_MMA("f16");
  }
#undef TILEWRIGHT_MMA
}

// sum[16, 8] += left * right[16, 8], where `top` and `bottom` are the halves of right, transposed.
template <class T>
__device__ __forceinline__ void mma(float (&sum)[4], const Fragment& left, uint32_t top,
                                    uint32_t bottom) {
  const uint32_t* l = left.pairs;
  const uint32_t upper[] = {l[0], l[2]}, lower[] = {l[1], l[3]}, right[] = {top, bottom};
  mma<T>(sum, upper, lower, right);
}

}  // namespace tilewright
