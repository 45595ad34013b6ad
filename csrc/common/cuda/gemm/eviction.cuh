// Weights that a GEMM reads just once would push all else out of the L2, such as the activations
// and the code of the kernels around it. So the L2 is to evict them first.
#pragma once

#include "csrc/common/cuda/gemm/problem.h"
#include "csrc/common/cuda/ptx/tma.cuh"

namespace tilewright::gemm {

// For the loads of a or of b, by blocks whose tiles have so many `rows` and `columns`.
__device__ __forceinline__ uint64_t eviction_policy(const Problem& p, bool of_a, int rows,
                                                    int columns) {
  const bool of_weights = of_a == p.is_transposed;
  const bool is_read_once = p.batches == 1 && (of_a ? p.n <= columns : p.m <= rows);
  return of_weights && is_read_once ? evict_first() : evict_unchanged();
}

}  // namespace tilewright::gemm
