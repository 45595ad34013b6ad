// What the warps of an `overlap` kernel share: its tile, its pipeline and its queue of jobs.
#pragma once

#include "csrc/common/cuda/gemm/problem.h"
#include "csrc/common/cuda/pipeline.cuh"
#include "csrc/common/cuda/ptx/tma.cuh"

namespace tilewright::gemm::overlap {

constexpr int kSide = 128;  // a tile's columns, and a step's values of K
constexpr int kTurn = 4;    // steps; a job of fewer is short
constexpr int kWarpRows = 16, kConsumerRows = 4 * kWarpRows, kMaxConsumers = 3;

// Two consumers have the registers for two parts each. Three have one, and cover for each other.
// Their tile asks less of the L2, but wastes more on a short job.
template <int kCount>
struct Tile {
  static constexpr int kConsumers = kCount, kWarps = 4 * kCount, kRows = kCount * kConsumerRows;
  static constexpr int kParts = kCount == 2 ? 2 : 1, kStages = kCount == 2 ? 6 : 4;
  static constexpr int kConsumerRegisters = kCount == 2 ? 232 : 160;
  static constexpr int kProducerRegisters = kCount == 2 ? 40 : 32;
  static constexpr int kStageRows = kSide + kRows;  // of b, and then of a

  using Stages = Pipeline<StaticState<kStages>>;
};

// A tile. One with no rows ends a block's work.
struct Job {
  int batch, row, rows, column;
};

struct QueuedJob : PipelineStage {
  Job job;
};

constexpr int kQueuedJobs = 2;
using Queue = Pipeline<StaticState<kQueuedJobs>, QueuedJob>;

__device__ __forceinline__ Job take_job(Queue& queue) {
  queue.consumer_wait();
  __syncwarp();  // no lane may still wait once the slot can move on
  Job job = {};
  if (lane_index() == 0) job = queue.stage().job, queue.stage().empty.arrive();
  queue.advance();
  return uniform(job);
}

// What an epilogue reads goes through a pipeline of one stage.
using VectorStage = Pipeline<StaticState<1>>;

template <class Design>
constexpr bool kHasVectors = !std::is_empty_v<typename Design::Vectors>;

template <class Design>
struct Shared {
  PipelineStage stages[Design::kStages], vector_stage;
  QueuedJob queue[kQueuedJobs];
  typename Design::Vectors vectors;
};

struct Maps {
  CUtensorMap a[kMaxConsumers] = {};  // for the rows of one consumer, and of more
  CUtensorMap b, out;

  // `a` and `out` have one matrix if they have no batch stride.
  Maps(const Problem& p, int consumers, int out_rows)
      : b(map_operand(p, p.b, p.n, kSide)),
        out(map_matrices(2, {p.out.batch_stride ? p.batches : 1, out_rows, p.n}, p.out.batch_stride,
                         p.out.row_stride, kWarpRows)) {
    for (int i = 0; i < consumers; ++i) a[i] = map_operand(p, p.a, p.m, (i + 1) * kConsumerRows);
  }

  void retarget(const Problem& p) {
    for (CUtensorMap& map : a) tilewright::retarget(map, p.a.data);
    tilewright::retarget(b, p.b.data), tilewright::retarget(out, p.out.data);
  }
};

}  // namespace tilewright::gemm::overlap
