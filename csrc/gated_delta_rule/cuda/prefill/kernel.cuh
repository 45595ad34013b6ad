// The chunked delta rule, fused: q, k and v are read, o is written, and the rest stays on chip.
//
// A block works through units (unit.cuh) in chunks of 64 tokens, and the other block of its pair
// takes the other 64 columns of the same units. Four warpgroups form a pipeline (stages.cuh), which
// runs on from one unit into the next:
//
//   producers  bring q, k, v and the gates, and write o              producer.cuh
//   solver     the triangular system of every second chunk           solver.cuh
//   scorer     the products of those chunks' keys and queries        solver.cuh
//   state      the only part that must go chunk by chunk             state.cuh
//
// A block that finds the map of a piece (pieces.cuh) has a second state in the scorer's place.
//
// Where the GPU has room for three blocks to a unit, each pair has one unit and a helper, which
// solves and scores every chunk. Blocks then have five warpgroups, so that the helper can run two
// solvers and two scorers. The pair runs only its states, and the bits are the same. In the delta
// net, two warpgroups that would be idle there norm the outputs (normer.cuh).
#pragma once

#include "csrc/common/cuda/ptx/pdl.cuh"
#include "csrc/gated_delta_rule/cuda/prefill/normer.cuh"
#include "csrc/gated_delta_rule/cuda/prefill/producer.cuh"
#include "csrc/gated_delta_rule/cuda/prefill/solver.cuh"
#include "csrc/gated_delta_rule/cuda/prefill/state.cuh"

namespace tilewright::gated_delta_rule::prefill {

template <bool kHasHelper>
constexpr int kThreads = (4 + kHasHelper) * kWarpgroupSize;

template <class Blocks, bool kOutputs, bool kNorms = false>
__device__ __forceinline__ void set_up(Stage* stages) {
  if (threadIdx.x < kStages) {
    Stage& stage = stages[threadIdx.x];
    stage.full.init(kWarpSize);
    stage.tail_full.init(1);
    const bool is_normed_here = threadIdx.x % kPair == own_block();
    stage.outputs_full.init(kPair);
    stage.outputs_empty.init(kNormers * (is_normed_here ? kWarpgroupSize : 4));
    stage.normed.init(kSolutionParts<kOutputs> * kWarpgroupSize);
    stage.ready.init(1 + Blocks::is_solved_here(threadIdx.x) * kSolutionParts<kOutputs> *
                             kWarpgroupSize);
    stage.empty.init((kStates<kOutputs> + (kNorms && is_normed_here) * kNormers) * kWarpgroupSize);
    stage.released.init(kStates<kOutputs> * 4 * kPair);
  }
  // Solutions are triangular, and their zeros are never written again.
  for (int at = 16 * threadIdx.x; at < kSolutionTiles * kTileBytes; at += 16 * blockDim.x)
    store_shared(SolutionTiles(0).first.address + at, {});
  fence_async_proxy();
  __syncthreads();
  cluster_arrive_after_init();
  cluster_wait();
}

// A block's warpgroups may have 512 registers for each thread in all, or 480 with a helper.
template <class T, Block kBlock, class P>
__device__ __forceinline__ void find_outputs(const P& p, Stage* stages, int role) {
  using Blocks = Cluster<kBlock>;
  constexpr int kSolverRegisters = kIsScaled<T> ? 96 : 104;
  constexpr bool kNorms = kNormsOutputs<Blocks, P>;
  constexpr int kProducerRegisters = kBlock == Block::kHelper ? 64 : kNorms ? 72 : 80;
  constexpr int kHelpedStateRegisters = kNorms ? 224 : 248;
  set_up<Blocks, true, kNorms>(stages);
  pdl_wait();
  if (role == 0) {
    warpgroup_reg_dealloc<kProducerRegisters>();
    Producer<T, Blocks, true, P>(p, stages).run();
  } else if constexpr (kBlock == Block::kHelper) {
    warpgroup_reg_alloc<104>();
    Solver<T, Blocks, true>(p, stages, role % 2).run((role - 1) / 2);
  } else if (role == 3) {
    warpgroup_reg_alloc<kBlock == Block::kHelped ? kHelpedStateRegisters
                                                 : 512 - 80 - 2 * kSolverRegisters>();
    State<T, Blocks, true>(p, stages).template run<kIsNet<P>>();
  } else if constexpr (kBlock == Block::kHelped) {
    if constexpr (kNorms) {
      if (role <= kNormers) return warpgroup_reg_dealloc<80>(), norm_outputs(p, stages, role - 1);
    }
    warpgroup_reg_dealloc<24>();
  } else {
    warpgroup_reg_dealloc<kSolverRegisters>();
    Solver<T, Blocks, true>(p, stages, role % 2).run(own_block());
  }
}

template <class T>
__device__ __forceinline__ void find_map(const PrefillParams& p, Stage* stages, int role) {
  using Blocks = Cluster<Block::kUnhelped>;
  set_up<Blocks, false>(stages);
  if (role == 0) {
    warpgroup_reg_dealloc<64>();
    Producer<T, Blocks, false, PrefillParams>(p, stages).run();
  } else if (role == 1) {
    warpgroup_reg_dealloc<112>();
    Solver<T, Blocks, false>(p, stages).run(own_block());
  } else {
    warpgroup_reg_alloc<168>();
    State<T, Blocks, false>(p, stages, role == 3).run();
  }
}

// Before the join, each cluster has one unit.
template <class T, bool kHasHelper, class P>
__global__ void __launch_bounds__(kThreads<kHasHelper>, 1)
    prefill_kernel(const __grid_constant__ P p) {
  __shared__ Stage stages[kStages];
  pdl_launch_dependents();
  if (threadIdx.x == kWarpSize && p.tokens) {
    prefetch_tensor_maps(p.q_map, p.k_map, p.v_map, p.o_map);
  }
  if (threadIdx.x == 2 * kWarpSize) {
    for (const StateTensor& tensor : p.states) {
      if (tensor.is_mapped) prefetch_tensor_maps(tensor.map);
    }
  }
  bool finds_map = false;
  if (!kHasHelper && p.is_before_join) {
    pdl_wait();
    finds_map = p.maps_sequences;
    if (p.most_cuts) {
      const Cut cut = find_cut(p, __clusterIdx().x / p.heads);
      if (__all_sync(kAllLanes, !cut.count)) return;
      finds_map = cut.place > 0;
    }
  }

  const int role = uniform(warpgroup_index());
  if constexpr (kHasHelper) {
    own_block() == kPair ? find_outputs<T, Block::kHelper>(p, stages, role)
                         : find_outputs<T, Block::kHelped>(p, stages, role);
  } else if (__any_sync(kAllLanes, finds_map)) {
    find_map<T>(p, stages, role);
  } else {
    find_outputs<T, Block::kUnhelped>(p, stages, role);
  }
  __syncwarp();
  cluster_sync();  // no block may end while another can still reach its barriers
}

template <class T, class P>
PrefillKernels<P> kernels() {
  return {{prefill_kernel<T, false, P>, kThreads<false>, kSharedBytes},
          {prefill_kernel<T, true, P>, kThreads<true>, kSharedBytes}};
}

}  // namespace tilewright::gated_delta_rule::prefill
