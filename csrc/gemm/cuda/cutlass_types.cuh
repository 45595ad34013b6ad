// A kernel's description in CUTLASS's types.
#pragma once

#include <cutlass/layout/matrix.h>
#include <cutlass/numeric_types.h>

#include "csrc/common/cuda/gemm/types.cuh"

namespace tilewright::gemm {

// Only their types count.
template <class T>
T in_cutlass(T);
cutlass::bfloat16_t in_cutlass(bf16);
cutlass::half_t in_cutlass(fp16);
cutlass::float_e4m3_t in_cutlass(e4m3);
cutlass::float_e5m2_t in_cutlass(e5m2);

template <class D>
struct ForCutlass : D {
  using A = decltype(in_cutlass(typename D::A{}));
  using B = decltype(in_cutlass(typename D::B{}));
  using Acc = decltype(in_cutlass(typename D::Acc{}));
  using LayoutA =
      std::conditional_t<D::kAIsKMajor, cutlass::layout::RowMajor, cutlass::layout::ColumnMajor>;
  using LayoutB =
      std::conditional_t<D::kBIsKMajor, cutlass::layout::ColumnMajor, cutlass::layout::RowMajor>;

  static constexpr int kAlignA = 16 / sizeof(A), kAlignB = 16 / sizeof(B);
};

}  // namespace tilewright::gemm
