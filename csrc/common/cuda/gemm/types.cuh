// A kernel's description, as the GEMM's cuda/kernels.py writes it.
#pragma once

#include "csrc/common/cuda/gemm/tail.cuh"
#include "csrc/common/cuda/ptx/math.cuh"

namespace tilewright::gemm {

namespace element {
using f64 = double;
using f32 = float;
using f16 = fp16;
using i8 = int8_t;
using u8 = uint8_t;
using i32 = int32_t;
using tilewright::bf16, tilewright::e4m3, tilewright::e5m2;
}  // namespace element

// All that tells one kernel from another of its kind.
template <class AType, bool kAKMajor, class BType, bool kBKMajor, class AccType, int kM, int kN,
          int kK, int kStageCount, int kClusterRows, int kClusterColumns>
struct Description {
  using A = AType;
  using B = BType;
  using Acc = AccType;
  using Tail = NoTail;

  static constexpr bool kAIsKMajor = kAKMajor, kBIsKMajor = kBKMajor, kPromotes = kIsFp8<B>;
  static constexpr int kTileM = kM, kTileN = kN, kTileK = kK, kStages = kStageCount;
  static constexpr int kClusterM = kClusterRows, kClusterN = kClusterColumns;
  static constexpr bool kHasBlockScales = false, kAddsRuns = false;
};

// For fp8 in `persistent` and `swap_ab`: see block_scales.cuh.
template <class D>
struct BlockScaled : D {
  static constexpr bool kHasBlockScales = true;
};

// For floats in `persistent`: see runs.cuh.
template <class D>
struct InRuns : D {
  static constexpr bool kAddsRuns = true;
};

// A linear layer in bf16.
template <class TailType, int kM, int kN, int kStages>
struct Bf16WithTail : Description<bf16, true, bf16, true, float, kM, kN, 64, kStages, 1, 1> {
  using Tail = TailType;
};

}  // namespace tilewright::gemm
