// The warps that fill a stage: with a tile's columns of b, then a job's rows of a, then any scales.
// Whatever lies past a job's rows only reaches sums that nothing reads.
//
// Beside busy tensor cores a warp issues about one instruction in 8 cycles, so each loop has all
// that it needs ready in registers.
#pragma once

#include "csrc/gemm/cuda/grouped/jobs.cuh"

namespace tilewright::gemm::grouped {

using Stages = Pipeline<DynamicState>;

constexpr int kCopyingThreads = 2 * kWarpSize;

struct Maps {
  CUtensorMap b;
  CUtensorMap a[kMaxTileRows / kRowsAtOnce];  // for each multiple of `kRowsAtOnce`

  void retarget(const Problem& p) {
    tilewright::retarget(b, p.b.data);
    for (CUtensorMap& map : a) tilewright::retarget(map, p.a.data);
  }
};

// One warp brings b by TMA, and a too unless it is copied. If tiles are dealt on demand, it asks
// for the next as late as is free of cost, so that blocks end evenly.
template <class T>
__device__ __forceinline__ void load_tiles(const Problem& p, const Maps& maps, Queue queue,
                                           Stages stages) {
  constexpr int kTileK = SmemTile::kRowBytes / sizeof(T), kStepsOfNotice = 6;
  const SmemTile first = uniform(smem_base());
#pragma unroll 1
  for (;; queue.advance()) {
    queue.stage().found.wait(queue.phase());
    const Job job = uniform(queue.stage().job);
    if (!job.rows) return;
    const int boxes = p.copies_a ? 0 : ceil_div(job.rows, kRowsAtOnce);
    const uint64_t policy = job.is_whole_group ? evict_first() : evict_normally();
    const auto load = [&](int k, int end) {
#pragma unroll 1
      for (; k < end; k += kTileK, stages.advance()) {
        PipelineStage& stage = stages.stage();
        stage.empty.wait(stages.phase() - 1);
        if (!elect_one()) continue;
        const SmemTile smem = first.below(stages.first_row());
        stage.full.arrive_and_expect_tx((p.tile_n + boxes * kRowsAtOnce) * SmemTile::kRowBytes);
        tma_load(smem, maps.b, {job.group, job.first_column, k}, stage.full, policy);
        if (boxes) {
          tma_load(smem.below(p.tile_n), maps.a[boxes - 1], Coord3{0, job.first_row, k},
                   stage.full);
        }
      }
    };
    const int asks_at = max(ceil_div(p.k, kTileK) - kStepsOfNotice, 0) * kTileK;
    load(0, asks_at);
    if (p.deals_on_demand) named_barrier_arrive(kWantsJob, 2 * kWarpSize);
    load(asks_at, p.k);
    queue.stage().empty.arrive();
  }
}

// Has the L2 fetch the start of the block's first tile of b while the kernel ahead ends. A layer's
// later projections find their offsets ready by then, and a wrong guess costs an idle memory
// little.
template <class T>
__device__ __forceinline__ void prefetch_first_tile(const Problem& p, const Schedule& schedule,
                                                    const Maps& maps) {
  constexpr int kTileK = SmemTile::kRowBytes / sizeof(T), kEarlySteps = 4;
  const Job job = GroupWalk<true>(p, schedule).find(blockIdx.x);
  if (!job.rows || !elect_one()) return;
  if (kIsFp8<T>) prefetch_line(b_scales_of(p, job));
#pragma unroll 1
  for (int k = 0; k < min(p.k, kEarlySteps * kTileK); k += kTileK)
    tma_prefetch(maps.b, Coord3{job.group, job.first_column, k});
}

// A thread's copies of a job's rows by cp.async, which takes any number of them from anywhere.
// Eight threads share a row.
template <class T, int kMaxRows>
class RowCopier {
 public:
  __device__ RowCopier(const Problem& p, const QueuedJob& queued, int thread)
      : row_bytes_(p.a.row_stride * sizeof(T)),
        source_(static_cast<const char*>(p.a.data) + thread % 8 * 16),
        bytes_left_(p.k * sizeof(T) - thread % 8 * 16),
        place_(SmemTile{0}.vector(thread / 8, thread % 8)) {
    unrolled<kMaxRows / 8>([&](int i) { rows_[i] = queued.a_rows[8 * i + thread / 8]; });
  }

  __device__ __forceinline__ void copy_step(SmemTile smem, int rows) {
    const int bytes = bytes_left_ > 0 ? 16 : 0;
    // As it varies, each address stays one instruction. ptxas would take a constant product apart.
    const uint32_t row_bytes = bytes ? row_bytes_ : 0;
#pragma unroll
    for (int row = 0; row < kMaxRows; row += 8) {
      if ((row == 8 || row % kRowsAtOnce == 0) && row && row >= rows) break;
      const uint64_t offset = uint64_t{rows_[row / 8]} * row_bytes;
      cp_async(smem.below(row).address + place_, source_ + offset, bytes);
    }
    source_ += SmemTile::kRowBytes, bytes_left_ -= SmemTile::kRowBytes;
  }

 private:
  const uint32_t row_bytes_;
  const char* source_;
  int bytes_left_;
  const uint32_t place_;
  uint32_t rows_[kMaxRows / 8];
};

// The same for its scales, as `SwappedBlockFactors` reads them: word 0 is b's, and the rows'
// follow. A few rows thus take one instruction, which their short steps can just spare.
template <int kMaxRows>
class RowScaleCopier {
 public:
  __device__ RowScaleCopier(const Problem& p, const QueuedJob& queued, int thread)
      : p_(p),
        thread_(thread),
        first_place_(thread ? scale_offset(thread - 1) : 0),
        first_stride_(thread ? p.a_scales.column_stride : p.b_scales.column_stride) {
    unrolled<kEach>([&](int i) {
      const int row = queued.a_rows[max(i * kCopyingThreads + thread - 1, 0)];
      words_[i] = static_cast<const float*>(p.a_scales.data) + row * p.a_scales.row_stride;
    });
    if (thread == 0) words_[0] = b_scales_of(p, queued.job);
  }

  __device__ __forceinline__ void copy_step(uint32_t target, int rows) {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (i && i * kCopyingThreads > rows) break;
      const int word = i * kCopyingThreads + thread_;
      cp_async_word(target + (i ? scale_offset(word - 1) : first_place_), words_[i], word <= rows);
      words_[i] += i ? p_.a_scales.column_stride : first_stride_;
    }
  }

 private:
  static constexpr int kEach = ceil_div(1 + kMaxRows, kCopyingThreads);

  const Problem& p_;
  const int thread_, first_place_;
  const int64_t first_stride_;
  const float* words_[kEach];
};

// `kCopyingThreads` threads bring what TMA does not. Each arrives on a stage's `full`.
template <class T, int kMaxRows>
__device__ __forceinline__ void copy_rows(const Problem& p, Queue queue, Stages stages) {
  const int thread = threadIdx.x % kCopyingThreads;
  const int steps = ceil_div(p.k, SmemTile::kRowBytes / sizeof(T));
  const SmemTile first = uniform(smem_base().below(p.tile_n));
#pragma unroll 1
  for (;; queue.advance()) {
    queue.consumer_wait();
    const int rows = uniform(queue.stage().job.rows);
    if (!rows) return cp_async_wait_all();
    RowCopier<T, kMaxRows> values(p, queue.stage(), thread);
    RowScaleCopier<kIsFp8<T> ? kMaxRows : 0> scales(p, queue.stage(), thread);
#pragma unroll 1
    for (int left = steps; left > 0; --left, stages.advance()) {
      PipelineStage& stage = stages.stage();
      const SmemTile smem = first.below(stages.first_row());
      stage.empty.wait(stages.phase() - 1);
      if constexpr (kIsFp8<T>) scales.copy_step(smem.below(p.tile_m).address, rows);
      if (p.copies_a) values.copy_step(smem, rows);
      stage.full.arrive_after_cp_async();
    }
    queue.stage().empty.arrive();
  }
}

}  // namespace tilewright::gemm::grouped
