// The warps that fill a stage: with 128 columns of b, then a job's rows of a, then any scales.
#pragma once

#include "csrc/common/cuda/gemm/persistent/scales.cuh"
#include "csrc/gemm/cuda/grouped/jobs.cuh"

namespace tilewright::gemm::grouped {

using Stages = Pipeline<DynamicState>;

constexpr int kGatherThreads = 2 * kWarpSize;

// One warp, by TMA. It asks for the next job as late as is free of cost, so that blocks end evenly.
template <class T>
__device__ __forceinline__ void load_b(const Problem& p, const CUtensorMap& map, const CUtensorMap& a_map, Queue queue,
                                       Stages stages) {
  constexpr int kTileK = SmemTile::kRowBytes / sizeof(T), kNotice = 6;
  const int steps = ceil_div(p.k, kTileK), asks_at = max(steps - kNotice, 0);
#pragma unroll 1
  for (;; queue.advance()) {
    queue.stage().found.wait(queue.phase());
    const Job job = uniform(queue.stage().job);
    if (!job.rows) break;
    const int boxed = p.x_box ? round_up(job.rows, p.x_box) : 0;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, stages.advance()) {
      if (step == asks_at) named_barrier_arrive(kWantsJob, 2 * kWarpSize);
      if (p.x_burst && !(step & p.x_burst)) {
        Stages later = stages;
        later.skip(p.x_burst);
        later.producer_acquire();
      }
      Mbarrier& full = stages.producer_acquire();
      if (!elect_one()) continue;
      const SmemTile smem = smem_base().below(stages.first_row());
      full.arrive_and_expect_tx((kTileColumns + boxed) * SmemTile::kRowBytes);
      if (p.x_evict && job.rows <= p.x_evict) {
        asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(smem.address),
      "l"(&map), "r"(step * kTileK), "r"(job.first_column), "r"(job.group), "r"(shared_address(&full)), "l"(0x12F0000000000000ull)
      : "memory");
      } else
      tma_load(smem, map, Coord3{job.group, job.first_column, step * kTileK}, full);
#pragma unroll 1
      for (int row = blockIdx.y * p.x_box; row < boxed; row += p.x_box * gridDim.y) {
        if (gridDim.y == 1)
        tma_load(smem.below(kTileColumns + row), a_map, Coord3{0, job.first_row + row, step * kTileK}, full);
        else
        tma_load_multicast(smem.below(kTileColumns + row), a_map, Coord3{0, job.first_row + row, step * kTileK}, full, 3);
      }
    }
  }
  if (gridDim.y == 1) return;
#pragma unroll 1
  for (const int phase = stages.phase(), index = stages.index(); stages.phase() == phase || stages.index() != index; stages.advance()) stages.producer_acquire();
}

// Before the kernel ahead has ended, the offsets are usually final already. So this asks the L2 for
// the start of the first tile's b, which is harmless if they are not.
template <class T>
__device__ __forceinline__ void prefetch_b(const Problem& p, const Schedule& schedule,
                                           const CUtensorMap& map) {
  constexpr int kTileK = SmemTile::kRowBytes / sizeof(T);
  GroupWalk walk(p, schedule);
  walk.prefetch();
  const Job job = walk.find(blockIdx.x);
  if (!job.rows || !elect_one()) return;
#pragma unroll 1
  for (int done = 0; done < min(p.k, p.x_early * kTileK); done += kTileK)
    tma_prefetch(map, Coord3{job.group, job.first_column, done});
}

// `kGatherThreads` threads, by cp.async, which takes any number of rows from anywhere. Eight
// threads share four neighbouring rows. Whatever lies past a job's rows only reaches sums that
// nothing reads.
template <class T>
__device__ __forceinline__ void load_a(const Problem& p, const persistent::Tile& tile, Queue queue,
                                       Stages stages) {
  const int thread = threadIdx.x % kGatherThreads, vector = thread % 8, first = thread / 8 * 4;
  const bool takes_scales = kIsFp8<T> && uniform(thread) < kWarpSize;
  const int k_bytes = p.k * sizeof(T);
  const uint32_t row_bytes = p.a.row_stride * sizeof(T);
#pragma unroll 1
  for (;; queue.advance()) {
    queue.consumer_wait();
    const QueuedJob& queued = queue.stage();
    const Job job = uniform(queued.job);
    if (!job.rows) return cp_async_wait_all();
    ScaleCopier scales(p, job.group, job.first_column, kTileColumns, 0);
#pragma unroll 1
    for (int done = 0; done < k_bytes; done += SmemTile::kRowBytes, stages.advance()) {
      const int place = done + 16 * vector, bytes = place < k_bytes ? 16 : 0;
      const char* source = static_cast<const char*>(p.a.data) + (bytes ? place : 0);
      const SmemTile smem = smem_base().below(stages.first_row() + kTileColumns);
      Mbarrier& full = stages.producer_acquire();
      uint32_t targets[4];
      unrolled<4>([&](int i) { targets[i] = smem.vector(first + i, vector); });
#pragma unroll 2
      for (int above = 0; above + first < (p.x_box ? 0 : job.rows); above += kRowsAtOnce) {
        const Packed<8> rows = load_shared(shared_address(queued.a_rows + above + first));
        unrolled<4>([&](int i) {
          cp_async(targets[i] + above * SmemTile::kRowBytes,
                   source + uint64_t{rows.pairs[i]} * row_bytes, bytes);
        });
      }
      if (takes_scales) {
        scales.copy_step(smem.below(tile.columns).address, full, job.rows,
                         [&](int row) { return queued.a_rows[row]; });
      } else {
        full.arrive_after_cp_async();
      }
    }
  }
}

}  // namespace tilewright::gemm::grouped
