// What both kernels are made of: a warp that fills a pipeline in shared memory, and two warpgroups,
// the consumers, that multiply what is in it. A stage holds 128 bytes of K, of tokens and of
// weights.
#pragma once

#include <algorithm>

#include "csrc/common/cuda/ptx/tma.cuh"
#include "csrc/common/cuda/ptx/wgmma.cuh"
#include "csrc/indexer/cuda/params.h"

namespace tilewright::indexer {

constexpr int kConsumerWarps = kWarpgroupSize / kWarpSize;
constexpr int kProducerWarp = kConsumers * kConsumerWarps;
constexpr int kThreads = (kConsumers + 1) * kWarpgroupSize;
constexpr int kConsumerRegisters = 232, kProducerRegisters = 40;

constexpr int kMmasInStage = kStageBytes / 32;
constexpr int kMaxStages = 13;

// Few tokens make for short stages, and so for more of them. An MMA still reads a whole M tile,
// but no result is kept of the rows that are not tokens.
inline PipelineShape pipeline_shape(int rows_in_all, int token_rows, int weight_rows) {
  const int stage_rows = token_rows + weight_rows;
  return {std::min(rows_in_all / stage_rows, kMaxStages), token_rows, stage_rows};
}

struct Pipeline {
  Mbarrier full[kMaxStages], empty[kMaxStages];

  // For one whole warp.
  __device__ void init(int reading_consumers) {
    if (lane_index() >= kMaxStages) return;
    full[lane_index()].init(1);
    empty[lane_index()].init(reading_consumers * kConsumerWarps);
  }
};

// A warp's place in the endless sequence of stages.
class PipelineState {
 public:
  __device__ PipelineState(Pipeline& pipeline, const PipelineShape& shape)
      : pipeline_(pipeline), shape_(shape) {
    first_.address = uniform(smem_base().address);
  }

  __device__ SmemTile tokens() const { return first_.below(stage_ * shape_.stage_rows); }
  __device__ SmemTile weights() const { return tokens().below(shape_.token_rows); }

  // Waits for the stage to be empty, and returns the barrier on which `rows` rows are to land.
  __device__ Mbarrier& producer_acquire(int rows) const {
    if (phase_) empty().wait(phase_ - 1);
    if (elect_one()) pipeline_.full[stage_].arrive_and_expect_tx(rows * SmemTile::kRowBytes);
    return pipeline_.full[stage_];
  }

  __device__ void consumer_wait() const { pipeline_.full[stage_].wait(phase_); }
  __device__ Mbarrier& empty() const { return pipeline_.empty[stage_]; }

  __device__ void advance() {
    if (++stage_ == shape_.stages) stage_ = 0, ++phase_;
  }
  __device__ void advance(int stages) {
#pragma unroll 1
    for (stage_ += stages; stage_ >= shape_.stages; stage_ -= shape_.stages) ++phase_;
  }

 private:
  Pipeline& pipeline_;
  const PipelineShape& shape_;
  SmemTile first_;
  int stage_ = 0, phase_ = 0;
};

// Some tokens. The last tile moves back to end with the batch, since TMA is slow to
// fill rows with zeros. Its first rows then repeat those of the tile before.
struct Tile {
  int first_token, repeated_rows, rows;

  __device__ Tile(int index, int rows, int tokens)
      : first_token(index * rows + rows < tokens ? index * rows : tokens - rows),
        repeated_rows(index * rows - first_token),
        rows(rows) {}

  __device__ bool owns(int row) const { return row >= repeated_rows && row < rows; }
};

// A thread has two rows of an MMA, and `half` says which.
__device__ __forceinline__ int m_tile_row(int half) {
  return warp_index() % kConsumerWarps * 16 + 8 * half + lane_row();
}

}  // namespace tilewright::indexer
