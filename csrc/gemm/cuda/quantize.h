// Quantises 16-bit rows to e4m3, with a scale for each group of neighbours.
#pragma once

#include "csrc/common/cuda/host/launch.h"
#include "csrc/common/cuda/tensor_view.h"

namespace tilewright::gemm {

struct Quantization {
  TensorView<const uint16_t> x;
  TensorView<uint8_t> codes;
  TensorView<float> scales;
  int groups, groups_in_row, length;  // the last is of a group
  bool in_vectors;                    // of 8 values, in `x` and in `codes`
  bool power_of_two;
};

Kernel<Quantization> quantization_kernel(const Quantization& q, bool is_bf16);

}  // namespace tilewright::gemm
