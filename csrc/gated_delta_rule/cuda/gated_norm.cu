// The delta net's gated norm, in place, where the rule's kernel has not done it.
#include "csrc/common/cuda/ptx/pdl.cuh"
#include "csrc/gated_delta_rule/cuda/prefill/gated_norm.cuh"
#include "csrc/gated_delta_rule/cuda/prefill/net_sequence.cuh"

namespace tilewright::gated_delta_rule {
namespace {

// The last chunks go first, since the rule has just left them in the L2.
__global__ void __launch_bounds__(kWarpgroupSize, 4)
    gated_norm(const __grid_constant__ NetParams p) {
  pdl_launch_dependents();
  pdl_wait();
  const prefill::PlannedChunk chunk(p, p.chunks - 1 - blockIdx.x / p.heads);
  const prefill::OutputRows rows = {chunk.begin, int(blockIdx.x % p.heads),
                                    chunk.end - chunk.begin};
  __shared__ prefill::GatedNorm::Weights weights[kDim / 8];
  const prefill::GatedNorm norm(p, weights);
  if (rows.tokens <= 0) return;
  norm.write<kChunk>(rows, 0, [&](int row, int half) {
    return load_vector<8>(norm.output(rows, row, half), row < rows.tokens);
  });
}

}  // namespace

Kernel<NetParams> gated_norm_kernel(const NetParams& p) {
  return {gated_norm, {int64_t{p.chunks} * p.heads, kWarpgroupSize}};
}

}  // namespace tilewright::gated_delta_rule
