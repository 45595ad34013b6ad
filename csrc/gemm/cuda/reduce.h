// The second half of a parallel split: adds the parts in order, and runs the epilogue.
#pragma once

#include "csrc/common/cuda/gemm/problem.h"
#include "csrc/common/cuda/host/launch.h"

namespace tilewright::gemm {

struct Reduction {
  Problem problem;
  const void* partials;  // [parts, batches, m, n], compact
  int parts;             // 0 if K is
};

Kernel<Reduction> reduction_kernel(const Problem& problem, Type acc);

}  // namespace tilewright::gemm
