// What both kernels are made of: a warp that fills a ring in shared memory, and two warpgroups, the
// teams, that multiply what is in it. A stage holds 128 bytes of depth, of tokens and of weights.
#pragma once

#include <algorithm>

#include "csrc/common/cuda/tma.cuh"
#include "csrc/common/cuda/wgmma.cuh"
#include "csrc/indexer/cuda/params.h"

namespace tilewright::indexer {

constexpr int kTeamWarps = kWarpgroupSize / kWarpSize;
constexpr int kLoaderWarp = kTeams * kTeamWarps;
constexpr int kThreads = (kTeams + 1) * kWarpgroupSize;
constexpr int kTeamRegisters = 232, kLoaderRegisters = 40;

constexpr int kProductsInStage = kStageBytes / 32;
constexpr int kMaxStages = 13;

// Few tokens make for short stages, and so for more of them. A product still reads a whole slab,
// but no result is kept of the rows that are not tokens.
inline RingShape ring_shape(int rows_in_all, int token_rows, int weight_rows) {
  const int stage_rows = token_rows + weight_rows;
  return {std::min(rows_in_all / stage_rows, kMaxStages), token_rows, stage_rows};
}

struct Ring {
  Barrier filled[kMaxStages], emptied[kMaxStages];

  // For one whole warp.
  __device__ void init(int reading_teams) {
    if (lane_index() >= kMaxStages) return;
    filled[lane_index()].init(1);
    emptied[lane_index()].init(reading_teams * kTeamWarps);
  }
};

// A warp's place in the endless sequence of stages.
class Cursor {
 public:
  __device__ Cursor(Ring& ring, const RingShape& shape) : ring_(ring), shape_(shape) {
    first_.address = uniform(first_panel().address);
  }

  __device__ Panel tokens() const { return first_.below(stage_ * shape_.stage_rows); }
  __device__ Panel weights() const { return tokens().below(shape_.token_rows); }

  // Waits for the stage to be empty, and returns the barrier on which `rows` rows are to land.
  __device__ Barrier& claim(int rows) const {
    if (lap_) emptied().wait(lap_ - 1);
    if (is_elected()) ring_.filled[stage_].arrive_expecting(rows * Panel::kRowBytes);
    return ring_.filled[stage_];
  }

  __device__ void await_filled() const { ring_.filled[stage_].wait(lap_); }
  __device__ Barrier& emptied() const { return ring_.emptied[stage_]; }

  __device__ void advance() {
    if (++stage_ == shape_.stages) stage_ = 0, ++lap_;
  }
  __device__ void advance(int stages) {
#pragma unroll 1
    for (stage_ += stages; stage_ >= shape_.stages; stage_ -= shape_.stages) ++lap_;
  }

 private:
  Ring& ring_;
  const RingShape& shape_;
  Panel first_;
  int stage_ = 0, lap_ = 0;
};

// Some tokens. The last tile moves back to end with the batch, since the copy engine is slow to
// fill rows with zeros. Its first rows then repeat those of the tile before.
struct Tile {
  int first_token, repeated_rows, rows;

  __device__ Tile(int index, int rows, int tokens)
      : first_token(index * rows + rows < tokens ? index * rows : tokens - rows),
        repeated_rows(index * rows - first_token),
        rows(rows) {}

  __device__ bool owns(int row) const { return row >= repeated_rows && row < rows; }
};

// A thread has two rows of a product, and `half` says which.
__device__ __forceinline__ int slab_row(int half) {
  return warp_index() % kTeamWarps * 16 + 8 * half + lane_row();
}

}  // namespace tilewright::indexer
