// What both kernels are made of: a warp that fills a pipeline in shared memory, and two warpgroups,
// the consumers, that multiply what is in it. A stage holds 128 bytes of K, of tokens and of
// weights.
#pragma once

#include <algorithm>

#include "csrc/common/cuda/pipeline.cuh"
#include "csrc/common/cuda/ptx/tma.cuh"
#include "csrc/common/cuda/ptx/wgmma.cuh"
#include "csrc/indexer/cuda/prolog/params.h"

namespace tilewright::indexer {

constexpr int kConsumerWarps = kWarpgroupSize / kWarpSize;
constexpr int kProducerWarp = kConsumers * kConsumerWarps;
constexpr int kThreads = (kConsumers + 1) * kWarpgroupSize;
constexpr int kConsumerRegisters = 232, kProducerRegisters = 40;

constexpr int kMaxStages = 12;

// Few tokens make for short stages, and so for more of them. An MMA still reads a whole M tile, but
// no result is kept of the rows that are not tokens.
inline OperandShape pipeline_shape(int rows_in_all, int token_rows, int weight_rows,
                                   int pipelines = 1) {
  const int stage_rows = token_rows + weight_rows;
  return {{std::min(rows_in_all / stage_rows, kMaxStages) / pipelines, stage_rows}, token_rows};
}

using Stages = PipelineStage[kMaxStages];

// For all warps. The lanes of one would go one after another, which takes a microsecond.
__device__ __forceinline__ void init(Stages& stages, int readers) {
  static_assert(kMaxStages <= kThreads / kWarpSize);
  const int warp = uniform(warp_index());
  if (elect_one()) stages[warp].init(kWarpSize, readers);
}

// The `index`-th of those that divide the stages and their memory.
class OperandPipeline : public Pipeline<DynamicState> {
 public:
  __device__ OperandPipeline(Stages& stages, const OperandShape& shape, int index = 0)
      : Pipeline(stages + index * shape.stages, shape),
        shape_(shape),
        first_{uniform(smem_base().below(index * shape.stages * shape.stage_rows).address)} {}

  __device__ SmemTile tokens() const { return first_.below(index() * shape_.stage_rows); }
  __device__ SmemTile weights() const { return tokens().below(shape_.token_rows); }

  // For a stage that TMA is to fill with so many `rows`.
  __device__ Mbarrier& producer_acquire(int rows) const {
    Mbarrier& full = Pipeline::producer_acquire();
    if (elect_one()) full.arrive_and_expect_tx<kWarpSize>(rows * SmemTile::kRowBytes);
    return full;
  }

 private:
  const OperandShape& shape_;
  const SmemTile first_;
};

// Some tokens. The last tile moves back to end with the batch, since TMA is slow to fill rows with
// zeros. Its first rows then repeat those of the tile before.
struct Tile {
  int first_token, repeated_rows, rows;

  __device__ Tile(int index, int rows, int tokens)
      : first_token(index * rows + rows < tokens ? index * rows : tokens - rows),
        repeated_rows(index * rows - first_token),
        rows(rows) {}

  __device__ bool owns(int row) const { return row >= repeated_rows && row < rows; }
};

// Where project.cu stores a column of a token's sums. Of each 16, vector t has columns 2t, 2t + 1,
// 2t + 8 and 2t + 9.
__device__ __forceinline__ int place_of_sum(int column) {
  return column / 16 * 16 + column % 8 / 2 * 4 + column % 16 / 8 * 2 + column % 2;
}

// A thread has two rows of an MMA, and `half` says which.
__device__ __forceinline__ int m_tile_row(int half) {
  return warp_index() % kConsumerWarps * 16 + 8 * half + lane_row();
}

}  // namespace tilewright::indexer
