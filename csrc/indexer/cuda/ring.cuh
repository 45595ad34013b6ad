// The shared memory through which the first kernel's loader feeds its two warpgroups.
//
// It is a ring for key units, and then one for query units. A stage holds 128 bytes of depth, of a
// tile of tokens and of the weights. A query unit's last stage holds the tile's cosines and sines.
#pragma once

#include "csrc/common/cuda/wgmma.cuh"
#include "csrc/indexer/cuda/params.h"

namespace tilewright::indexer {

constexpr int kTeams = 2;  // the warpgroups that multiply
constexpr int kTeamWarps = kWarpgroupSize / kWarpSize;
constexpr int kTileRows = 2 * kSlabRows;
constexpr int kProductsInStage = Panel::kRowBytes / 32;

template <int kStageCount, int kWeightRows>
struct Ring {
  static constexpr int kStages = kStageCount;
  static constexpr int kStageRows = kTileRows + kWeightRows;

  // A place in the endless sequence of stages.
  struct Cursor {
    int stage = 0, lap = 0;

    __device__ void advance() {
      if (++stage == kStages) stage = 0, ++lap;
    }
    __device__ void advance(int stages) {
      lap += (stage + stages) / kStages;
      stage = (stage + stages) % kStages;
    }
    __device__ Panel tokens() const { return first_panel().below(stage * kStageRows); }
    __device__ Panel weights() const { return tokens().below(kTileRows); }
  };

  Barrier filled[kStages], emptied[kStages];

  __device__ void init(int reading_warps) {
    for (int stage = 0; stage < kStages; ++stage) {
      filled[stage].init(1);
      emptied[stage].init(reading_warps);
    }
  }
};

using KeyRing = Ring<5, kSumColumns>;

// The blocks of a cluster fill each other's stages, so `emptied` counts the warps of both. Its
// first phase ends when they have left the key ring.
using QueryRing = Ring<6, kHeadDim>;

constexpr int kQueryRingRows = QueryRing::kStages * QueryRing::kStageRows;
constexpr int kSharedRows = kQueryRingRows + 2 * kHeadDim;
constexpr int kSharedBytes = kSharedRows * Panel::kRowBytes + Panel::kAlignment;
static_assert(KeyRing::kStages * KeyRing::kStageRows <= kSharedRows);

// Half of the depth of the queries' transposed Hadamard matrix.
__device__ __forceinline__ Panel hadamard_panel(int half) {
  return first_panel().below(kQueryRingRows + half * kHeadDim);
}

struct Shared {
  KeyRing keys;
  QueryRing queries;
  Barrier hadamard_landed;
  Barrier turns[kTeams];  // the other team has asked for the last product of its unit
  alignas(8) float column_scales[kTeams][kHeadDim];
};

constexpr int kKeyStageDepth = Panel::kColumns;
constexpr int kStagesInRun = kRunDepth / kKeyStageDepth;

__device__ __forceinline__ int query_steps(const ProjectParams& p) {
  return ceil_div(p.sizes.rank, Panel::kRowBytes);
}

// Those with rows in a key unit.
__device__ __forceinline__ int key_teams(const ProjectParams& p) {
  return ceil_div(p.plan.key_rows, kSlabRows);
}

// The upper of this thread's two rows in a slab. The other is 8 below.
__device__ __forceinline__ int slab_row() { return warp_index() % kTeamWarps * 16 + lane_row(); }

}  // namespace tilewright::indexer
