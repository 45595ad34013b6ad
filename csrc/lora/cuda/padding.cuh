// The last launch of a lone shrink: zeros in `hidden` for the tokens that lie in no tile. Those are
// the base model's, and in a replay those past the plan's. A warp takes a token.
#pragma once

#include "csrc/common/cuda/ptx/pdl.cuh"
#include "csrc/lora/cuda/operands.cuh"

namespace tilewright::lora::padding {

constexpr int kWarps = 16;

template <class T>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    clear_kernel(const __grid_constant__ Params p) {
  pdl_launch_dependents();
  const int token = blockIdx.x * kWarps + warp_index();
  const bool is_padding = token < p.tokens && !Plan(p).has_adapter(token);
  pdl_wait();
  if (!is_padding) return;
  for (int i = lane_index(); i < p.slice_count * p.rank; i += kWarpSize)
    write_hidden<T>(p, token, i / p.rank, i % p.rank, 0.0f);
}

template <class T>
Kernel<Params> select(const Params& p) {
  return {clear_kernel<T>, {ceil_div(p.tokens, kWarps), kWarps * kWarpSize}};
}

}  // namespace tilewright::lora::padding
