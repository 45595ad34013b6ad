// The kernel of large fp8 products, in which the tensor cores wait neither for promotion nor for
// the epilogue. Blocks stay resident. One warp finds the jobs, one loads a and b, and one what the
// epilogue reads. The other warpgroups multiply (consumer.cuh). Short jobs have their own instance.
//
// A `Design` is a `Tile`. It has `Params`, with a `problem` and `maps`, and says where tiles come
// from and where they go. `row` is a warp's first in the job:
//
//   Finder(params).next()                        the block's next `Job`
//   load(p, job, acquire)                        fills the `Vectors` that `acquire()` gives
//   finish(params, vectors, row, half, values)   from sums to results
//   writes_itself(p, vectors, row, at, buffer)   empties the buffer, or leaves that to TMA
#pragma once

#include "csrc/common/cuda/host/launch.h"
#include "csrc/common/cuda/ptx/pdl.cuh"
#include "csrc/gemm/cuda/overlap/consumer.cuh"

namespace tilewright::gemm::overlap {

template <class Finder>
__device__ __forceinline__ void find_jobs(Finder finder, Queue queue) {
#pragma unroll 1
  for (bool goes_on = true; goes_on; queue.advance()) {
    Mbarrier& full = queue.producer_acquire();
    const Job job = finder.next();
    __syncwarp();
    if (lane_index() == 0) queue.stage().job = job, full.arrive();
    goes_on = job.rows;
  }
}

template <class Design>
__device__ __forceinline__ void load_vectors(const typename Design::Problem& p,
                                             Shared<Design>& shared) {
  VectorStage stage(&shared.vector_stage);
  Queue queue(shared.queue);
#pragma unroll 1
  for (Job job; (job = take_job(queue)).rows; stage.advance()) {
    Design::load(p, job, [&]() -> auto& { return stage.producer_acquire(), shared.vectors; });
    stage.stage().full.arrive();
  }
}

template <class Design, bool kIsShort>
__device__ __forceinline__ void load_tiles(const Problem& p, const Maps& maps,
                                           Shared<Design>& shared) {
  const SmemTile first = uniform(smem_base());
  typename Design::Stages stages(shared.stages);
  Queue queue(shared.queue);
#pragma unroll 1
  for (Job job; (job = take_job(queue)).rows;) {
    const int boxes = ceil_div(job.rows, kConsumerRows);
    const int of_a = p.a.batch_stride ? job.batch : 0, of_b = p.b.batch_stride ? job.batch : 0;
#pragma unroll 1
    for (int k = 0; k < p.k; k += kSide, stages.advance()) {
      if constexpr (kIsShort && Design::kHasBlockScales) prefetch_scales(p, job, k / kSide);
      Mbarrier& full = stages.producer_acquire();
      if (!elect_one()) continue;
      const SmemTile smem = first.below(stages.index() * Design::kStageRows);
      full.arrive_and_expect_tx((boxes * kConsumerRows + kSide) * SmemTile::kRowBytes);
      tma_load(smem, maps.b, Coord3{of_b, job.column, k}, full);
      tma_load(smem.below(kSide), maps.a[boxes - 1], Coord3{of_a, job.row, k}, full);
    }
  }
  pdl_launch_dependents();
}

template <class Design>
constexpr int kThreads = (1 + Design::kConsumers) * kWarpgroupSize;

template <class Design, bool kIsShort>
__global__ void __launch_bounds__(kThreads<Design>, 1)
    overlap_kernel(const __grid_constant__ typename Design::Params params) {
  constexpr int kWarps = Design::kWarps;
  __shared__ Shared<Design> shared;
  const Maps& maps = params.maps;
  const int warp = uniform(warp_index()), lane = lane_index();
  if (warp == 0 && lane == 0) shared.vector_stage.init(kWarpSize, kWarps * kWarpSize);
  if (warp == 1 && lane == 0)
    prefetch_tensor_maps(maps.a[Design::kConsumers - 1], maps.b, maps.out);
  if (warp == 2 && lane < Design::kStages) shared.stages[lane].init(1, kWarps);
  if (warp == 3 && lane < kQueuedJobs) shared.queue[lane].init(1, 1 + kHasVectors<Design> + kWarps);
  fence_barrier_init();
  __syncthreads();
  pdl_wait();

  if (warp >= 4) {
    warpgroup_reg_alloc<Design::kConsumerRegisters>();
    Consumer<Design, kIsShort>(params, shared, warp - 4).run();
  } else {
    warpgroup_reg_dealloc<Design::kProducerRegisters>();
    if (warp == 0) find_jobs(typename Design::Finder(params), shared.queue);
    if (warp == 1) load_tiles<Design, kIsShort>(params.problem, maps, shared);
    if constexpr (kHasVectors<Design>) {
      if (warp == 2) load_vectors(params.problem, shared);
    }
  }
}

template <class Design>
Kernel<typename Design::Params> kernel_of(const Problem& p, int64_t blocks) {
  constexpr int kRows =
      Design::kStages * Design::kStageRows + Design::kWarps * WarpBuffer::kSmemRows;
  const bool is_short = ceil_div(p.k, kSide) < kTurn;
  return {is_short ? overlap_kernel<Design, true> : overlap_kernel<Design, false>,
          {blocks, kThreads<Design>, kRows * SmemTile::kRowBytes + SmemTile::kAlignment}};
}

}  // namespace tilewright::gemm::overlap
