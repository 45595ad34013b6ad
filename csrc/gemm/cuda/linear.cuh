// The product of a linear layer, with both operands contiguous along K. Its tile is chosen at run
// time, so that the number of tiles suits the GPU: 64 or 128 rows, and a multiple of 16 columns.
//
// Blocks stay resident, in pairs that share one operand and take turns to fetch it for both. A warp
// loads each operand (loader.cuh) into a ring (ring.cuh), and a warpgroup multiplies each 64 rows
// (products.cuh).
#pragma once

#include "csrc/gemm/cuda/linear/loader.cuh"
#include "csrc/gemm/cuda/linear/products.cuh"
#include "csrc/gemm/cuda/slabs.cuh"

namespace tilewright::gemm {
namespace linear {

struct Params {
  Tile tile;
  Schedule schedule;
  Problem problem;
  Source a, b;
  Ending ending;
};

template <class T, class Sum>
__device__ __forceinline__ void multiply(const Params& params, Shared& shared, int group) {
  constexpr int kMostColumns = Products<T, Sum>::kMostColumns;
  const Problem& p = params.problem;
  const Tile& tile = params.tile;
  Products<T, Sum> products(tile, shared.stages, group);
  Outbox outbox(params.ending.outlet,
                first_panel().below(tile.ring_rows() + group * tile.places * kSlabSide));
  for (uint32_t n = 0;; ++n) {
    const Job& job = shared.jobs[n % Shared::kJobs];
    Sum sums[kMostColumns / 2] = {};
    products.await_unit();
    products.run(sums, min(tile.columns, p.n - job.unit.tile_n * tile.columns), job.unit.steps());

    const Unit unit = job.unit;
    const int warps = 4 * tile.groups, warp = rank() * warps + warp_index() - 4;
    if (take_turn<Sum, kMostColumns / 2>(params.schedule, unit, warp, kPair * warps, sums,
                                         tile.columns / 2)) {
      const MatrixCorner corner = {unit.out_batch, unit.tile_m * tile.rows() + 64 * group,
                                   unit.tile_n * tile.columns};
      finish_slabs<kMostColumns>(p, params.ending, outbox, corner, tile.columns,
                                 [&](int i) { return sums[i]; });
    }
    if (job.is_last) break;
  }
  outbox.clear();
}

template <class T, class Sum>
__global__ void __launch_bounds__(3 * kWarpgroupSize, 1)
    linear_kernel(const __grid_constant__ Params params) {
  __shared__ Shared shared;
  const int warp = __shfl_sync(kAllLanes, warp_index(), 0);
  release_successor();
  if (warp == 2 && lane_index() < params.tile.stages) shared.stages[lane_index()].landed.init(2);
  if (warp == 3 && lane_index() < params.tile.stages) {
    shared.stages[lane_index()].used.init(kPair * 4 * params.tile.groups);
  }
  cluster_announce_barriers();

  if (warp < 4) {
    lower_registers<40>();
    if (warp >= 2) return cluster_await_barriers();
    Loader<Panel::kRowBytes / sizeof(T)>(params.problem, params.tile, warp ? params.b : params.a,
                                         warp == 0, shared)
        .run(params.schedule);
  } else {
    raise_registers<232>();
    if (threadIdx.x == kWarpgroupSize) params.ending.outlet.prefetch(params.tile.columns);
    __syncwarp();
    cluster_await_barriers();
    wait_for_predecessor();
    multiply<T, Sum>(params, shared, warp / 4 - 1);
  }
}

// An outbox holds a whole tile if that leaves enough stages, and otherwise half.
inline Tile tile_of(const Problem& p) {
  constexpr int kBytes = 226 * 1024, kEnoughStages = 4;
  Tile tile = {p.tile_m / 64,       p.tile_n,      p.shares_a,
               p.tile_m + p.tile_n, kEnoughStages, ceil_div(p.tile_n, kSlabSide)};
  if (tile.shared_bytes() > kBytes) tile.places = ceil_div(tile.places, 2);
  tile.stages += (kBytes - tile.shared_bytes()) / (tile.stage_rows * Panel::kRowBytes);
  tile.stages = std::min(tile.stages, kMostStages);
  return tile;
}

}  // namespace linear

template <class D>
class Linear : public Launcher {
  using Sum = typename D::Sum;
  using Source = linear::Source;

 public:
  Linear(const Problem& p, int device)
      : device_(device),
        tile_(linear::tile_of(p)),
        planner_(p, footprint(), kernel(1).resident_clusters()),
        kernel_(kernel(planner_.workers())) {}

  int64_t scratch_bytes() const override { return planner_.scratch_bytes(); }

  void launch(const Problem& p, void* scratch, uintptr_t stream) const override {
    const DriverContext context(device_);
    kernel_.launch(
        {tile_, planner_.start(scratch, device_, stream), p, Source::of(p, p.a, p.m, tile_.rows()),
         Source::of(p, p.b, p.n, tile_.columns), Ending::of(p, tile_.columns, tile_.places)},
        stream);
  }

 private:
  Footprint footprint() const {
    const int across = tile_.shares_a ? linear::kPair : 1;
    return {linear::kPair / across * tile_.rows(), across * tile_.columns, D::kTileK,
            linear::kPair * 4 * tile_.groups, sizeof(Sum)};
  }

  Kernel<linear::Params> kernel(int workers) const {
    return {linear::linear_kernel<typename D::A, Sum>,
            {int64_t{workers} * linear::kPair, (1 + tile_.groups) * kWarpgroupSize,
             tile_.shared_bytes(), linear::kPair},
            device_};
  }

  int device_;
  linear::Tile tile_;
  Planner planner_;
  Kernel<linear::Params> kernel_;
};

}  // namespace tilewright::gemm
