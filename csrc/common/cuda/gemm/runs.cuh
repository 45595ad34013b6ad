// A split of K within one block. It has the bits of a split among blocks, and costs almost nothing
// but a second set of accumulators. So batch-invariant mode can fix one split for any M.
#pragma once

#include "csrc/common/cuda/accumulator.cuh"
#include "csrc/common/cuda/gemm/tile_scheduler.cuh"

namespace tilewright::gemm {

// `multiply(steps)` returns the sums of the next so many steps.
template <int kColumns, class Multiply>
__device__ __forceinline__ void add_runs(Accumulator<kColumns>& total, int runs, Cut cut,
                                         Multiply multiply) {
  unrolled<kColumns / 2>([&](int i) { total[i] = -0.0f; });  // which changes no bit
#pragma unroll 1
  for (int run = 0; run < runs; ++run) total += multiply(cut.least + (run < cut.longer));
}

}  // namespace tilewright::gemm
