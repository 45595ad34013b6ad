// Hopper adds fp8 products in an accumulator of about 14 bits. So the MMAs of at most 128 values of
// K go into a part of their own, from zero, which the CUDA cores then add to the total in fp32.
#pragma once

#include "csrc/common/cuda/ptx/wgmma.cuh"

namespace tilewright::gemm {

struct NoFactors {
  template <class... Place>
  __device__ void read(Place...) {}
};

template <int kColumns>
class Fp8Promotion {
 public:
  // `issue` gets the part, and must overwrite it with its first MMA.
  template <class Issue>
  __device__ __forceinline__ void start(Issue issue) {
    part_.fence_operand();
    warpgroup_arrive();
    issue(part_);
    warpgroup_commit_batch();
  }

  // Once `warpgroup_wait` has seen those MMAs end. `total` is in the order of an `Accumulator`.
  // block_scales.cuh has other `factors`.
  template <class Factors = NoFactors>
  __device__ __forceinline__ void add_to(float* total, const Factors& factors = {}) {
    part_.fence_operand();
    unrolled<kColumns / 2>([&](int i) {
      if constexpr (std::is_same_v<Factors, NoFactors>) {
        total[i] += part_[i];
      } else {
        total[i] = fmaf(part_[i], factors[i], total[i]);
      }
    });
    unrolled<kColumns / 2>([&](int i) { fence_operand(total[i]); });
  }

 private:
  Accumulator<kColumns> part_ = {};
};

}  // namespace tilewright::gemm
