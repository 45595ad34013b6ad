// The warp that finds a block's tiles, and the queue in which it tells the others of them.
#pragma once

#include "csrc/common/cuda/gemm/block_scales.cuh"
#include "csrc/common/cuda/gemm/persistent/tile.cuh"
#include "csrc/gemm/cuda/grouped/schedule.cuh"

namespace tilewright::gemm::grouped {

constexpr int kMaxTileRows = 256;
constexpr int kRowsAtOnce = 32;  // that loads and stores take

// The barrier at which the loader of b asks for the next job.
constexpr int kWantsJob = persistent::kFirstJob;

struct QueuedJob {
  Mbarrier found;        // `job` is there
  Mbarrier full, empty;  // and so is the rest
  Job job;

  // For each of its rows. Padding reads row 0 of a, and has -1 for its row of out.
  alignas(16) int a_rows[kMaxTileRows];
  int out_rows[kMaxTileRows];
  float weights[kMaxTileRows];
};

constexpr int kQueuedJobs = 4;
using Queue = Pipeline<StaticState<kQueuedJobs>, QueuedJob>;

__device__ __forceinline__ const float* b_scales_of(const Problem& p, const Job& job) {
  return static_cast<const float*>(p.b_scales.data) + job.group * p.b_scales.batch_stride +
         job.first_column / kScaleBlock * p.b_scales.row_stride;
}

// The weights are still on their way when it returns.
__device__ __forceinline__ void list_rows(const Problem& p, const Job& job, QueuedJob& queued) {
  constexpr int kEach = 4;
#pragma unroll 1
  for (int first = lane_index(); first < round_up(job.rows, kRowsAtOnce);
       first += kEach * kWarpSize) {
    int from[kEach], to[kEach];
    unrolled<kEach>([&](int i) {
      const int row = job.first_row + min(first + i * kWarpSize, job.rows - 1);
      from[i] = look_up(p.gather, row, p.a_rows), to[i] = look_up(p.scatter, row, p.out_rows);
    });
    unrolled<kEach>([&](int i) {
      const int row = first + i * kWarpSize;
      queued.a_rows[row] = max(from[i], 0);
      queued.out_rows[row] = row < job.rows && from[i] >= 0 ? to[i] : -1;
      if (p.weights.data) {
        cp_async_word(shared_address(queued.weights + row),
                      p.weights.data + max(to[i], 0) * p.weights.strides[0]);
      }
    });
  }
}

__device__ __forceinline__ void find_jobs(const Problem& p, const Schedule& schedule, Queue queue) {
  GroupWalk<> walk(p, schedule);
  walk.prefetch();
#pragma unroll 1
  for (int tile = blockIdx.x;; queue.advance()) {
    const Job job = walk.find(tile);
    Mbarrier& full = queue.producer_acquire();
    QueuedJob& queued = queue.stage();
    if (lane_index() == 0) queued.job = job, queued.found.arrive();
    list_rows(p, job, queued);
    full.arrive_after_cp_async(), full.arrive_as_warp();
    if (!job.rows) break;
    if (const int step = 8 * lane_index(); p.b_scales.data && step * kScaleBlock < p.k)
      prefetch_line(b_scales_of(p, job) + step * p.b_scales.column_stride);

    if (p.deals_on_demand) named_barrier_sync(kWantsJob, 2 * kWarpSize);
    tile = tile_after(tile, p, schedule);
  }
  pdl_launch_dependents();
  cp_async_wait_all();
}

}  // namespace tilewright::gemm::grouped
