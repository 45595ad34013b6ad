// The chunked delta rule, fused: q, k and v are read, o is written, and the rest stays on chip.
//
// A block works through units (unit.cuh) in chunks of 64 tokens, and the other block of its pair
// takes the other 64 columns of the same units. Four warpgroups form a pipeline (ring.cuh), which
// runs on from one unit into the next:
//
//   loaders    bring q, k, v and the gates, and write o              loader.cuh
//   solver     the triangular system of every second chunk           solver.cuh
//   scorer     the products of those chunks' keys and queries        solver.cuh
//   state      the only part that must go chunk by chunk             state.cuh
//
// A block that finds the map of a piece (pieces.cuh) has a second state in the scorer's place.
//
// Where the GPU has room for three blocks to a unit, each pair has one unit and a helper, which
// solves and scores every chunk. Blocks then have five warpgroups, so that the helper can run two
// solvers and two scorers. The pair runs only its states, and the bits are the same.
#pragma once

#include "csrc/gated_delta_rule/cuda/prefill/join.cuh"
#include "csrc/gated_delta_rule/cuda/prefill/loader.cuh"
#include "csrc/gated_delta_rule/cuda/prefill/solver.cuh"
#include "csrc/gated_delta_rule/cuda/prefill/state.cuh"

namespace tilewright::gated_delta_rule::prefill {

template <bool kHasHelper>
constexpr int kThreads = (4 + kHasHelper) * kWarpgroupSize;

template <class Blocks, bool kOutputs>
__device__ __forceinline__ void set_up(Stage* stages) {
  if (threadIdx.x < kStages) {
    Stage& stage = stages[threadIdx.x];
    stage.landed.init(kWarpSize);
    stage.tail_landed.init(1);
    stage.normed.init(kSolutionParts<kOutputs> * kWarpgroupSize);
    stage.ready.init(1 + Blocks::is_solved_here(threadIdx.x) * kSolutionParts<kOutputs> *
                             kWarpgroupSize);
    stage.drained.init(kStates<kOutputs> * kWarpgroupSize);
    stage.released.init(kStates<kOutputs> * 4 * kPair);
  }
  // Solutions are triangular, and their zeros are never written again.
  for (int at = 16 * threadIdx.x; at < kSolutionPanels * kPanelBytes; at += 16 * blockDim.x)
    store_shared(SolutionPanels(0).first.address + at, {});
  fence_async_proxy();
  __syncthreads();
  cluster_announce_barriers();
  cluster_await_barriers();
}

template <class T, bool kHasHelper>
__device__ __forceinline__ void find_outputs(const PrefillParams& p, Stage* stages, int role) {
  using Blocks = Team<kHasHelper>;
  set_up<Blocks, true>(stages);
  wait_for_predecessor();
  if (role == 0) {
    lower_registers<kHasHelper ? 64 : 72>();
    Loader<T, Blocks, true>(p, stages).run();
  } else if (role == 3 && !Blocks::is_helper()) {
    raise_registers<232>();
    State<T, Blocks, true>(p, stages).run();
  } else if (kHasHelper && !Blocks::is_helper()) {
    lower_registers<24>();
  } else {
    kHasHelper ? raise_registers<104>() : lower_registers<104>();
    Solver<T, Blocks, true>(p, stages, role % 2).run(kHasHelper ? (role - 1) / 2 : own_block());
  }
}

template <class T>
__device__ __forceinline__ void find_map(const PrefillParams& p, Stage* stages, int role) {
  using Blocks = Team<false>;
  set_up<Blocks, false>(stages);
  if (role == 0) {
    lower_registers<64>();
    Loader<T, Blocks, false>(p, stages).run();
  } else if (role == 1) {
    lower_registers<112>();
    Solver<T, Blocks, false>(p, stages).run(own_block());
  } else {
    raise_registers<168>();
    State<T, Blocks, false>(p, stages, role == 3).run();
  }
}

// Before the join, each cluster has one unit.
template <class T, bool kHasHelper>
__global__ void __launch_bounds__(kThreads<kHasHelper>, 1)
    prefill_kernel(const __grid_constant__ PrefillParams p) {
  __shared__ Stage stages[kStages];
  release_successor();
  if (threadIdx.x == kWarpSize && p.tokens) {
    prefetch_map(p.q_map), prefetch_map(p.k_map), prefetch_map(p.v_map), prefetch_map(p.o_map);
  }
  if (threadIdx.x == 2 * kWarpSize) {
    for (const StateTensor& tensor : p.states) {
      if (tensor.is_mapped) prefetch_map(tensor.map);
    }
  }
  bool finds_map = false;
  if (!kHasHelper && p.is_before_join) {
    wait_for_predecessor();
    finds_map = Unit(p, __clusterIdx().x).finds_map(p);
  }

  const int role = uniform(warpgroup_index());
  if (!kHasHelper && __any_sync(kAllLanes, finds_map)) {
    find_map<T>(p, stages, role);
  } else {
    find_outputs<T, kHasHelper>(p, stages, role);
  }
  __syncwarp();
  cluster_sync();  // no block may end while another can still reach its barriers
}

template <class T>
PrefillKernels kernels() {
  return {{prefill_kernel<T, false>, kThreads<false>, kSharedBytes},
          {prefill_kernel<T, true>, kThreads<true>, kSharedBytes},
          {join_kernel, kJoinWarps * kWarpSize, 0}};
}

}  // namespace tilewright::gated_delta_rule::prefill
