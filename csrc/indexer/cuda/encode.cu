// The second kernel: makes the queries (prolog/queries.cuh), and finishes the keys and head weights
// from the first kernel's sums (prolog/keys.cuh).
//
// It starts beside the first kernel, which by then has waited for all earlier work in the stream.
// So only the keys and the head weights wait. They make the end of this kernel imply the end of
// that one.
#include "csrc/common/cuda/ptx/pdl.cuh"
#include "csrc/indexer/cuda/prolog/keys.cuh"
#include "csrc/indexer/cuda/prolog/queries.cuh"

namespace tilewright::indexer {
namespace {

// Named barriers. The first ones are the consumers' own.
enum NamedBarrier { kBarriersReady = 1 + kConsumers, kKeysFinished };

// The consumers and the producer's warp.
constexpr int kKeyThreads = (kProducerWarp + 1) * kWarpSize;
constexpr int kFirstFoldWarp = kProducerWarp + 2;

static_assert(kKeySmemRows <= kPipelineRows);

template <class T, bool kNeox, bool kMixes, int kVariant>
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
    if (warp > kProducerWarp) {
      named_barrier_sync(kBarriersReady, kThreads);
      const int consumer = warp - kFirstFoldWarp;
      if (!kIsInt8<T> && consumer >= 0) fold_head_weights(p, memory.progress[consumer], consumer);
      return;
    }
    memory.init(!kIsInt8<T>), keys.init();
    fence_barrier_init();
    __syncwarp();
    named_barrier_arrive(kBarriersReady, kThreads);
    if (late_block >= 0) {
      if (p.mixes_keys && elect_one()) {
        load_hadamard(key_hadamard(), p.hadamard, 1, keys.hadamard_full);
      }
      __syncwarp();
      named_barrier_sync(kKeysFinished, kKeyThreads);
    }
    load_queries<T, kMixes>(p, memory);
    pdl_launch_dependents();
  } else {
    warpgroup_reg_alloc<kConsumerRegisters>();
    const int consumer = warp / kConsumerWarps;
    STAMP(p, 2 * blockIdx.x + consumer, 0);
    named_barrier_sync(kBarriersReady, kThreads);
    if (late_block >= 0) {
      KeyConsumer<T, kNeox>(p, keys, consumer).run(kConsumers * late_block + consumer);
      fence_async_proxy();
      named_barrier_arrive(kKeysFinished, kKeyThreads);
    }
    QueryConsumer<T, kNeox, kMixes, kVariant>(p, memory, consumer).run();
  }
}

}  // namespace

Kernel<EncodeParams> encode_kernel(EncodeParams& p, Operands operands) {
  p.pipeline =
      pipeline_shape(kPipelineRows, (p.plan.double_units ? 2 : 1) * m_tile_pitch(p.plan), kHeadDim);
  constexpr int kBytes = kQueryRows * SmemTile::kRowBytes + SmemTile::kAlignment;
  const auto function = for_operands(operands, [&](auto value) {
    using T = decltype(value);
    if constexpr (kIsFp8<T>) {
      if (p.lag & 1) return p.mixes_queries ? encode<T, true, true, 1> : encode<T, true, false, 1>;
    }
    const Kernel<EncodeParams>::Function variants[2][2] = {
        {encode<T, false, false, 0>, encode<T, false, true, 0>}, {encode<T, true, false, 0>, encode<T, true, true, 0>}};
    return variants[p.rope.is_neox][p.mixes_queries];
  });
  return {function, {p.plan.blocks, kThreads, kBytes}};
}

}  // namespace tilewright::indexer
