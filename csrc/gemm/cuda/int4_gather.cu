// A thread keeps to one column, so that it reads the order once.
#include "csrc/common/cuda/integers.h"
#include "csrc/common/cuda/ptx/pdl.cuh"
#include "csrc/gemm/cuda/int4/problem.h"

namespace tilewright::gemm::w4 {
namespace {

constexpr int kThreads = 256, kRows = 8;  // of a block

__global__ void __launch_bounds__(kThreads) int4_gather(const __grid_constant__ Gather g) {
  const int across = ceil_div(g.k, kThreads);
  const int first_row = blockIdx.x / across * kRows,
            column = blockIdx.x % across * kThreads + threadIdx.x;
  pdl_launch_dependents();
  pdl_wait();
  if (column >= g.k) return;
  const uint32_t source = g.order ? g.order[column] : column;
  const uint16_t* from = static_cast<const uint16_t*>(g.from.data) + source * g.from.column_stride;
  uint16_t* to = static_cast<uint16_t*>(g.to.data) + column;
  uint16_t values[kRows];
#pragma unroll
  for (int i = 0; i < kRows; ++i)
    values[i] = first_row + i < g.m && source < g.k ? from[(first_row + i) * g.from.row_stride] : 0;
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    if (first_row + i < g.m) to[(first_row + i) * g.to.row_stride] = values[i];
  }
}

}  // namespace

Kernel<Gather> gather_kernel(const Gather& g) {
  return {int4_gather, {int64_t{ceil_div(g.m, kRows)} * ceil_div(g.k, kThreads), kThreads}};
}

}  // namespace tilewright::gemm::w4
