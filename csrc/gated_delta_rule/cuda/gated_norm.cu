// The delta net's gated norm, in place, where the rule's kernel has not done it.
#include "csrc/common/cuda/ptx/pdl.cuh"
#include "csrc/gated_delta_rule/cuda/prefill/gated_norm.cuh"

namespace tilewright::gated_delta_rule {
namespace {

using prefill::GatedNorm;

constexpr int kRows = 32;

// The last tokens go first, since the rule has just left them in the L2.
__global__ void __launch_bounds__(kWarpgroupSize, 7)
    gated_norm(const __grid_constant__ NetParams p) {
  __shared__ GatedNorm::Weights weights[kDim / 8];
  pdl_launch_dependents();
  const int token = (gridDim.x - 1 - blockIdx.x) / p.heads * kRows;
  const prefill::OutputRows rows = {token, int(blockIdx.x % p.heads), min(p.tokens - token, kRows)};
  pdl_wait();
  const GatedNorm norm(p, weights);
  norm.write<kRows, true>(rows, 0, [&](int row, int half) {
    return load_vector<8>(norm.output(rows, row, half), row < rows.tokens);
  });
}

}  // namespace

Kernel<NetParams> gated_norm_kernel(const NetParams& p) {
  return {gated_norm, {int64_t{ceil_div(p.tokens, kRows)} * p.heads, kWarpgroupSize}};
}

}  // namespace tilewright::gated_delta_rule
