// The chunked delta rule, fused: q, k and v are read, o is written, and the rest stays on chip.
//
// A block works through units (unit.cuh) in chunks of 64 tokens, and the other block of its cluster
// takes the other 64 columns of the same units. Three warpgroups form a pipeline (ring.cuh), which
// runs on from one unit into the next:
//
//   loaders    bring q, k, v and the gates, and write o              loader.cuh
//   solver     the triangular system of every second chunk           solver.cuh
//   state      the only part that must go chunk by chunk             state.cuh
//
// Without `kOutputs` it ignores q, and finds the maps of pieces (pieces.cuh).
#pragma once

#include "csrc/gated_delta_rule/cuda/prefill/join.cuh"
#include "csrc/gated_delta_rule/cuda/prefill/loader.cuh"
#include "csrc/gated_delta_rule/cuda/prefill/solver.cuh"
#include "csrc/gated_delta_rule/cuda/prefill/state.cuh"

namespace tilewright::gated_delta_rule::prefill {

constexpr int kThreads = 3 * kWarpgroupSize;

template <class T, bool kOutputs>
__global__ void __launch_bounds__(kThreads, 1)
    prefill_kernel(const __grid_constant__ PrefillParams p) {
  __shared__ Stage stages[kStages];
  release_successor();
  if (threadIdx.x < kStages) {
    Stage& stage = stages[threadIdx.x];
    stage.landed.init(kWarpSize);
    stage.tail_landed.init(1);
    stage.ready.init(is_solved_here(threadIdx.x) ? 1 + kWarpgroupSize : 1);
    stage.drained.init(kWarpgroupSize);
    stage.released.init(4 * kCluster);
    fence_async_proxy();
  }
  if (threadIdx.x == kWarpSize && p.tokens) {
    prefetch_map(p.q_map), prefetch_map(p.k_map), prefetch_map(p.v_map);
  }
  cluster_sync();
  wait_for_predecessor();

  const int role = __shfl_sync(kAllLanes, warpgroup_index(), 0);
  if (role == 0) {
    lower_registers<88>();
    Loader<T, kOutputs>(p, stages).run();
  } else if (role == 1) {
    raise_registers<192>();
    Solver<T, kOutputs>(p, stages).run();
  } else {
    raise_registers<224>();
    State<T, kOutputs>(stages).run();
  }
  __syncwarp();
  cluster_sync();  // no block may end while the other can still reach its barriers
}

template <class T>
PrefillKernels kernels() {
  return {{prefill_kernel<T, false>, kThreads, kSharedBytes},
          {join_kernel, kJoinWarps * kWarpSize, 0},
          {prefill_kernel<T, true>, kThreads, kSharedBytes}};
}

}  // namespace tilewright::gated_delta_rule::prefill
