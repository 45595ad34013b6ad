// The stages in shared memory through which a linear kernel's operands pass, and its tile.
#pragma once

#include "csrc/gemm/cuda/outbox.cuh"
#include "csrc/gemm/cuda/schedule.cuh"

namespace tilewright::gemm::linear {

constexpr int kPair = 2;  // blocks in a cluster
constexpr int kMostStages = 12;

__device__ __forceinline__ int rank() { return blockIdx.x % kPair; }

// A block's tile, and how it spends its shared memory.
struct Tile {
  int groups;      // warpgroups that multiply, 1 or 2: each has 64 rows
  int columns;     // a multiple of 16
  bool shares_a;   // with the other block of its pair, which otherwise has the same rows of b
  int stage_rows;  // of a, then of b
  int stages;
  int places;  // in each outbox

  __host__ __device__ int rows() const { return 64 * groups; }
  __host__ __device__ int ring_rows() const { return stages * stage_rows; }
  int shared_bytes() const {
    return ring_rows() * Panel::kRowBytes + groups * places * kSlabBytes + Panel::kAlignment;
  }
};

struct Stage {
  Barrier landed;  // in this block
  Barrier used;    // by the warps of both blocks
};

// What the loader of a tells the warpgroups with a unit's first step, which spares them the
// schedule's divisions and registers.
struct Job {
  Unit unit;  // with the block's own tile
  bool is_last;
};

struct Shared {
  static constexpr int kJobs = kMostStages + 4;  // more than a loader can be ahead

  Stage stages[kMostStages];
  Job jobs[kJobs];
};

// A place in the ring. The loader and each warpgroup have one of their own.
class Cursor {
 public:
  __device__ Cursor(const Tile& tile, Stage* stages) : tile_(tile), stages_(stages) {}

  __device__ Stage& stage() const { return stages_[index_]; }
  __device__ int first_row() const { return index_ * tile_.stage_rows; }
  __device__ int turn() const { return turn_; }

  __device__ void advance() {
    if (++index_ == tile_.stages) index_ = 0, ++turn_;
  }

 private:
  const Tile& tile_;
  Stage* const stages_;
  int index_ = 0, turn_ = 0;
};

}  // namespace tilewright::gemm::linear
