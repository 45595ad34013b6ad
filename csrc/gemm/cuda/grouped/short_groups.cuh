// All but long groups in fp8: `persistent`'s pipeline and mainloop on the transposed problem. A
// tile's columns of b take wgmma's fixed side, and a job's rows its width, so a group costs no more
// than its rows rounded up to 8 or 16. Every sum runs over all of K in order, whatever the tile.
//
// One warp finds the block's jobs (jobs.cuh), three load (loaders.cuh), and a warpgroup for each 64
// columns multiplies and writes (scatter.cuh).
#pragma once

#include "csrc/common/cuda/gemm/persistent/mainloop.cuh"
#include "csrc/common/cuda/host/launch.h"
#include "csrc/gemm/cuda/grouped/loaders.cuh"
#include "csrc/gemm/cuda/grouped/scatter.cuh"

namespace tilewright::gemm::grouped {

struct Params {
  persistent::Tile tile;
  Schedule schedule;
  Problem problem;
  Maps maps;
};

struct Shared : persistent::Shared {
  QueuedJob queue[kQueuedJobs];
};

template <class T>
using Loop = persistent::Mainloop<T, float, NoTail, kIsFp8<T>, true>;

template <class T>
constexpr int kMaxRows = Loop<T>::kMaxOfOneMBlock;

constexpr int kScatterRows = 2 * kRowsAtOnce;  // of shared memory, for each consumer

template <class T>
__device__ __forceinline__ void multiply(const Params& params, Shared& shared, int consumer) {
  const Problem& p = params.problem;
  const int steps = ceil_div(p.k, SmemTile::kRowBytes / sizeof(T));
  Loop<T> mainloop(params.tile, shared, consumer);
  Scatter<kMaxRows<T>> scatter(
      p, smem_base().below(params.tile.pipeline.rows() + consumer * kScatterRows));
  for (Queue queue(shared.queue);; queue.advance()) {
    QueuedJob& queued = queue.stage();
    queue.consumer_wait();
    const int rows = uniform(queued.job.rows);
    if (!rows) return;
    typename Loop<T>::Accs acc;
    mainloop.run(acc, p.tile_n, rows, steps);
    const bool is_bf16 = kIsFp8<T> ? p.out.type == Type::kBf16 : std::is_same_v<T, bf16>;
    scatter.write(acc, is_bf16, queued, rows,
                  queued.job.first_column + consumer * persistent::kMBlockRows);
    queued.empty.arrive();
  }
}

template <class T>
__global__ void __launch_bounds__(3 * kWarpgroupSize, 1)
    grouped_kernel(const __grid_constant__ Params params) {
  __shared__ Shared shared;
  const Problem& p = params.problem;
  const int warp = uniform(warp_index()), lane = lane_index();
  const int consumer_warps = 4 * params.tile.m_blocks;
  const bool copies = kIsFp8<T> || p.copies_a;
  if (warp == 3 && lane == 0) {
    shared.zeros = {}, prefetch_tensor_maps(params.maps.b);
  } else if (warp == 1 && lane < persistent::kMaxStages) {
    shared.stages[lane].init(1 + copies * kCopyingThreads, consumer_warps);
    fence_barrier_init();
  } else if (warp == 2 && lane < kQueuedJobs) {
    QueuedJob& queued = shared.queue[lane];
    queued.found.init(1), queued.full.init(1 + kWarpSize);
    queued.empty.init((1 + consumer_warps) * kWarpSize + copies * kCopyingThreads);
  }
  __syncthreads();

  // All else follows from a job, so only the warp that finds them waits for the kernel ahead.
  if (warp >= 4) {
    if (warp == 4) prefetch_first_tile<T>(p, params.schedule, params.maps);
    __syncwarp();
    warpgroup_reg_alloc<216>();
    multiply<T>(params, shared, warp / 4 - 1);
  } else {
    warpgroup_reg_dealloc<72>();
    const Stages stages = persistent::pipeline_of(params.tile, shared);
    if (warp >= 2) {
      if (copies) copy_rows<T, kMaxRows<T>>(p, shared.queue, stages);
    } else if (warp == 1) {
      load_tiles<T>(p, params.maps, shared.queue, stages);
    } else {
      pdl_wait();
      find_jobs(p, params.schedule, shared.queue);
    }
  }
}

template <class T>
class ShortGroups {
 public:
  using Params = grouped::Params;

  static Params params_of(const Problem& p) {
    constexpr int kGrain = 16;
    return {tile_of(p), {p.tile_m, ceil_div(p.n, p.tile_n), kGrain}, p, maps_of(p)};
  }

  static Kernel<Params> kernel(const Params& params, int64_t blocks) {
    return {grouped_kernel<T>,
            {blocks, kWarpgroupSize + params.tile.consumer_threads(),
             params.tile.shared_bytes() + kScatterBytes}};
  }

 private:
  static constexpr int kScatterBytes =
      persistent::kMaxConsumers * kScatterRows * SmemTile::kRowBytes;

  static persistent::Tile tile_of(const Problem& p) {
    persistent::Tile tile = {p.tile_n / persistent::kMBlockRows, p.tile_m, 1, 1};
    if (!Loop<T>::has_loop_for(tile)) throw std::length_error("tilewright: no loop for this tile");
    tile.pipeline.stage_rows =
        tile.rows() + tile.columns + kIsFp8<T> * persistent::rows_of_scales(p.tile_m);
    tile.pipeline.stages =
        tile.stages_beside(0, persistent::kSharedBytes - kScatterBytes - sizeof(Shared));
    return tile;
  }

  static Maps maps_of(const Problem& p) {
    Maps maps = {map_tensor<3>(
        sizeof(T), {p.batches, p.n, p.k}, {p.b.batch_stride, p.b.row_stride, 1},
        {1, uint32_t(p.tile_n), SmemTile::kRowBytes / sizeof(T)},
        p.fetches_ahead ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B : CU_TENSOR_MAP_L2_PROMOTION_L2_128B)};
    for (int i = 0; i < (p.copies_a ? 0 : p.tile_m / kRowsAtOnce); ++i)
      maps.a[i] = map_matrices(sizeof(T), {1, p.m, p.k}, 0, p.a.row_stride, (i + 1) * kRowsAtOnce);
    return maps;
  }
};

}  // namespace tilewright::gemm::grouped
