// In fp8 a head weight includes its query's scale. The consumers cannot wait for the first kernel's
// sums, so they store the scales alone, and two spare warps multiply those by the weights.
#pragma once

#include "csrc/common/cuda/ptx/pdl.cuh"
#include "csrc/indexer/cuda/prolog/rows.cuh"
#include "csrc/indexer/cuda/prolog/schedule.cuh"

namespace tilewright::indexer {

// How far a consumer is, told by the units that it has left. It may be any number of units ahead of
// a waiting warp, so each barrier serves once: at 64, 32 and so on down to 1, and at 0. Lane i of a
// whole warp looks after barrier i.
class Progress {
 public:
  static constexpr int kBarriers = 8;

  __device__ void init(int index) { barriers_[index].init(kConsumerWarps); }

  // That the scales of the block's `n`-th unit are stored.
  __device__ void report(const Schedule& schedule, int n) {
    __syncwarp();
    if (is_ahead(schedule, n) && !is_ahead(schedule, n + kConsumers))
      barriers_[lane_index()].arrive();
  }

  // For the first report that covers that unit.
  __device__ void wait(const Schedule& schedule, int n) {
    barriers_[__popc(__ballot_sync(kAllLanes, is_ahead(schedule, n))) - 1].wait(0);
  }

 private:
  // Whether this lane's barrier is for that unit, or for a later one.
  __device__ static bool is_ahead(const Schedule& schedule, int n) {
    const int left = (1 << lane_index() % kBarriers) / 2;
    return lane_index() < kBarriers && schedule.has(n + kConsumers * left);
  }

  Mbarrier barriers_[kBarriers];
};

// Of a token, in order, with several loads at a time.
__device__ __forceinline__ float add_weight_parts(const EncodeParams& p, int token, int head) {
  constexpr int kAtOnce = 8;
  const float* terms =
      p.sums + int64_t{token} * p.parts * kSumColumns + place_of_sum(kHeadDim + head);
  float sum = 0;
#pragma unroll 1
  for (int left = p.parts; left > 0; left -= kAtOnce, terms += kAtOnce * kSumColumns) {
    float own[kAtOnce] = {};
    unrolled<kAtOnce>([&](int i) {
      if (i < left) own[i] = terms[i * kSumColumns];
    });
    unrolled<kAtOnce>([&](int i) { sum += own[i]; });
  }
  return sum;
}

// For one whole warp, which follows that consumer.
__device__ __forceinline__ void fold_head_weights(const EncodeParams& p, Progress& progress,
                                                  int consumer) {
  constexpr int kRuns = 2 * kMTileRows / kWarpSize;
  const Schedule schedule(p);
  pdl_wait();
#pragma unroll 1
  for (int n = consumer; schedule.has(n); n += kConsumers) {
    const Unit unit = schedule[n];
    int tokens[kRuns];  // or -1
    float weights[kRuns];
    unrolled<kRuns>([&](int run) {
      const Tile tile = unit.m_tile(p, run / 2);
      const int row = run % 2 * kWarpSize + lane_index();
      tokens[run] = run / 2 < unit.m_tiles && tile.owns(row) ? tile.first_token + row : -1;
      if (tokens[run] >= 0)
        weights[run] = head_weight(p, add_weight_parts(p, tokens[run], unit.head));
    });
    const auto scale = [&](int run) -> float& {
      return Row{uint32_t(tokens[run]), uint32_t(unit.head)}.scale<float>(p.queries);
    };
    progress.wait(schedule, n);
    float scales[kRuns];
    unrolled<kRuns>([&](int run) { scales[run] = tokens[run] >= 0 ? scale(run) : 0; });
    unrolled<kRuns>([&](int run) {
      if (tokens[run] >= 0) scale(run) = weights[run] * scales[run];
    });
  }
}

}  // namespace tilewright::indexer
