// The persistent GEMM of a linear layer, with both operands K-major. Its tile is chosen at run
// time, so that the number of tiles suits the GPU: 1 to 4 M blocks of 64 rows, and a multiple of
// 8 columns.
//
// Blocks stay resident, in clusters that share operands. A warp loads each operand (producer.cuh)
// into the pipeline, and up to two warpgroups multiply (mainloop.cuh). Every branch around their
// loops is by a `uniform` value: one that is not makes the fp8 loop 8% slower.
//
// A launch fetches about the first 64 KiB of a kernel's code ahead, and each jump beyond that may
// wait for memory. ptxas puts an `else` before its `if`, so the branches here are written to bring
// the producer first, and the bare epilogue straight after the loops.
#pragma once

#include "csrc/common/cuda/gemm/persistent/mainloop.cuh"
#include "csrc/common/cuda/gemm/persistent/producer.cuh"
#include "csrc/common/cuda/gemm/runs.cuh"
#include "csrc/common/cuda/gemm/scheduled.cuh"
#include "csrc/common/cuda/gemm/types.cuh"
#include "csrc/common/cuda/gemm/wgmma_epilogue.cuh"
#include "csrc/common/cuda/ptx/pdl.cuh"

namespace tilewright::gemm {
namespace persistent {

template <class Problem>
struct Params {
  Tile tile;
  TileSchedule schedule;
  Problem problem;
  Source a, b;
  EpilogueParams epilogue;

  Params(const Problem& p, const Tile& tile)
      : tile(tile),
        problem(p),
        a(p, p.a, p.m, tile.rows()),
        b(p, p.b, p.n, tile.columns),
        epilogue(p, tile.columns, tile.places) {}

  void retarget() { a.retarget(problem.a), b.retarget(problem.b), epilogue.retarget(problem); }
};

// Ends a warpgroup's M blocks of a work tile, one after the other.
template <bool kExpectsScales, int kColumns, class Acc, class Problem>
__device__ __forceinline__ void finish_m_blocks(const Params<Problem>& params, const WorkTile& work,
                                                int group, TmaStoreBuffer& buffer,
                                                Accumulator<kColumns, Acc>& acc) {
  using Kind = EpilogueParams::Kind;
  constexpr int kAccs = kColumns / 2;
  const Tile& tile = params.tile;
  const int block = tile.place_down() + tile.place_across() * tile.down;
#pragma unroll 1
  for (int m_block = group;; m_block += kMaxConsumers) {
    const Coord3 coord = {work.out_batch, work.tile_m * tile.rows() + m_block * kMBlockRows,
                          work.tile_n * tile.columns};
    const auto acc_at = [&](int i) { return acc[i]; };
    const auto kind = params.schedule.chained_tiles ? Kind::kAny : params.epilogue.kind;
    if (kind > (kExpectsScales ? Kind::kScales : Kind::kBare)) {
      const int warp = 4 * (block * tile.m_blocks + m_block) + warp_index() % 4;
      if (take_turn<Acc, kAccs>(params.schedule, work, warp, tile.warps_of_m_blocks(), acc,
                                tile.columns / 2)) {
        finish_subtiles<kColumns>(params.problem, params.epilogue, buffer, coord, tile.columns,
                                  acc_at);
      }
    } else if (kExpectsScales && kind == Kind::kScales) {
      finish_plain_subtiles<kColumns, true>(params.problem, buffer, coord, tile.columns, acc_at);
    } else {
      finish_plain_subtiles<kColumns>(params.problem, buffer, coord, tile.columns, acc_at);
    }
    if (m_block + kMaxConsumers >= tile.m_blocks) return;
    unrolled<kAccs / 2>([&](int i) { acc[i] = acc[kAccs / 2 + i]; });
  }
}

template <class Design>
__device__ __forceinline__ void multiply(const typename Design::Params& params, Shared& shared,
                                         int group) {
  const auto& p = params.problem;
  const Tile& tile = params.tile;
  typename Design::Loop mainloop(tile, shared, group);
  TmaStoreBuffer buffer(
      params.epilogue.store,
      smem_base().below(tile.pipeline.rows() + group * tile.places * kSubtileSide));
  named_barrier_sync(kFirstJob, kWarpSize + tile.consumer_threads());
  for (uint32_t n = 0;; ++n) {
    const Job& job = shared.jobs[n % Shared::kJobs];
    typename Design::Loop::Accs acc;
    const int rows = uniform(min(tile.rows(), p.m - job.work.tile_m * tile.rows()));
    const int columns = uniform(min(tile.columns, p.n - job.work.tile_n * tile.columns));
    if constexpr (Design::kAddsRuns) {
      add_runs(acc, p.runs, params.runs, [&](int steps) {
        typename Design::Loop::Accs sums;
        mainloop.run(sums, rows, columns, steps);
        return sums;
      });
    } else {
      mainloop.run(acc, rows, columns, uniform(job.work.steps()));
    }
    const Job ended = uniform(job);
    // No sooner, so that the next kernel finds most SMs free. Its blocks then go to them in order,
    // and neighbours share their reads of the L2.
    if (ended.is_last) pdl_launch_dependents();
    if constexpr (kHasTail<typename Design::Tail>) mainloop.run_tail(p, acc);
    constexpr bool kExpectsScales = sizeof(typename Design::T) == 1 && !Design::kHasBlockScales;
    finish_m_blocks<kExpectsScales>(params, ended.work, group, buffer, acc);
    if (ended.is_last) break;
    mainloop.consumer_wait();
  }
  buffer.clear();
}

template <class Design, class Tail = typename Design::Tail>
__global__ void __launch_bounds__((Tail::kRunsBeside ? 2 : 3) * kWarpgroupSize,
                                  Tail::kRunsBeside ? 2 : 1)
    persistent_kernel(const __grid_constant__ typename Design::Params params) {
  using T = typename Design::T;
  __shared__ Shared shared;
  const int warp = uniform(warp_index());
  if (threadIdx.x == 0) shared.zeros = {};
  if (warp == 2 && elect_one()) {
    constexpr int kArrivals = Tail::kArrivals + Design::kHasBlockScales * kScaleArrivals;
    unrolled<kMaxStages>([&](int i) { shared.stages[i].full.init(kArrivals); });
    if constexpr (kHasTail<Tail>) shared.tail.init(kWarpSize, 2 * kWarpSize);
  } else if (warp == 3 && elect_one()) {
    const int readers = Design::Loop::readers(params.tile);
    unrolled<kMaxStages>([&](int i) { shared.stages[i].empty.init(readers); });
  }
  if constexpr (kHasTail<Tail>) __syncwarp();  // the tail's warp waits on what its own lane made
  cluster_arrive_after_init();

  if (warp >= 4) {
    warpgroup_reg_alloc<Tail::kRunsBeside ? 216 : 232>();
    if (threadIdx.x == kWarpgroupSize) params.epilogue.store.prefetch(params.tile.columns);
    __syncwarp();
    await_init(params.tile, kConsumersMayStart, params.tile.consumer_threads());
    await_operands<Tail>();
    multiply<Design>(params, shared, warp / 4 - 1);
  } else {
    warpgroup_reg_dealloc<40>();
    if (warp >= 2) {
      announce_init(params.tile);
      if constexpr (kHasTail<Tail>) {
        if (warp == 2) load_tails<Tail>(params.problem, params.tile, params.schedule, shared);
      }
      if constexpr (Design::kHasBlockScales) {
        load_scales(params.problem, params.tile, params.schedule, shared, warp);
      }
      return;
    }
    Producer<SmemTile::kRowBytes / sizeof(T), Tail>(params.problem, params.tile,
                                                    warp ? params.b : params.a, warp == 0, shared)
        .run(params.schedule);
  }
}

template <class D>
struct Design {
  using T = typename D::A;
  using Acc = typename D::Acc;
  using Tail = typename D::Tail;
  using Problem = typename Tail::Problem;
  static constexpr bool kHasBlockScales = D::kHasBlockScales, kAddsRuns = D::kAddsRuns;
  using Loop = Mainloop<T, Acc, Tail, kHasBlockScales, false, kAddsRuns>;

  struct Params : persistent::Params<Problem> {
    Cut runs = {};

    explicit Params(const Problem& p) : persistent::Params<Problem>(p, tile_of(p)) {
      if (kAddsRuns) runs = Cut::of(ceil_div(p.k, D::kTileK), p.runs);
    }
  };

  static Footprint footprint(const Params& params) {
    const Tile& tile = params.tile;
    return {tile.down * tile.rows(),
            tile.across * tile.columns,
            D::kTileK,
            tile.warps_of_m_blocks(),
            sizeof(Acc),
            tile.cluster() == 1};
  }

  static Kernel<Params> kernel(const Params& params, int workers) {
    const Tile& tile = params.tile;
    return {persistent_kernel<Design>,
            {int64_t{workers} * tile.down, kWarpgroupSize + tile.consumer_threads(),
             tile.shared_bytes(), tile.down, tile.across}};
  }

  // The store buffers give up subtiles, down to one, until the pipeline has enough stages. A work
  // tile of many steps wants more: they hide more of memory's latency than a small store buffer
  // adds to the epilogue.
  static Tile tile_of(const Problem& p) {
    constexpr int kManySteps = 32;
    Tile tile = {p.tile_m / kMBlockRows, p.tile_n, p.cluster_m, p.cluster_n};
    if (!Loop::has_loop_for(tile)) throw std::length_error("tilewright: no loop for this tile");
    tile.pipeline.stage_rows =
        tile.rows() + tile.columns + kHasBlockScales * rows_of_scales(tile.rows());
    const int steps = p.k / D::kTileK / p.splits;
    constexpr int kBytes = kSharedBytes - Tail::kReservedBytes;
    const int enough = std::min(steps < kManySteps ? 4 : 8, tile.stages_beside(1, kBytes));
    tile.places = ceil_div(tile.columns, kSubtileSide);
    while (tile.stages_beside(tile.places, kBytes) < enough) --tile.places;
    tile.pipeline.stages = tile.stages_beside(tile.places, kBytes);
    return tile;
  }
};

}  // namespace persistent

template <class D>
using Persistent = Scheduled<persistent::Design<D>>;

}  // namespace tilewright::gemm
