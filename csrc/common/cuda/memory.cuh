// Global memory: vector and strided accesses to 16-bit values, indices, and prefetches.
#pragma once

#include <cstdint>

#include "csrc/common/cuda/numeric.cuh"

namespace tilewright {

// The loads are volatile so that none moves above `wait_for_predecessor`, and so that a batch of
// them is issued in the order written, ahead of its first use.

// Whether other warps of the block will read the same bytes, which makes them worth room in the L1.
enum class Reuse { kNone, kByBlock };

// Loads one aligned vector, or gives zeros if not `wanted`.
template <int kCount, Reuse kReuse = Reuse::kNone>
__device__ __forceinline__ Packed<kCount> load_vector(const void* source, bool wanted = true) {
  static_assert(kCount == 8 || (kCount == 4 && kReuse == Reuse::kNone));
  Packed<kCount> values = {};
  uint32_t* v = values.pairs;
  if (!wanted) return values;
  if constexpr (kCount == 4) {
    asm volatile("ld.global.L1::no_allocate.L2::128B.v2.b32 {%0, %1}, [%2];"
                 : "=r"(v[0]), "=r"(v[1])
                 : "l"(source));
  } else if constexpr (kReuse == Reuse::kNone) {
    asm volatile("ld.global.L1::no_allocate.L2::128B.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v[0]), "=r"(v[1]), "=r"(v[2]), "=r"(v[3])
                 : "l"(source));
  } else {
    asm volatile("ld.global.L2::128B.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v[0]), "=r"(v[1]), "=r"(v[2]), "=r"(v[3])
                 : "l"(source));
  }
  return values;
}

__device__ __forceinline__ void store_vector(void* target, const Packed<8>& values,
                                             bool wanted = true) {
  const uint32_t* v = values.pairs;
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %5, 0; @p st.global.v4.b32 [%0], {%1, %2, %3, %4}; }" ::"l"(
          target),
      "r"(v[0]), "r"(v[1]), "r"(v[2]), "r"(v[3]), "r"(int{wanted}));
}

// Loads the first `count` values one by one, at any stride and alignment. The rest are zeros.
template <int kCount>
__device__ __forceinline__ Packed<kCount> load_strided(const uint16_t* source, int64_t stride,
                                                       int count) {
  Packed<kCount> values = {};
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const uint32_t value = i < count ? source[i * stride] : 0;
    values.pairs[i / 2] |= value << (i % 2 * 16);
  }
  return values;
}

template <int kCount>
__device__ __forceinline__ void store_strided(uint16_t* target, int64_t stride, int count,
                                              const Packed<kCount>& values) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (i < count) target[i * stride] = values.pairs[i / 2] >> (i % 2 * 16);
  }
}

// Entry `at` of an array of int32 or int64.
__device__ __forceinline__ int64_t read_index(const void* indices, int64_t at, bool is_int64) {
  return is_int64 ? __ldcg(static_cast<const int64_t*>(indices) + at)
                  : __ldcg(static_cast<const int*>(indices) + at);
}

// The L2 is coherent, so this is safe even while an earlier kernel still writes the line.
__device__ __forceinline__ void prefetch_line(const void* source) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(source));
}

}  // namespace tilewright
