// A gated activation: a row holds its gates and then as many values, and gives their products.
#pragma once

#include <algorithm>

#include "csrc/common/cuda/host/launch.h"
#include "csrc/common/cuda/tensor_view.h"

namespace tilewright::gemm {

enum class Gate { kSilu, kGelu, kGeluTanh, kNone };

struct Gating {
  TensorView<const uint16_t> x;
  TensorView<uint16_t> out;
  TensorView<> live_rows;
  int rows, vectors_in_row;  // of 8 values of `out`
  Gate gate;
};

// The blocks of a kernel that loops over its live rows. Each block that finds none costs time.
inline int looping_blocks(int needed) { return std::min(needed, 8192); }

Kernel<Gating> gating_kernel(const Gating& p, bool is_bf16);

}  // namespace tilewright::gemm
