// The result of wgmma, in a warpgroup's registers.
#pragma once

#include "csrc/common/cuda/ptx/mma.cuh"

namespace tilewright {

// Keeps the compiler from moving what writes or reads a value across this point.
__device__ __forceinline__ void fence_operand(float& value) {
  asm volatile("" : "+f"(value)::"memory");
}
__device__ __forceinline__ void fence_operand(int& value) {
  asm volatile("" : "+r"(value)::"memory");
}

// A 64 x `kColumns` matrix. Warp w holds rows 16w to 16w + 15. Its lane 4g + t holds, in values 4j
// to 4j + 3, columns 8j + 2t and 8j + 2t + 1: first of row g, then of row g + 8.
template <int kColumns, class Acc = float>
struct Accumulator {
  static constexpr int kValues = kColumns / 2;

  Acc values[kValues];

  __device__ Acc& operator[](int i) { return values[i]; }
  __device__ Acc operator[](int i) const { return values[i]; }

  // Pair `i` of the warp's 16 x 16 block `block`, in the order of a `Fragment`.
  __device__ Acc* pair(int block, int i) { return values + 8 * block + 2 * i; }
  __device__ const Acc* pair(int block, int i) const { return values + 8 * block + 2 * i; }

  __device__ void operator+=(const Accumulator& other) {
    unrolled<kValues>([&](int i) { values[i] += other[i]; });
  }

  // Keeps accesses to the first `kWidth` columns from moving across the start or the end of an MMA.
  template <int kWidth = kColumns>
  __device__ void fence_operand() {
    unrolled<kWidth / 2>([&](int i) { tilewright::fence_operand(values[i]); });
  }
};

// The warp's 16 x 16 block `block`, in 16 bits.
template <class T, int kColumns>
__device__ __forceinline__ Fragment rounded(const Accumulator<kColumns>& acc, int block) {
  Fragment fragment;
#pragma unroll
  for (int i = 0; i < 4; ++i)
    fragment.pairs[i] = pack<T>(acc.pair(block, i)[0], acc.pair(block, i)[1]);
  return fragment;
}

}  // namespace tilewright
