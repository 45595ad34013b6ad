// In fp8 a head weight includes its query's scale. The consumers cannot wait for the first kernel's
// sums, so they store the scales alone, and two spare warps multiply those by the weights.
#pragma once

#include "csrc/common/cuda/ptx/pdl.cuh"
#include "csrc/indexer/cuda/prolog/quantiser.cuh"
#include "csrc/indexer/cuda/prolog/schedule.cuh"

namespace tilewright::indexer {

// How far a block's consumers are, told by the units that they have `left`. They may be any number
// of units ahead of a waiting warp, so each barrier serves once: at 0, 1, 2, 4, 8 and so on.
class Progress {
 public:
  // For one whole warp.
  __device__ void init() { barriers_[lane_index()].init(kConsumers * kConsumerWarps); }

  __device__ void report(int left) {
    if ((left & (left - 1)) == 0) barrier(left).arrive_as_warp();
  }

  __device__ void wait(int left) { barrier(left).wait(0); }

 private:
  __device__ Mbarrier& barrier(int left) { return barriers_[32 - __clz(left)]; }

  Mbarrier barriers_[kWarpSize];
};

// For one whole warp, which has that M tile of each unit.
__device__ __forceinline__ void fold_head_weights(const EncodeParams& p, Progress& progress,
                                                  int m_tile) {
  constexpr int kRows = kMTileRows / kWarpSize;
  const Schedule schedule(p);
  const int units = schedule.size();
  pdl_wait();
#pragma unroll 1
  for (int n = 0; n < units; ++n) {
    const Unit unit = schedule[n];
    if (m_tile >= unit.m_tiles) continue;
    const Tile tile = unit.m_tile(p, m_tile);
    const auto row = [&](int i) { return i * kWarpSize + lane_index(); };
    const int64_t pitch = p.parts * kSumColumns;
    const float* terms =
        p.sums + (tile.first_token + row(0)) * pitch + place_of_sum(kHeadDim + unit.head);
    float sums[kRows] = {};
#pragma unroll 4
    for (int part = 0; part < p.parts; ++part, terms += kSumColumns) {
      unrolled<kRows>(
          [&](int i) { sums[i] += tile.owns(row(i)) ? __ldcg(terms + i * kWarpSize * pitch) : 0; });
    }
    progress.wait(units - 1 - n);
    const auto weight = [&](int i) {
      return &Row{uint32_t(tile.first_token + row(i)), uint32_t(unit.head)}.scale<float>(p.queries);
    };
    float scales[kRows];
    unrolled<kRows>([&](int i) { scales[i] = tile.owns(row(i)) ? __ldcg(weight(i)) : 0; });
    unrolled<kRows>([&](int i) {
      if (tile.owns(row(i))) *weight(i) = head_weight(p, sums[i]) * scales[i];
    });
  }
}

}  // namespace tilewright::indexer
