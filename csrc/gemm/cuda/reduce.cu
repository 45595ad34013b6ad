// A thread takes two neighbours in a row at a time.
#include <algorithm>

#include "csrc/common/cuda/gemm/epilogue.cuh"
#include "csrc/common/cuda/ptx/pdl.cuh"
#include "csrc/gemm/cuda/reduce.h"

namespace tilewright::gemm {
namespace {

constexpr int kThreads = 256;

template <class Acc>
__global__ void __launch_bounds__(kThreads) reduce(const __grid_constant__ Reduction reduction) {
  const Problem& p = reduction.problem;
  const int64_t rows = int64_t{p.batches} * p.m, pairs_across = ceil_div(p.n, 2);
  pdl_launch_dependents();
  pdl_wait();
  for (int64_t pair = int64_t{blockIdx.x} * kThreads + threadIdx.x; pair < rows * pairs_across;
       pair += int64_t{gridDim.x} * kThreads) {
    const int64_t row = pair / pairs_across;
    const int column = pair % pairs_across * 2, second = column + 1 < p.n;
    const Acc* partial = static_cast<const Acc*>(reduction.partials) + row * p.n + column;
    Acc acc[1][2] = {};
    for (int part = 0; part < reduction.parts; ++part, partial += rows * p.n) {
      acc[0][0] = plus(acc[0][0], partial[0]);
      acc[0][1] = plus(acc[0][1], partial[second]);
    }
    finish(p, Patch<1, 0, 1, 0>{int(row / p.m), int(row % p.m), column}, acc);
  }
}

}  // namespace

Kernel<Reduction> reduction_kernel(const Problem& p, Type acc) {
  constexpr int64_t kMaxBlocks = 1 << 16;
  const int64_t pairs = int64_t{p.batches} * p.m * ceil_div(p.n, 2);
  const auto function = acc == Type::kF64   ? reduce<double>
                        : acc == Type::kI32 ? reduce<int>
                                            : reduce<float>;
  return {function, {std::min((pairs - 1) / kThreads + 1, kMaxBlocks), kThreads}};
}

}  // namespace tilewright::gemm
