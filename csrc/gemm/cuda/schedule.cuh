// How tiles, and runs of K within them, are dealt to workers. A worker is a block, or a cluster.
//
// A unit is one run of one tile. Workers first take whole units in turn. Under stream-K they then
// share the steps of the last tiles evenly, wherever the tiles' ends fall.
//
// Unless the split is parallel, a tile's runs form a chain: each adds the sums so far to its own,
// and hands them on. A run waits only for a worker with a lower number, which started no later.
#pragma once

#include <algorithm>

#include "csrc/common/cuda/launch.h"
#include "csrc/common/cuda/mma.cuh"
#include "csrc/gemm/cuda/epilogue.cuh"

namespace tilewright::gemm {

// What one worker covers at a time.
struct Footprint {
  int m, n, k;
  int warps;      // that hold its sums
  int sum_bytes;  // of a `Widened` sum
};

struct Schedule {
  int tiles_m, tiles_n;
  int band;   // tiles go down this many rows before they go right, to share operands in the L2
  int steps;  // along K
  int splits, whole_units, streamed_tiles, workers;
  int chained_tiles;  // the last so many
  int* turns;         // for each of their warps, the step that its sums have reached
  void* partials;
};

// A `Schedule` on the host, where it has no scratch memory yet.
class Planner {
 public:
  // `resident` workers fit on the GPU at once.
  Planner(const Problem& p, Footprint tile, int resident) : tile_(tile) {
    constexpr int kBandRows = 2048, kFewestStreamedSteps = 4;
    Schedule& s = schedule_;
    s.tiles_m = ceil_div(p.m, tile.m), s.tiles_n = ceil_div(p.n, tile.n);
    s.band = std::clamp(kBandRows / tile.m, 1, s.tiles_m);
    s.steps = ceil_div(p.k, tile.k);
    s.splits = p.splits;
    const int64_t tiles = int64_t{p.batches} * s.tiles_m * s.tiles_n;
    if (tiles * s.splits > INT32_MAX / 2) throw std::length_error("tilewright: too many tiles");

    const bool can_count = s.steps <= INT32_MAX / (2 * resident);  // the streamed steps
    if (p.split_mode == SplitMode::kStreamK && tiles % resident && can_count) {
      s.chained_tiles = s.streamed_tiles = std::min<int64_t>(tiles, resident + tiles % resident);
      s.whole_units = tiles - s.streamed_tiles;
      s.workers = s.whole_units
                      ? resident
                      : std::clamp<int64_t>(tiles * s.steps / kFewestStreamedSteps, 1, resident);
    } else {
      s.chained_tiles = p.split_mode == SplitMode::kSerial && s.splits > 1 ? tiles : 0;
      s.whole_units = tiles * s.splits;
      s.workers = s.chained_tiles ? s.whole_units : std::min(resident, s.whole_units);
    }
  }

  int workers() const { return schedule_.workers; }
  int64_t scratch_bytes() const { return partial_bytes() + turn_bytes(); }

  // Resets the turns, in `stream`.
  Schedule start(void* scratch, int device, uintptr_t stream) const {
    Schedule s = schedule_;
    if (!s.chained_tiles) return s;
    s.partials = scratch;
    s.turns = reinterpret_cast<int*>(static_cast<char*>(scratch) + partial_bytes());
    const DeviceGuard guard(device);
    check(cudaMemsetAsync(s.turns, 0, turn_bytes(), reinterpret_cast<cudaStream_t>(stream)),
          "resetting the turns of a split");
    return s;
  }

 private:
  int64_t partial_bytes() const {
    return int64_t{schedule_.chained_tiles} * tile_.m * tile_.n * tile_.sum_bytes;
  }
  int64_t turn_bytes() const { return sizeof(int) * schedule_.chained_tiles * tile_.warps; }

  Footprint tile_;
  Schedule schedule_ = {};
};

// Of numbers that are not negative. Most divisors here are 1, and a division takes a hundred
// clocks.
__device__ __forceinline__ int quotient(uint32_t value, uint32_t divisor) {
  return divisor == 1 ? value : value < divisor ? 0 : value / divisor;
}

// Part number `part` of `total` steps, cut as evenly as can be.
struct Share {
  int first, end;
};

__device__ __forceinline__ Share share_of(int total, int parts, int part) {
  const int least = quotient(total, parts), longer = total - least * parts;
  const int first = part * least + min(part, longer);
  return {first, first + least + (part < longer)};
}

struct Unit {
  int batch, out_batch, tile_m, tile_n;
  int first_step, end_step;
  int chain;  // among the chained tiles, or -1

  __device__ int steps() const { return end_step - first_step; }
};

// The units of one worker.
class Units {
 public:
  __device__ Units(const Problem& p, const Schedule& s, int worker) : p_(p), s_(s), whole_(worker) {
    if (!s.streamed_tiles) return;
    const Share share = share_of(s.streamed_tiles * s.steps, s.workers, worker);
    first_ = share.first, end_ = share.end;
  }

  __device__ bool is_done() const { return whole_ >= s_.whole_units && first_ == end_; }

  // Returns whether there was another.
  __device__ bool next(Unit& unit) {
    if (whole_ < s_.whole_units) {
      const int tile = quotient(whole_, s_.splits), part = whole_ - tile * s_.splits;
      const Share share = share_of(s_.steps, s_.splits, part);
      locate(unit, tile);
      unit.first_step = share.first, unit.end_step = share.end;
      unit.chain = s_.chained_tiles && !s_.streamed_tiles ? tile : -1;
      if (p_.split_mode == SplitMode::kParallel) unit.out_batch += part * p_.batches;
      whole_ += s_.workers;
      return true;
    }
    if (first_ == end_) return false;

    // Backwards, so that the run for which the next worker waits comes first.
    unit.chain = quotient(end_ - 1, s_.steps);
    const int tile_start = unit.chain * s_.steps;
    locate(unit, s_.whole_units + unit.chain);
    unit.end_step = end_ - tile_start;
    end_ = max(first_, tile_start);
    unit.first_step = end_ - tile_start;
    return true;
  }

 private:
  __device__ void locate(Unit& unit, int tile) const {
    const int per_batch = s_.tiles_m * s_.tiles_n;
    unit.out_batch = unit.batch = quotient(tile, per_batch);
    const int index = tile - unit.batch * per_batch;
    const int top = quotient(index, s_.band * s_.tiles_n) * s_.band;
    const int rows = min(s_.band, s_.tiles_m - top), in_band = index - top * s_.tiles_n;
    unit.tile_n = quotient(in_band, rows), unit.tile_m = top + in_band - unit.tile_n * rows;
  }

  const Problem& p_;
  const Schedule& s_;
  int whole_;
  int first_ = 0, end_ = 0;  // of the streamed steps that are left
};

// Takes a warp's turn in its tile's chain, and returns whether the sums are now complete. The warp
// is number `warp` of the footprint's `warps`. Of the `kCount` values of `sums`, the first `count`
// are in use: all, or a multiple of 8.
template <class Sum, int kCount, class Sums>
__device__ __forceinline__ bool take_turn(const Schedule& s, const Unit& unit, int warp, int warps,
                                          Sums& sums, int count = kCount) {
  if (__builtin_expect(unit.chain < 0, true)) return true;
  using Partial = Widened<Sum>;
  const int64_t slot = int64_t{unit.chain} * warps + warp;
  Partial* partials = static_cast<Partial*>(s.partials) + slot * count * kWarpSize + lane_index();

  if (unit.first_step) {
    int reached;
    do {
      asm volatile("ld.acquire.gpu.b32 %0, [%1];" : "=r"(reached) : "l"(s.turns + slot) : "memory");
    } while (reached != unit.first_step);
    unrolled<kCount>([&](int i) {
      if (i % 32 == 0) __syncwarp();  // more loads in flight would spill registers
      if (i / 8 * 8 < count)
        sums[i] = Sum(plus(__ldcg(partials + i * kWarpSize), Partial(sums[i])));
    });
  }
  if (unit.end_step == s.steps) return true;

  unrolled<kCount>([&](int i) {
    if (i / 8 * 8 < count) __stcg(partials + i * kWarpSize, Partial(sums[i]));
  });
  __threadfence();
  __syncwarp();
  if (lane_index() == 0) {
    asm volatile("st.release.gpu.b32 [%0], %1;" ::"l"(s.turns + slot), "r"(unit.end_step)
                 : "memory");
  }
  return false;
}

// The launcher of a kernel that follows a `Schedule`. `Design` has its `Params`, which start with
// a problem and a schedule, and says how it is launched.
template <class Design>
class Scheduled : public Launcher {
  using Params = typename Design::Params;

 public:
  Scheduled(const Problem& problem, int device)
      : device_(device),
        planner_(problem, Design::kFootprint, Design::kernel(1, device).resident_clusters()),
        kernel_(Design::kernel(planner_.workers(), device)) {}

  int64_t scratch_bytes() const override { return planner_.scratch_bytes(); }

  void launch(const Problem& problem, void* scratch, uintptr_t stream) const override {
    const Schedule schedule = planner_.start(scratch, device_, stream);
    kernel_.launch(Design::describe(problem, schedule, device_), stream);
  }

 private:
  int device_;
  Planner planner_;
  Kernel<Params> kernel_;
};

}  // namespace tilewright::gemm
