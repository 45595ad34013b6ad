// The stages in shared memory through which a persistent kernel's operands pass, and its tile.
#pragma once

#include "csrc/common/cuda/gemm/tile_scheduler.cuh"
#include "csrc/common/cuda/gemm/tma_store.cuh"

namespace tilewright::gemm::persistent {

constexpr int kMBlockRows = 64;
constexpr int kMaxConsumers =
    2;  // of warpgroups that multiply: they take a tile's M blocks in turn
constexpr int kMaxStages = 16;
constexpr int kSharedBytes = 226 * 1024;

// A block's tile, and how it spends its shared memory.
struct Tile {
  int m_blocks;
  int columns;       // a multiple of 8
  int down, across;  // the blocks of a cluster: 1, 2 or 4 each way
  int stages = 0;
  int places = 0;  // in each store buffer

  __host__ __device__ int rows() const { return m_blocks * kMBlockRows; }
  __host__ __device__ int consumers() const { return std::min(m_blocks, +kMaxConsumers); }
  __host__ __device__ int consumer_threads() const { return consumers() * kWarpgroupSize; }
  __host__ __device__ int cluster() const { return down * across; }
  __host__ __device__ int warps_of_m_blocks() const { return 4 * m_blocks * cluster(); }
  __host__ __device__ int stage_rows() const { return rows() + columns; }  // of a, then of b
  __host__ __device__ int pipeline_rows() const { return stages * stage_rows(); }

  // Of this block. The grid is one cluster high, and CUDA's own answers take a division each.
  __device__ int worker() const { return blockIdx.x >> (down / 2); }  // log2, of 1, 2 or 4
  __device__ int place_down() const { return blockIdx.x & (down - 1); }
  __device__ int place_across() const { return blockIdx.y; }

  int shared_bytes() const {
    return pipeline_rows() * SmemTile::kRowBytes + consumers() * places * kSubtileBytes +
           SmemTile::kAlignment;
  }

  // How many fit beside store buffers of so many `subtiles`.
  int stages_beside(int subtiles) const {
    const int room = kSharedBytes - SmemTile::kAlignment - consumers() * subtiles * kSubtileBytes;
    return std::min(room / (stage_rows() * SmemTile::kRowBytes), +kMaxStages);
  }
};

struct Stage {
  Mbarrier full;   // in this block
  Mbarrier empty;  // by the warps of the whole cluster
};

// What the producer of a tells the warpgroups with a work tile's first step, which spares them the
// schedule's divisions and registers.
struct Job {
  WorkTile work;  // with the block's own tile
  bool is_last;
};

// Barriers beyond those of `warpgroup_sync`.
enum NamedBarrier {
  kLastSteps = 4,  // of a wide tile
  kFirstJob,  // which comes ahead of its step, so that the warpgroups find their loop meanwhile
};

struct Shared {
  static constexpr int kJobs = kMaxStages + 4;  // more than a producer can be ahead

  Stage stages[kMaxStages];
  Job jobs[kJobs];
  float4 zeros;
};

// A place in the pipeline. Each producer and each warpgroup has one of its own.
class PipelineState {
 public:
  __device__ PipelineState(const Tile& tile, Stage* stages)
      : tile_(tile),
        stages_(static_cast<Stage*>(__cvta_shared_to_generic(uniform(shared_address(stages))))) {}

  __device__ Stage& stage() const { return stages_[index_]; }
  __device__ int first_row() const { return first_row_; }
  __device__ int phase() const { return phase_; }
  __device__ int steps_left_in_phase() const { return tile_.stages - index_; }

  // By at most the steps that are left in this turn.
  __device__ void advance(int steps = 1) {
    first_row_ += steps * tile_.stage_rows();
    if ((index_ += steps) == tile_.stages) index_ = 0, first_row_ = 0, ++phase_;
  }

 private:
  const Tile& tile_;
  Stage* const stages_;
  int index_ = 0, first_row_ = 0, phase_ = 0;
};

}  // namespace tilewright::gemm::persistent
