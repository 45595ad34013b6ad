// From a record's codes to wgmma's register operand.
//
// A code that is set into the lowest bits of 128 in bf16, or of 1024 in fp16, adds itself to that
// number. So does a zero point. Their difference is exact, and only the product with the scale
// rounds.
#pragma once

#include "csrc/common/cuda/ptx/ld_st.cuh"
#include "csrc/common/cuda/ptx/mma.cuh"
#include "csrc/gemm/cuda/int4/problem.h"

namespace tilewright::gemm::w4 {

// One group's scales and zero points, for the two columns of a slab that a thread has.
template <class T>
class Dequantiser {
  static constexpr bool kIsBf16 = std::is_same_v<T, bf16>;
  static constexpr uint32_t kBases = kIsBf16 ? 0x43004300 : 0x64006400;
  using Pair = std::conditional_t<kIsBf16, __nv_bfloat162, __half2>;

 public:
  __device__ __forceinline__ void read(uint32_t record, const Layout& layout, int group) {
    const int place = group * kSlabColumns + thread_in_group() / 4 * 2;
    uint32_t scales, zeros = 0x0808;
    asm volatile("ld.shared.b32 %0, [%1];" : "=r"(scales) : "r"(record + kCodeBytes + 2 * place));
    if (layout.has_zeros)
      asm volatile("ld.shared.u16 %0, [%1];"
                   : "=r"(zeros)
                   : "r"(record + layout.zeros_at() + place));
    scales_ = as_pair(scales), zeros_ = as_pair(__byte_perm(zeros, kBases, 0x5150));
  }

  // Pair i of the fragment is nibbles i and i + 4 of the word.
  __device__ __forceinline__ Fragment operator()(uint32_t word) const {
    Fragment fragment;
    unrolled<4>([&](int i) {
      uint32_t codes;  // (word & mask) | bases, of which the compiler would make two instructions
      asm("lop3.b32 %0, %1, 0x000f000f, %2, 0xea;" : "=r"(codes) : "r"(word >> 4 * i), "n"(kBases));
      const Pair weights =
          __hmul2(__hsub2(as_pair(codes), twice(zeros_, i % 2)), twice(scales_, i % 2));
      memcpy(&fragment.pairs[i], &weights, sizeof(weights));
    });
    return fragment;
  }

 private:
  __device__ static Pair as_pair(uint32_t bits) { return reinterpret_cast<const Pair&>(bits); }
  __device__ static Pair twice(Pair pair, bool high) {
    return high ? Pair(pair.y, pair.y) : Pair(pair.x, pair.x);
  }

  Pair scales_, zeros_;
};

}  // namespace tilewright::gemm::w4
