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

constexpr int kFirstFoldWarp = kProducerWarp + kConsumers;

static_assert(kKeySmemRows <= kPipelineRows);

template <class T, bool kNeox, bool kMixes>
__global__ void __launch_bounds__(kThreads, 1) encode(const __grid_constant__ EncodeParams p) {
  __shared__ QueryMemory memory;
  __shared__ KeyBarriers keys;
  const int warp = uniform(warp_index());
  const int late_block = blockIdx.x - p.plan.early_blocks;
  // With few tokens, the next kernel's prefetches would slow this one's loads, so it starts later.
  if (late_block >= 0 || p.m_tiles > 1) pdl_launch_dependents();
  if (warp == kFirstFoldWarp && elect_one()) {
    prefetch_tensor_maps(p.weights, p.q_norm, p.cos, p.sin, p.hadamard);
  }
  if (warp == kFirstFoldWarp + 1 && elect_one()) keys.init();
  memory.init();
  fence_barrier_init();
  __syncthreads();
  if (warp >= kProducerWarp) {
    warpgroup_reg_dealloc<kProducerRegisters>();
    if (const int consumer = warp - kFirstFoldWarp; consumer >= 0) {
      if constexpr (!kIsInt8<T>) fold_head_weights(p, memory.progress[consumer], consumer);
      return;
    }
    const int pipeline = warp - kProducerWarp;
    if (late_block >= 0) {
      if (p.mixes_keys && pipeline == 0 && elect_one()) {
        load_hadamard(key_hadamard(), p.hadamard, 1, keys.hadamard_full);
      }
      __syncwarp();
      keys.finished.wait(0);
    }
    if (pipeline >= p.plan.pipelines) return;
    load_queries<T, kMixes>(p, memory, pipeline);
    pdl_launch_dependents();
  } else {
    warpgroup_reg_alloc<kConsumerRegisters>();
    const int consumer = warp / kConsumerWarps;
    if (late_block >= 0) {
      KeyConsumer<T, kNeox>(p, keys, consumer).run(kConsumers * late_block + consumer);
      fence_async_proxy();
      keys.finished.arrive(), keys.finished.wait(0);
    }
    QueryConsumer<T, kNeox, kMixes>(p, memory, consumer).run();
  }
}

template <class T>
Kernel<EncodeParams>::Function variant(const EncodeParams& p) {
  if (p.mixes_queries) return p.rope.is_neox ? encode<T, true, true> : encode<T, false, true>;
  return p.rope.is_neox ? encode<T, true, false> : encode<T, false, false>;
}

}  // namespace

Kernel<EncodeParams> encode_kernel(EncodeParams& p, Operands operands) {
  p.pipeline = pipeline_shape(kPipelineRows, (p.plan.double_units ? 2 : 1) * m_tile_pitch(p.plan),
                              kHeadDim, p.plan.pipelines);
  constexpr int kBytes = kQueryRows * SmemTile::kRowBytes + SmemTile::kAlignment;
  const auto function = operands == Operands::kInt8   ? variant<int8_t>(p)
                        : operands == Operands::kE4m3 ? variant<e4m3>(p)
                                                      : variant<bf16>(p);
  return {function, {p.plan.blocks, kThreads, kBytes}};
}

}  // namespace tilewright::indexer
