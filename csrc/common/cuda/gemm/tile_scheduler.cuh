// How tiles, and runs of K within them, are dealt to workers. A worker is a block, or a cluster.
//
// A work tile is one run of one tile. Workers first take whole work tiles in turn. Under stream-K
// they then share the steps of the last tiles evenly, wherever the tiles' ends fall.
//
// Unless the split is parallel, a tile's runs form a chain: each adds the sums so far to its own,
// and hands them on. A run waits only for a worker with a lower number, which started no later.
#pragma once

#include <algorithm>

#include "csrc/common/cuda/gemm/epilogue.cuh"
#include "csrc/common/cuda/host/driver.h"
#include "csrc/common/cuda/ptx/mma.cuh"

namespace tilewright::gemm {

// What one worker covers at a time.
struct Footprint {
  int m, n, k;
  int warps;      // that hold its accumulators
  int acc_bytes;  // of a `Widened` accumulator value
  // Whether workers that follow each other run in one group of SMs, which merges their reads.
  bool has_neighbours = false;
  // Whether it is one of the small tiles that an H100 runs faster in low bands.
  bool is_small = false;
};

// Divides numbers in [0, 2^31) by a multiplication and a shift.
struct FastDivmod {
  int divisor = 1;
  uint32_t multiplier = 1u << 31, shift = 0;

  FastDivmod() = default;
  FastDivmod(int by) : divisor(by) {
    while (int64_t{1} << shift < divisor) ++shift;
    multiplier = ((uint64_t{1} << (31 + shift)) + divisor - 1) / divisor;
  }

  __device__ int div(int value) const { return __umulhi(2u * value, multiplier) >> shift; }
  __device__ int divmod(int& remainder, int value) const {
    const int quotient = div(value);
    remainder = value - quotient * divisor;
    return quotient;
  }
};

// Steps, cut into parts as evenly as can be.
struct Cut {
  int least, longer;  // the steps of a part, and how many parts have one more

  static Cut of(int steps, int parts) { return {steps / parts, steps % parts}; }
  __device__ int start(int part) const { return part * least + min(part, longer); }
};

// A block's first load waits for its first work tile, so the host prepares every division.
struct TileSchedule {
  // Tiles go down the rows of a band before they go right, to share operands in the L2.
  FastDivmod batch_tiles, band_tiles, band_rows, last_band_rows;
  int whole_bands;

  FastDivmod steps, splits;  // along K
  Cut runs;                  // of a tile, by split
  Cut streams;               // of the streamed tiles, by worker
  int batches_per_run;       // that lie between the results of a parallel split
  int whole_work, streamed_tiles, workers;
  int chained_tiles;  // the last so many
  int* turns;         // for each of their warps, the step that its accumulators have reached
  void* partials;
};

#ifndef __CUDACC_RTC__
// A `TileSchedule` on the host, where it has no scratch memory yet.
class SchedulePlanner {
 public:
  // `resident` workers fit on the GPU at once.
  SchedulePlanner(const Problem& p, Footprint tile, int resident) : tile_(tile) {
    constexpr int kBandRows = 2048, kLowBandRows = 512, kMinStreamedSteps = 4;
    constexpr int kSquareSide = 4;  // of a group's 16 tiles
    const int down = ceil_div(p.m, tile.m), across = ceil_div(p.n, tile.n);
    const int64_t tiles = int64_t{p.batches} * down * across;
    const bool in_squares = tile.has_neighbours && p.splits == 1 && tiles <= resident;
    // Each band reads all of b, which a thin second one would not repay.
    const int rows = tile.is_small && p.m >= 2 * kLowBandRows ? kLowBandRows : kBandRows;
    const int band = std::clamp(in_squares ? kSquareSide : rows / tile.m, 1, down);
    const int steps = ceil_div(p.k, tile.k);
    if (tiles * p.splits > INT32_MAX / 2) throw DoesNotFit("it needs too many tiles");

    TileSchedule& s = schedule_;
    s.batch_tiles = down * across, s.band_tiles = band * across;
    s.band_rows = band, s.last_band_rows = std::max(down % band, 1), s.whole_bands = down / band;
    s.steps = steps, s.splits = p.splits, s.runs = Cut::of(steps, p.splits);
    s.batches_per_run = p.split_mode == SplitMode::kParallel ? p.batches : 0;

    const bool can_count = steps <= INT32_MAX / (2 * resident);  // the streamed steps
    if (p.split_mode == SplitMode::kStreamK && tiles % resident && can_count) {
      s.chained_tiles = s.streamed_tiles = std::min<int64_t>(tiles, resident + tiles % resident);
      s.whole_work = tiles - s.streamed_tiles;
      s.workers = s.whole_work
                      ? resident
                      : std::clamp<int64_t>(tiles * steps / kMinStreamedSteps, 1, resident);
      s.streams = Cut::of(s.streamed_tiles * steps, s.workers);
    } else {
      s.chained_tiles = p.split_mode == SplitMode::kSerial && p.splits > 1 ? tiles : 0;
      s.whole_work = tiles * p.splits;
      s.workers = s.chained_tiles ? s.whole_work : std::min(resident, s.whole_work);
    }
  }

  int workers() const { return schedule_.workers; }
  int64_t scratch_bytes() const { return partial_bytes() + turn_bytes(); }

  // Resets the turns, in `stream`.
  TileSchedule start(void* scratch, uintptr_t stream) const {
    TileSchedule s = schedule_;
    if (!s.chained_tiles) return s;
    s.partials = scratch;
    s.turns = reinterpret_cast<int*>(static_cast<char*>(scratch) + partial_bytes());
    check(cudaMemsetAsync(s.turns, 0, turn_bytes(), reinterpret_cast<cudaStream_t>(stream)),
          "resetting the turns of a split");
    return s;
  }

 private:
  int64_t partial_bytes() const {
    return int64_t{schedule_.chained_tiles} * tile_.m * tile_.n * tile_.acc_bytes;
  }
  int64_t turn_bytes() const { return sizeof(int) * schedule_.chained_tiles * tile_.warps; }

  Footprint tile_;
  TileSchedule schedule_ = {};
};
#endif

struct WorkTile {
  int batch, out_batch, tile_m, tile_n;
  int first_step, end_step;
  int chain;  // among the chained tiles, or -1

  __device__ int steps() const { return end_step - first_step; }
};

// The work tiles of one worker.
class TileScheduler {
 public:
  __device__ TileScheduler(const TileSchedule& s, int worker)
      : s_(s), whole_(worker), first_(s.streams.start(worker)), end_(s.streams.start(worker + 1)) {}

  __device__ bool is_done() const { return whole_ >= s_.whole_work && first_ == end_; }

  // Returns whether there was another.
  __device__ bool next(WorkTile& work) {
    if (whole_ < s_.whole_work) {
      int part;
      const int tile = s_.splits.divmod(part, whole_);
      locate(work, tile);
      work.first_step = s_.runs.start(part), work.end_step = s_.runs.start(part + 1);
      work.chain = s_.chained_tiles && !s_.streamed_tiles ? tile : -1;
      work.out_batch += part * s_.batches_per_run;
      whole_ += s_.workers;
      return true;
    }
    if (first_ == end_) return false;

    // Backwards, so that the run for which the next worker waits comes first.
    work.chain = s_.steps.div(end_ - 1);
    const int tile_start = work.chain * s_.steps.divisor;
    locate(work, s_.whole_work + work.chain);
    work.end_step = end_ - tile_start;
    end_ = max(first_, tile_start);
    work.first_step = end_ - tile_start;
    return true;
  }

 private:
  __device__ void locate(WorkTile& work, int tile) const {
    int in_batch, in_band, row;
    work.out_batch = work.batch = s_.batch_tiles.divmod(in_batch, tile);
    const int band = s_.band_tiles.divmod(in_band, in_batch);
    const FastDivmod rows = band < s_.whole_bands ? s_.band_rows : s_.last_band_rows;
    work.tile_n = rows.divmod(row, in_band);
    work.tile_m = band * s_.band_rows.divisor + row;
  }

  const TileSchedule& s_;
  int whole_;
  int first_, end_;  // of the streamed steps that are left
};

// Takes a warp's turn in its tile's chain, and returns whether the accumulators are now complete.
// The warp is number `warp` of the footprint's `warps`. Of the `kCount` values of `acc`, the first
// `count` are in use: all, or a multiple of 4.
template <class Acc, int kCount, class Accs>
__device__ __forceinline__ bool take_turn(const TileSchedule& s, const WorkTile& work, int warp,
                                          int warps, Accs& acc, int count = kCount) {
  if (__builtin_expect(work.chain < 0, true)) return true;
  using Partial = Widened<Acc>;
  const int64_t slot = int64_t{work.chain} * warps + warp;
  Partial* partials = static_cast<Partial*>(s.partials) + slot * count * kWarpSize + lane_index();

  if (work.first_step) {
    int reached;
    do {
      asm volatile("ld.acquire.gpu.b32 %0, [%1];" : "=r"(reached) : "l"(s.turns + slot) : "memory");
    } while (__any_sync(kAllLanes, reached != work.first_step));
    unrolled<kCount>([&](int i) {
      if (i % 32 == 0) __syncwarp();  // more loads in flight would spill registers
      if (i / 4 * 4 < count) acc[i] = Acc(plus(__ldcg(partials + i * kWarpSize), Partial(acc[i])));
    });
  }
  if (work.end_step == s.steps.divisor) return true;

  unrolled<kCount>([&](int i) {
    if (i / 4 * 4 < count) __stcg(partials + i * kWarpSize, Partial(acc[i]));
  });
  __threadfence();
  __syncwarp();
  if (lane_index() == 0) {
    asm volatile("st.release.gpu.b32 [%0], %1;" ::"l"(s.turns + slot), "r"(work.end_step)
                 : "memory");
  }
  return false;
}

}  // namespace tilewright::gemm
