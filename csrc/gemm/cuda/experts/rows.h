// Quantisation with the options for experts. It needs groups of 128, in vectors.
#pragma once

#include "csrc/gemm/cuda/experts/gate.h"
#include "csrc/gemm/cuda/experts/routing.h"
#include "csrc/gemm/cuda/quantize.h"

namespace tilewright::gemm {

// With a scatter and no `scales`, rows are copied as they are, and `codes` has 16-bit values.
struct ExpertRows : Quantization {
  Gate gate;
  TensorView<> live_rows, scatter;  // the latter is [rows, copies], and names rows of `codes`
  bool has_scatter;
  int rows, copies, code_rows;
};

Kernel<ExpertRows> rows_kernel(const ExpertRows& q, bool is_bf16);

// A sort, and the tokens' rows: in place, or with the sort's places for their scatter.
struct Dispatch {
  Sorting sorting;
  ExpertRows rows;
};

// Both in one launch, for up to `kFewPairs`, and rows that stay in place.
Kernel<Dispatch> dispatch_kernel(const Dispatch& p, bool is_bf16);

}  // namespace tilewright::gemm
