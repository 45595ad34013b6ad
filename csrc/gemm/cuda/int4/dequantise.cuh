// From a record's codes to an MMA's register operand. These instructions bound the speed of a small
// batch, so none converts: a code is read where it lies, as the low bits of a float. In bf16 that
// is a subnormal number, and in fp16 it is added to 1024. Each weight is rounded once.
//
// A dequantiser holds one group's constants for the thread's two columns of a slab. The first has
// the low nibble of each byte, and the second the high one, which reads as 16 times its code.
#pragma once

#include "csrc/common/cuda/ptx/ld_st.cuh"
#include "csrc/common/cuda/ptx/mma.cuh"
#include "csrc/gemm/cuda/int4/problem.h"

namespace tilewright::gemm::w4 {

template <class T>
using Pair = std::conditional_t<std::is_same_v<T, bf16>, __nv_bfloat162, __half2>;

template <class T>
constexpr uint32_t kBases = std::is_same_v<T, bf16> ? 0 : 0x64006400;

template <class T>
__device__ __forceinline__ Pair<T> as_pair(uint32_t bits) {
  return reinterpret_cast<const Pair<T>&>(bits);
}

// Two bf16 powers of two.
__device__ __forceinline__ Pair<bf16> powers(int first, int second) {
  return as_pair<bf16>((127 + first) << 7 | (127 + second) << 23);
}

// `weigh(codes, own)` makes two weights of one column. `own(pair)` has that column's value twice.
template <class T, class Weigh>
__device__ __forceinline__ Fragment fragment_of(uint32_t word, Weigh weigh) {
  Fragment fragment;
  unrolled<4>([&](int i) {
    uint32_t codes;  // (word & mask) | bases, of which the compiler would make two instructions
    asm("lop3.b32 %0, %1, %2, %3, 0xea;"
        : "=r"(codes)
        : "r"(word >> i / 2 * 8), "r"(0x000f000f << i % 2 * 4), "n"(kBases<T>));
    const auto own = [&](Pair<T> two) {
      return i % 2 ? Pair<T>(two.y, two.y) : Pair<T>(two.x, two.x);
    };
    const Pair<T> weights = weigh(as_pair<T>(codes), own);
    memcpy(&fragment.pairs[i], &weights, sizeof(weights));
  });
  return fragment;
}

// Of the thread's columns, among a record's scales and zeros.
__device__ __forceinline__ int place_in(int group) {
  return group * kSlabColumns + thread_in_group() / 4 * 2;
}

template <class T>
__device__ __forceinline__ Pair<T> read_scales(uint32_t record, int group) {
  uint32_t scales;
  asm volatile("ld.shared.b32 %0, [%1];"
               : "=r"(scales)
               : "r"(record + kCodeBytes + 2 * place_in(group))
               : "memory");
  return as_pair<T>(scales);
}

// An exact difference from the zero point, and then the product with the scale.
template <class T>
class Dequantiser {
  static constexpr bool kIsBf16 = std::is_same_v<T, bf16>;

 public:
  // By which sums must be multiplied. No bf16 is large enough to bring a subnormal code to 1.
  static constexpr float kShortfall = kIsBf16 ? 0x1p6f : 1;

  __device__ __forceinline__ void read(uint32_t record, const Layout& layout, int group) {
    uint32_t zeros = 0x0808;
    if (layout.has_zeros)
      asm volatile("ld.shared.u16 %0, [%1];"
                   : "=r"(zeros)
                   : "r"(record + layout.zeros_at() + place_in(group))
                   : "memory");
    zeros_ = __hmul2(as_pair<T>((zeros * 0x1001 & 0x00f0000f) | kBases<T>), units());
    scales_ = read_scales<T>(record, group);
  }

  __device__ __forceinline__ Fragment operator()(uint32_t word) const {
    return fragment_of<T>(word, [&](Pair<T> codes, auto own) {
      return __hmul2(__hfma2(codes, own(units()), __hneg2(own(zeros_))), own(scales_));
    });
  }

 private:
  __device__ static Pair<T> units() {
    if constexpr (kIsBf16)
      return powers(127, 123);
    else
      return as_pair<T>(0x2c003c00);  // 1 and 1 / 16
  }

  Pair<T> zeros_, scales_;
};

// With no zero points, in one instruction, as 8 times a scale is exact. It needs bf16's range.
class SymmetricDequantiser {
 public:
  static constexpr float kShortfall = 0x1p32f;

  __device__ __forceinline__ void read(uint32_t record, const Layout&, int group) {
    const Pair<bf16> scales = read_scales<bf16>(record, group);
    slopes_ = __hmul2(scales, powers(133 - 32, 129 - 32));
    eights_ = __hmul2(scales, powers(3 - 32, 3 - 32));
  }

  __device__ __forceinline__ Fragment operator()(uint32_t word) const {
    return fragment_of<bf16>(word, [&](Pair<bf16> codes, auto own) {
      return __hfma2(codes, own(slopes_), __hneg2(own(eights_)));
    });
  }

 private:
  Pair<bf16> slopes_, eights_;
};

}  // namespace tilewright::gemm::w4
