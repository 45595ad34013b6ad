// CUTLASS's types, by the names that cuda/kernels.py writes.
#pragma once

#include <cutlass/layout/matrix.h>
#include <cutlass/numeric_types.h>

#include <type_traits>

namespace tilewright::gemm {

namespace element {
using f64 = double;
using f32 = float;
using bf16 = cutlass::bfloat16_t;
using f16 = cutlass::half_t;
using e4m3 = cutlass::float_e4m3_t;
using e5m2 = cutlass::float_e5m2_t;
using i8 = int8_t;
using u8 = uint8_t;
using i32 = int32_t;
}  // namespace element

template <class T>
constexpr bool kIsFp8 = std::is_same_v<T, element::e4m3> || std::is_same_v<T, element::e5m2>;

// All that tells one kernel from another of its kind. An operand is `kIsKMajor` if it is contiguous
// along K.
template <class AType, bool kAKMajor, class BType, bool kBKMajor, class AccType, int kM, int kN,
          int kK, int kStageCount, int kClusterRows, int kClusterColumns>
struct Description {
  using A = AType;
  using B = BType;
  using Acc = AccType;
  using LayoutA =
      std::conditional_t<kAKMajor, cutlass::layout::RowMajor, cutlass::layout::ColumnMajor>;
  using LayoutB =
      std::conditional_t<kBKMajor, cutlass::layout::ColumnMajor, cutlass::layout::RowMajor>;

  static constexpr bool kAIsKMajor = kAKMajor, kBIsKMajor = kBKMajor;
  static constexpr int kTileM = kM, kTileN = kN, kTileK = kK, kStages = kStageCount;
  static constexpr int kClusterM = kClusterRows, kClusterN = kClusterColumns;
  static constexpr int kAlignA = 16 / sizeof(A), kAlignB = 16 / sizeof(B);
};

}  // namespace tilewright::gemm
