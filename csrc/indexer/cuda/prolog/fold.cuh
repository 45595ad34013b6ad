// In fp8 a head weight includes its query's scale. The consumers cannot wait for the first kernel's
// sums, so they store the scales alone, and two spare warps multiply those by the weights.
#pragma once

#include "csrc/common/cuda/ptx/pdl.cuh"
#include "csrc/indexer/cuda/prolog/quantiser.cuh"
#include "csrc/indexer/cuda/prolog/schedule.cuh"

namespace tilewright::indexer {

// How far a consumer is, told by the units that it has `left`. It may be any number of
// units ahead of a waiting warp, so each barrier serves once: at 0, 1, 2, 4, 8 and so on.
class Progress {
 public:
  // For one whole warp.
  __device__ void init() { barriers_[lane_index()].init(kConsumerWarps); }

  __device__ void report(int left) {
    if ((left & (left - 1)) == 0) barrier(left).arrive_as_warp();
  }

  __device__ void wait(int left) { barrier(left).wait(0); }

 private:
  __device__ Mbarrier& barrier(int left) { return barriers_[32 - __clz(left)]; }

  Mbarrier barriers_[kWarpSize];
};

// Of a token, in order, with several loads at a time.
__device__ __forceinline__ float add_weight_parts(const EncodeParams& p, int token, int head) {
  constexpr int kAtOnce = 8;
  const float* terms = p.sums + int64_t{token} * p.parts * kSumColumns + place_of_sum(kHeadDim + head);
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
  const int units = schedule.size();
  pdl_wait();
#pragma unroll 1
  for (int n = consumer; n < units; n += kConsumers) {
    const Unit unit = schedule[n];
    int tokens[kRuns];  // or -1
    float weights[kRuns];
    unrolled<kRuns>([&](int run) {
      const Tile tile = unit.m_tile(p, run / 2);
      const int row = run % 2 * kWarpSize + lane_index();
      tokens[run] = run / 2 < unit.m_tiles && tile.owns(row) ? tile.first_token + row : -1;
      if (tokens[run] >= 0) weights[run] = head_weight(p, add_weight_parts(p, tokens[run], unit.head));
    });
    const auto scale = [&](int run) -> float& {
      return Row{uint32_t(tokens[run]), uint32_t(unit.head)}.scale<float>(p.queries);
    };
    progress.wait((units - 1 - n) / kConsumers);
    float scales[kRuns];
    unrolled<kRuns>([&](int run) { scales[run] = tokens[run] >= 0 ? scale(run) : 0; });
    unrolled<kRuns>([&](int run) {
      if (tokens[run] >= 0) scale(run) = weights[run] * scales[run];
    });
  }
  if (p.trace && lane_index() == 0) { long long t; asm volatile("mov.u64 %0, %globaltimer;" : "=l"(t)::"memory"); p.trace[blockIdx.x * 64 + 32 * consumer + 31] = t; }
}

}  // namespace tilewright::indexer
