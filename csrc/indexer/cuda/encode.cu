// The second kernel: makes the queries (prolog/queries.cuh), and finishes the keys and head weights
// from the first kernel's sums (prolog/keys.cuh).
//
// It starts beside the first kernel, which by then has waited for all earlier work in the stream.
// So only the keys wait, and they make the end of this kernel imply the end of that one.
#include "csrc/common/cuda/ptx/pdl.cuh"
#include "csrc/indexer/cuda/prolog/keys.cuh"
#include "csrc/indexer/cuda/prolog/queries.cuh"

namespace tilewright::indexer {
namespace {

// Named barriers of the consumers and the producer's warp. Those that only `announce` do not wait.
enum NamedBarrier { kBarriersReady = 1 + kConsumers, kKeysFinished };
constexpr int kBarrierThreads = (kProducerWarp + 1) * kWarpSize;

__device__ __forceinline__ void announce(NamedBarrier barrier) {
  named_barrier_arrive(barrier, kBarrierThreads);
}
__device__ __forceinline__ void await(NamedBarrier barrier) {
  named_barrier_sync(barrier, kBarrierThreads);
}

static_assert(kKeySmemRows <= kPipelineRows);

template <bool kNeox, bool kMixes>
__global__ void __launch_bounds__(kThreads, 1) encode(const __grid_constant__ EncodeParams p) {
  __shared__ QueryMemory memory;
  __shared__ KeyBarriers keys;
  const int warp = uniform(warp_index());
  const int late_block = blockIdx.x - p.plan.early_blocks;
  // With few tokens, the next kernel's prefetches would slow this one's loads, so it starts later.
  if (late_block >= 0 || p.m_tiles > 1) pdl_launch_dependents();
  if (warp >= kProducerWarp) {
    if (warp == kProducerWarp + 1 && elect_one()) {
      prefetch_tensor_maps(p.weights, p.q_norm, p.cos, p.sin, p.hadamard);
    }
    warpgroup_reg_dealloc<kProducerRegisters>();
    if (warp > kProducerWarp) return;
    memory.init(), keys.init();
    fence_barrier_init();
    __syncwarp();
    announce(kBarriersReady);
    if (late_block >= 0) {
      if (p.keys.mixes && elect_one()) {
        load_hadamard(key_hadamard(), p.hadamard, 1, keys.hadamard_full);
      }
      __syncwarp();
      await(kKeysFinished);
    }
    load_queries<kMixes>(p, memory);
    pdl_launch_dependents();
  } else {
    warpgroup_reg_alloc<kConsumerRegisters>();
    const int consumer = warp / kConsumerWarps;
    await(kBarriersReady);
    if (late_block >= 0) {
      KeyConsumer<kNeox>(p.keys, keys, consumer).run(kConsumers * late_block + consumer);
      fence_async_proxy();
      announce(kKeysFinished);
    }
    QueryConsumer<kNeox, kMixes>(p, memory, consumer).run();
  }
}

}  // namespace

Kernel<EncodeParams> encode_kernel(EncodeParams& p, bool is_neox, bool mixes) {
  p.pipeline =
      pipeline_shape(kPipelineRows, (p.plan.double_units ? 2 : 1) * m_tile_pitch(p.plan), kHeadDim);
  constexpr int kBytes = kQueryRows * SmemTile::kRowBytes + SmemTile::kAlignment;
  const Kernel<EncodeParams>::Function variants[2][2] = {
      {encode<false, false>, encode<false, true>}, {encode<true, false>, encode<true, true>}};
  return {variants[is_neox][mixes], {p.plan.blocks, kThreads, kBytes}};
}

}  // namespace tilewright::indexer
