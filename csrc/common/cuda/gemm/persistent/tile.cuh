// A persistent kernel's tile, and what its producers and consumers share.
#pragma once

#include "csrc/common/cuda/gemm/tail.cuh"
#include "csrc/common/cuda/gemm/tile_scheduler.cuh"
#include "csrc/common/cuda/gemm/tma_store.cuh"
#include "csrc/common/cuda/pipeline.cuh"

namespace tilewright::gemm::persistent {

constexpr int kMBlockRows = 64;
constexpr int kMaxConsumers = 2;  // they take a tile's M blocks in turn
constexpr int kMaxStages = 16;
constexpr int kSharedBytes = 226 * 1024;

// A block's tile, and how it spends its shared memory.
struct Tile {
  int m_blocks;
  int columns;                  // a multiple of 8
  int down, across;             // the blocks of a cluster: 1, 2 or 4 each way
  PipelineShape pipeline = {};  // a stage has the rows of a, and then those of b
  int places = 0;               // in each store buffer

  __host__ __device__ int rows() const { return m_blocks * kMBlockRows; }
  __host__ __device__ int consumers() const { return std::min(m_blocks, +kMaxConsumers); }
  __host__ __device__ int consumer_threads() const { return consumers() * kWarpgroupSize; }
  __host__ __device__ int cluster() const { return down * across; }
  __host__ __device__ int warps_of_m_blocks() const { return 4 * m_blocks * cluster(); }

  // Of this block. The grid is one cluster high, and CUDA's own answers take a division each.
  __device__ int worker() const { return blockIdx.x >> (down / 2); }  // log2, of 1, 2 or 4
  __device__ int place_down() const { return blockIdx.x & (down - 1); }
  __device__ int place_across() const { return blockIdx.y; }

  int shared_bytes() const {
    return pipeline.rows() * SmemTile::kRowBytes + consumers() * places * kSubtileBytes +
           SmemTile::kAlignment;
  }

  // How many fit in `bytes`, beside store buffers of so many `subtiles`.
  int stages_beside(int subtiles, int bytes) const {
    const int room = bytes - SmemTile::kAlignment - consumers() * subtiles * kSubtileBytes;
    return std::min(room / (pipeline.stage_rows * SmemTile::kRowBytes), +kMaxStages);
  }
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
  kProducersMayStart,
  kConsumersMayStart,
  kFirstJob,  // which comes ahead of its step, so that the warpgroups find their loop meanwhile
  kTailConsumers,  // for a tail's own use
  kScalesMayLoad,
};

struct Shared {
  static constexpr int kJobs = kMaxStages + 4;  // more than a producer can be ahead

  PipelineStage stages[kMaxStages];  // the warps of the whole cluster empty each
  Job jobs[kJobs];
  float4 zeros;
  PipelineStage tail;  // by which the two producers and the tail's warp take turns at the pipeline
  int tail_steps;      // of the producers' work tile
};

// Warps 2 and 3 initialise the mbarriers, and these follow `cluster_arrive_after_init`. With no
// cluster, `cluster_wait` would become a barrier of the whole block at several instructions, which
// compute-sanitizer reports as divergence.
__device__ __forceinline__ void await_init(const Tile& tile, NamedBarrier barrier, int threads) {
  tile.cluster() > 1 ? cluster_wait() : named_barrier_sync(barrier, threads + 2 * kWarpSize);
}
__device__ __forceinline__ void announce_init(const Tile& tile) {
  if (tile.cluster() > 1) return cluster_wait();
  named_barrier_arrive(kProducersMayStart, 4 * kWarpSize);
  named_barrier_arrive(kConsumersMayStart, tile.consumer_threads() + 2 * kWarpSize);
}

// With the barriers' address in a uniform register.
__device__ __forceinline__ Pipeline<DynamicState> pipeline_of(const Tile& tile, Shared& shared) {
  const uint32_t address = uniform(shared_address(shared.stages));
  return {static_cast<PipelineStage*>(__cvta_shared_to_generic(address)), tile.pipeline};
}

}  // namespace tilewright::gemm::persistent
