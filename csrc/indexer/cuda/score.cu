// The top-k's first kernel: the radix keys of a batch of queries, on the int8 tensor cores.
//
// A block keeps a tile of neighbouring queries in shared memory, and streams one part of their
// sequence's keys past them. A tile that spans several sequences takes them in turn. Four warps
// bring the keys (topk/producer.cuh), and each other warpgroup scores some of the queries
// (topk/consumer.cuh), so that one multiplies while another adds up heads.
//
// What lies past a query's own position is left for the selection to ignore.
#include "csrc/common/cuda/ptx/pdl.cuh"
#include "csrc/indexer/cuda/topk/consumer.cuh"
#include "csrc/indexer/cuda/topk/producer.cuh"

namespace tilewright::indexer {
namespace topk {

template <class C>
__global__ void __launch_bounds__(C::kThreads, 512 / C::kThreads)
    score(const __grid_constant__ TopKParams p) {
  __shared__ Stage stages[kStages];
  __shared__ Owner owners[C::kQueries];
  __shared__ alignas(8) float weights[C::kConsumers][kConsumerColumns];
  pdl_launch_dependents();
  if (threadIdx.x < kStages) stages[threadIdx.x].init(kWarpSize, C::kConsumers * kWarpgroupSize);
  if (threadIdx.x == kWarpSize && p.plan.keys_in_copy) prefetch_tensor_maps(p.key_map);
  if (threadIdx.x < C::kQueries) owners[threadIdx.x] = {};
  fence_barrier_init();
  __syncthreads();

  const Tile<C> tile(p, owners);
  const int index = uniform(warpgroup_index()) - 1;
  Consumer<C> consumer(tile, stages, index);
  pdl_wait();
  if (index >= 0) consumer.load_queries(weights[index]);
  tile.find_owners();
  __syncthreads();
  if (tile.part == 0 && threadIdx.x < tile.queries())
    p.visible[tile.first_row + threadIdx.x] = owners[threadIdx.x].visible;
  index >= 0 ? consumer.run(weights[index]) : Producer<C>(tile, stages).run();
}

template <class C>
Kernel<TopKParams> configure(const TopKParams& p) {
  const int64_t tiles = ceil_div(p.rows, C::kQueries);
  return {score<C>, {tiles * p.plan.parts, C::kThreads, C::kSharedBytes}};
}

template <int kHeads>
Kernel<TopKParams> configure_consumers(const TopKParams& p) {
  return p.plan.consumers == 1 ? configure<Config<kHeads, 1>>(p) : configure<Config<kHeads, 3>>(p);
}

}  // namespace topk

Kernel<TopKParams> score_kernel(const TopKParams& p) {
  return p.heads <= 32 ? topk::configure_consumers<32>(p)
                       : topk::configure_consumers<kMaxScoredHeads>(p);
}

}  // namespace tilewright::indexer
