// The stages in shared memory through which a persistent kernel's operands pass, and its tile.
#pragma once

#include "csrc/gemm/cuda/outbox.cuh"
#include "csrc/gemm/cuda/schedule.cuh"

namespace tilewright::gemm::persistent {

constexpr int kStripRows = 64;
constexpr int kMaxGroups = 2;  // of warpgroups that multiply: they take a tile's strips in turn
constexpr int kMaxStages = 16;
constexpr int kSharedBytes = 226 * 1024;

// A block's tile, and how it spends its shared memory.
struct Tile {
  int strips;
  int columns;       // a multiple of 8
  int down, across;  // the blocks of a cluster: 1, 2 or 4 each way
  int stages = 0;
  int places = 0;  // in each outbox

  __host__ __device__ int rows() const { return strips * kStripRows; }
  __host__ __device__ int groups() const { return std::min(strips, +kMaxGroups); }
  __host__ __device__ int multiplying_threads() const { return groups() * kWarpgroupSize; }
  __host__ __device__ int cluster() const { return down * across; }
  __host__ __device__ int warps_of_strips() const { return 4 * strips * cluster(); }
  __host__ __device__ int stage_rows() const { return rows() + columns; }  // of a, then of b
  __host__ __device__ int ring_rows() const { return stages * stage_rows(); }

  // Of this block. The grid is one cluster high, and CUDA's own answers take a division each.
  __device__ int worker() const { return blockIdx.x >> (down / 2); }  // log2, of 1, 2 or 4
  __device__ int place_down() const { return blockIdx.x & (down - 1); }
  __device__ int place_across() const { return blockIdx.y; }

  int shared_bytes() const {
    return ring_rows() * Panel::kRowBytes + groups() * places * kSlabBytes + Panel::kAlignment;
  }

  // How many fit beside outboxes of so many `slabs`.
  int stages_beside(int slabs) const {
    const int room = kSharedBytes - Panel::kAlignment - groups() * slabs * kSlabBytes;
    return std::min(room / (stage_rows() * Panel::kRowBytes), +kMaxStages);
  }
};

struct Stage {
  Barrier landed;  // in this block
  Barrier used;    // by the warps of the whole cluster
};

// What the loader of a tells the warpgroups with a unit's first step, which spares them the
// schedule's divisions and registers.
struct Job {
  Unit unit;  // with the block's own tile
  bool is_last;
};

// Barriers beyond those of `warpgroup_sync`.
enum Meeting {
  kLastSteps = 4,  // of a wide tile
  kFirstJob,  // which comes ahead of its step, so that the warpgroups find their loop meanwhile
};

struct Shared {
  static constexpr int kJobs = kMaxStages + 4;  // more than a loader can be ahead

  Stage stages[kMaxStages];
  Job jobs[kJobs];
  float4 zeros;
};

// A place in the ring. Each loader and each warpgroup has one of its own.
class Cursor {
 public:
  __device__ Cursor(const Tile& tile, Stage* stages)
      : tile_(tile),
        stages_(static_cast<Stage*>(__cvta_shared_to_generic(uniform(shared_address(stages))))) {}

  __device__ Stage& stage() const { return stages_[index_]; }
  __device__ int first_row() const { return first_row_; }
  __device__ int turn() const { return turn_; }
  __device__ int steps_left_in_turn() const { return tile_.stages - index_; }

  // By at most the steps that are left in this turn.
  __device__ void advance(int steps = 1) {
    first_row_ += steps * tile_.stage_rows();
    if ((index_ += steps) == tile_.stages) index_ = 0, first_row_ = 0, ++turn_;
  }

 private:
  const Tile& tile_;
  Stage* const stages_;
  int index_ = 0, first_row_ = 0, turn_ = 0;
};

}  // namespace tilewright::gemm::persistent
