// The product of a linear layer, with both operands contiguous along K. Its tile is chosen at run
// time, so that the number of tiles suits the GPU: 1, 2 or 4 strips of 64 rows, and a multiple of 8
// columns.
//
// Blocks stay resident, in clusters that share operands. A warp loads each operand (loader.cuh)
// into a ring (ring.cuh), and up to two warpgroups multiply (products.cuh). Every branch around
// their loops is by a `uniform` value: one that is not makes the fp8 loop 8% slower.
//
// A launch fetches about the first 64 KiB of a kernel's code ahead, and each jump beyond that may
// wait for memory. ptxas puts an `else` before its `if`, so the branches here are written to bring
// the loader first, and the bare ending straight after the loops.
#pragma once

#include "csrc/gemm/cuda/persistent/loader.cuh"
#include "csrc/gemm/cuda/persistent/products.cuh"
#include "csrc/gemm/cuda/slabs.cuh"

namespace tilewright::gemm {
namespace persistent {

struct Params {
  Tile tile;
  Schedule schedule;
  Problem problem;
  Source a, b;
  Ending ending;
};

// Ends a warpgroup's strips of a unit, one after the other.
template <class Sum, int kSums>
__device__ __forceinline__ void finish_strips(const Params& params, const Unit& unit, int group,
                                              Outbox& outbox, Sum (&sums)[kSums]) {
  const Tile& tile = params.tile;
  const int block = tile.place_down() + tile.place_across() * tile.down;
#pragma unroll 1
  for (int strip = group;; strip += kMaxGroups) {
    const MatrixCorner corner = {unit.out_batch, unit.tile_m * tile.rows() + strip * kStripRows,
                                 unit.tile_n * tile.columns};
    const auto sum = [&](int i) { return sums[i]; };
    if (params.ending.kind > Ending::Kind::kBare || params.schedule.chained_tiles > 0) {
      const int warp = 4 * (block * tile.strips + strip) + warp_index() % 4;
      if (take_turn<Sum, kSums>(params.schedule, unit, warp, tile.warps_of_strips(), sums,
                                tile.columns / 2)) {
        finish_slabs<2 * kSums>(params.problem, params.ending, outbox, corner, tile.columns, sum);
      }
    } else {
      finish_bare_slabs<2 * kSums>(params.problem, outbox, corner, tile.columns, sum);
    }
    if (strip + kMaxGroups >= tile.strips) return;
    unrolled<kSums / 2>([&](int i) { sums[i] = sums[kSums / 2 + i]; });
  }
}

template <class T, class Sum>
__device__ __forceinline__ void multiply(const Params& params, Shared& shared, int group) {
  const Problem& p = params.problem;
  const Tile& tile = params.tile;
  Products<T, Sum> products(tile, shared, group);
  Outbox outbox(params.ending.outlet,
                first_panel().below(tile.ring_rows() + group * tile.places * kSlabSide));
  await_meeting(kFirstJob, kWarpSize + tile.multiplying_threads());
  for (uint32_t n = 0;; ++n) {
    const Job& job = shared.jobs[n % Shared::kJobs];
    typename Products<T, Sum>::Sums sums;
    products.run(sums, uniform(min(tile.rows(), p.m - job.unit.tile_m * tile.rows())),
                 uniform(min(tile.columns, p.n - job.unit.tile_n * tile.columns)),
                 uniform(job.unit.steps()));
    const Job ended = uniform(job);
    // No sooner, so that the next kernel finds most SMs free. Its blocks then go to them in order,
    // and neighbours share their reads of the L2.
    if (ended.is_last) release_successor();
    finish_strips(params, ended.unit, group, outbox, sums);
    if (ended.is_last) break;
    products.await_step();
  }
  outbox.clear();
}

template <class T, class Sum>
__global__ void __launch_bounds__(3 * kWarpgroupSize, 1)
    persistent_kernel(const __grid_constant__ Params params) {
  __shared__ Shared shared;
  const int warp = uniform(warp_index());
  if (threadIdx.x == 0) shared.zeros = {};
  if (warp == 2 && is_elected()) {
    unrolled<kMaxStages>([&](int i) { shared.stages[i].landed.init(2); });
  } else if (warp == 3 && is_elected()) {
    const int readers = params.tile.cluster() * 4 * params.tile.groups();
    unrolled<kMaxStages>([&](int i) { shared.stages[i].used.init(readers); });
  }
  cluster_announce_barriers();

  if (warp >= 4) {
    raise_registers<232>();
    if (threadIdx.x == kWarpgroupSize) params.ending.outlet.prefetch(params.tile.columns);
    __syncwarp();
    cluster_await_barriers();
    wait_for_predecessor();
    multiply<T, Sum>(params, shared, warp / 4 - 1);
  } else {
    lower_registers<40>();
    if (warp >= 2) return cluster_await_barriers();
    Loader<Panel::kRowBytes / sizeof(T)>(params.problem, params.tile, warp ? params.b : params.a,
                                         warp == 0, shared)
        .run(params.schedule);
  }
}

// The outboxes give up slabs, down to one, until the ring has enough stages. A unit of many `steps`
// wants more: they hide more of memory's latency than a small outbox adds to the ending.
template <class Multiplier>
Tile tile_of(const Problem& p, int steps) {
  constexpr int kManySteps = 32;
  Tile tile = {p.tile_m / kStripRows, p.tile_n, p.cluster_m, p.cluster_n};
  if (!Multiplier::has_loop_for(tile)) throw std::length_error("tilewright: no loop for this tile");
  const int enough = std::min(steps < kManySteps ? 4 : 8, tile.stages_beside(1));
  tile.places = ceil_div(tile.columns, kSlabSide);
  while (tile.stages_beside(tile.places) < enough) --tile.places;
  tile.stages = tile.stages_beside(tile.places);
  return tile;
}

}  // namespace persistent

template <class D>
class Persistent : public Launcher {
  using Sum = typename D::Sum;
  using Source = persistent::Source;

 public:
  Persistent(const Problem& p, int device)
      : device_(device),
        tile_(persistent::tile_of<persistent::Products<typename D::A, Sum>>(
            p, p.k / D::kTileK / p.splits)),
        planner_(p, footprint(), kernel(1).resident_clusters()),
        kernel_(kernel(planner_.workers())) {}

  int64_t scratch_bytes() const override { return planner_.scratch_bytes(); }

  void launch(const Problem& p, void* scratch, uintptr_t stream) const override {
    const DeviceGuard guard(device_);
    kernel_.launch(
        {tile_, planner_.start(scratch, device_, stream), p, Source::of(p, p.a, p.m, tile_.rows()),
         Source::of(p, p.b, p.n, tile_.columns), Ending::of(p, tile_.columns, tile_.places)},
        stream);
  }

 private:
  Footprint footprint() const {
    return {tile_.down * tile_.rows(),
            tile_.across * tile_.columns,
            D::kTileK,
            tile_.warps_of_strips(),
            sizeof(Sum),
            tile_.cluster() == 1};
  }

  Kernel<persistent::Params> kernel(int workers) const {
    return {persistent::persistent_kernel<typename D::A, Sum>,
            {int64_t{workers} * tile_.down, kWarpgroupSize + tile_.multiplying_threads(),
             tile_.shared_bytes(), tile_.down, tile_.across},
            device_};
  }

  int device_;
  persistent::Tile tile_;
  Planner planner_;
  Kernel<persistent::Params> kernel_;
};

}  // namespace tilewright::gemm
