// What the RMS norm's kernel is told.
#pragma once

#include "csrc/common/cuda/host/launch.h"
#include "csrc/common/cuda/tensor_view.h"

namespace tilewright::qknorm_rope {

struct NormParams {
  TensorView<uint16_t> x, weight, residual, out;
  int width;
  float inverse_width, eps, weight_offset;
};

// If `vectorised`, all rows are contiguous, and start and end on 16 bytes.
Kernel<NormParams> rms_norm_kernel(int64_t rows, int width, bool is_bf16, bool vectorised);

}  // namespace tilewright::qknorm_rope
