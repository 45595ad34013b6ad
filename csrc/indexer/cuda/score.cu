// The top-k's first kernel: the radix keys of a batch of queries, on the tensor cores.
//
// Each SM has one block, with an equal share of the work (topk/schedule.cuh). Three warps stream
// paged keys through a ring of stages (topk/producer.cuh), and three warpgroups score them
// (topk/consumer.cuh), so that one multiplies while the others add up heads. Those share out a
// tile's queries, or its keys if one of them can hold all the queries.
//
// A row is written to the end of its last stage, with `kNoKey` past the query's own position.
#include "csrc/common/cuda/ptx/pdl.cuh"
#include "csrc/indexer/cuda/topk/consumer.cuh"
#include "csrc/indexer/cuda/topk/producer.cuh"

namespace tilewright::indexer {
namespace topk {

template <class C>
__global__ void __launch_bounds__(kScoreThreads, 1) score(const __grid_constant__ TopKParams p) {
  __shared__ typename C::Stage stages[kStages];
  __shared__ typename Schedule<C>::Memory schedule_memory;
  __shared__ typename Queries<C>::Memory query_memory[kConsumers];
  if (threadIdx.x < kStages) stages[threadIdx.x].init(kWarpSize, kConsumers * kWarpgroupSize);
  if (threadIdx.x == kWarpSize && p.keys_in_copy) prefetch_tensor_maps(p.key_map);
  fence_barrier_init();
  if (warp_index() == kProducers) Producer<C>(p, stages, 0).prefetch();
  if (warpgroup_index() == 1) Queries<C>::prefetch(p, blockIdx.x);
  __syncwarp();
  pdl_wait();
  pdl_launch_dependents();  // only now, so that `select` may read the call's inputs at once

  Schedule<C> schedule(p, schedule_memory);
  if (const int index = uniform(warpgroup_index()) - 1; index >= 0) {
    warpgroup_reg_alloc<152>();
    Consumer<C>(p, stages, query_memory[index], index).run(schedule);
  } else {
    warpgroup_reg_dealloc<56>();
    if (warp_in_group() >= kProducers) return;
    Producer<C> producer(p, stages, warp_in_group());
#pragma unroll 1
    while (const Task task = schedule.next()) producer.run(task);
  }
}

template <class C>
Kernel<TopKParams> configure(const TopKParams& p) {
  const int64_t rounds = int64_t{p.rows} * ceil_div(p.pitch, kConsumers * kStageKeys);
  return {score<C>, {std::min<int64_t>(rounds, p.num_sms), kScoreThreads, C::kSharedBytes}};
}

template <class Code>
Kernel<TopKParams> configure_heads(const TopKParams& p) {
  return p.heads <= 32 ? configure<Config<Code, 32>>(p) : configure<Config<Code, 64>>(p);
}

}  // namespace topk

Kernel<TopKParams> score_kernel(const TopKParams& p) {
  return p.head_weights.is_wide ? topk::configure_heads<e4m3>(p) : topk::configure_heads<int8_t>(p);
}

}  // namespace tilewright::indexer
