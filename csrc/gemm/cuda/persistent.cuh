// The product of a linear layer, with both operands contiguous along K. Its tile is chosen at run
// time, so that the number of tiles suits the GPU: 1, 2 or 4 M blocks of 64 rows, and a multiple of
// 8 columns.
//
// Blocks stay resident, in clusters that share operands. A warp loads each operand (producer.cuh)
// into a pipeline (tile.cuh), and up to two warpgroups multiply (mainloop.cuh). Every branch around
// their loops is by a `uniform` value: one that is not makes the fp8 loop 8% slower.
//
// A launch fetches about the first 64 KiB of a kernel's code ahead, and each jump beyond that may
// wait for memory. ptxas puts an `else` before its `if`, so the branches here are written to bring
// the producer first, and the bare epilogue straight after the loops.
#pragma once

#include "csrc/common/cuda/gemm/wgmma_epilogue.cuh"
#include "csrc/common/cuda/ptx/pdl.cuh"
#include "csrc/gemm/cuda/persistent/mainloop.cuh"
#include "csrc/gemm/cuda/persistent/producer.cuh"

namespace tilewright::gemm {
namespace persistent {

struct Params {
  Tile tile;
  TileSchedule schedule;
  Problem problem;
  Source a, b;
  EpilogueParams epilogue;
};

// Ends a warpgroup's M blocks of a work tile, one after the other.
template <class Acc, int kAccs>
__device__ __forceinline__ void finish_m_blocks(const Params& params, const WorkTile& work,
                                                int group, TmaStoreBuffer& buffer,
                                                Acc (&acc)[kAccs]) {
  const Tile& tile = params.tile;
  const int block = tile.place_down() + tile.place_across() * tile.down;
#pragma unroll 1
  for (int m_block = group;; m_block += kMaxConsumers) {
    const Coord3 coord = {work.out_batch, work.tile_m * tile.rows() + m_block * kMBlockRows,
                          work.tile_n * tile.columns};
    const auto acc_at = [&](int i) { return acc[i]; };
    if (params.epilogue.kind > EpilogueParams::Kind::kBare || params.schedule.chained_tiles > 0) {
      const int warp = 4 * (block * tile.m_blocks + m_block) + warp_index() % 4;
      if (take_turn<Acc, kAccs>(params.schedule, work, warp, tile.warps_of_m_blocks(), acc,
                                tile.columns / 2)) {
        finish_subtiles<2 * kAccs>(params.problem, params.epilogue, buffer, coord, tile.columns,
                                   acc_at);
      }
    } else {
      finish_bare_subtiles<2 * kAccs>(params.problem, buffer, coord, tile.columns, acc_at);
    }
    if (m_block + kMaxConsumers >= tile.m_blocks) return;
    unrolled<kAccs / 2>([&](int i) { acc[i] = acc[kAccs / 2 + i]; });
  }
}

template <class T, class Acc>
__device__ __forceinline__ void multiply(const Params& params, Shared& shared, int group) {
  const Problem& p = params.problem;
  const Tile& tile = params.tile;
  Mainloop<T, Acc> mainloop(tile, shared, group);
  TmaStoreBuffer buffer(
      params.epilogue.store,
      smem_base().below(tile.pipeline_rows() + group * tile.places * kSubtileSide));
  named_barrier_sync(kFirstJob, kWarpSize + tile.consumer_threads());
  for (uint32_t n = 0;; ++n) {
    const Job& job = shared.jobs[n % Shared::kJobs];
    typename Mainloop<T, Acc>::Accs acc;
    mainloop.run(acc, uniform(min(tile.rows(), p.m - job.work.tile_m * tile.rows())),
                 uniform(min(tile.columns, p.n - job.work.tile_n * tile.columns)),
                 uniform(job.work.steps()));
    const Job ended = uniform(job);
    // No sooner, so that the next kernel finds most SMs free. Its blocks then go to them in order,
    // and neighbours share their reads of the L2.
    if (ended.is_last) pdl_launch_dependents();
    finish_m_blocks(params, ended.work, group, buffer, acc);
    if (ended.is_last) break;
    mainloop.await_step();
  }
  buffer.clear();
}

template <class T, class Acc>
__global__ void __launch_bounds__(3 * kWarpgroupSize, 1)
    persistent_kernel(const __grid_constant__ Params params) {
  __shared__ Shared shared;
  const int warp = uniform(warp_index());
  if (threadIdx.x == 0) shared.zeros = {};
  if (warp == 2 && elect_one()) {
    unrolled<kMaxStages>([&](int i) { shared.stages[i].full.init(2); });
  } else if (warp == 3 && elect_one()) {
    const int readers = params.tile.cluster() * 4 * params.tile.consumers();
    unrolled<kMaxStages>([&](int i) { shared.stages[i].empty.init(readers); });
  }
  cluster_arrive_after_init();

  if (warp >= 4) {
    warpgroup_reg_alloc<232>();
    if (threadIdx.x == kWarpgroupSize) params.epilogue.store.prefetch(params.tile.columns);
    __syncwarp();
    cluster_wait();
    pdl_wait();
    multiply<T, Acc>(params, shared, warp / 4 - 1);
  } else {
    warpgroup_reg_dealloc<40>();
    if (warp >= 2) return cluster_wait();
    Producer<SmemTile::kRowBytes / sizeof(T)>(params.problem, params.tile,
                                              warp ? params.b : params.a, warp == 0, shared)
        .run(params.schedule);
  }
}

// The store buffers give up subtiles, down to one, until the pipeline has enough stages. A work
// tile of many `steps` wants more: they hide more of memory's latency than a small store buffer
// adds to the epilogue.
template <class Multiplier>
Tile tile_of(const Problem& p, int steps) {
  constexpr int kManySteps = 32;
  Tile tile = {p.tile_m / kMBlockRows, p.tile_n, p.cluster_m, p.cluster_n};
  if (!Multiplier::has_loop_for(tile)) throw std::length_error("tilewright: no loop for this tile");
  const int enough = std::min(steps < kManySteps ? 4 : 8, tile.stages_beside(1));
  tile.places = ceil_div(tile.columns, kSubtileSide);
  while (tile.stages_beside(tile.places) < enough) --tile.places;
  tile.stages = tile.stages_beside(tile.places);
  return tile;
}

}  // namespace persistent

template <class D>
class Persistent : public Launcher {
  using Acc = typename D::Acc;
  using Source = persistent::Source;

 public:
  Persistent(const Problem& p, int device)
      : device_(device),
        tile_(persistent::tile_of<persistent::Mainloop<typename D::A, Acc>>(
            p, p.k / D::kTileK / p.splits)),
        planner_(p, footprint(), kernel(1).resident_clusters()),
        kernel_(kernel(planner_.workers())) {}

  int64_t scratch_bytes() const override { return planner_.scratch_bytes(); }

  void launch(const Problem& p, void* scratch, uintptr_t stream) const override {
    const DeviceGuard guard(device_);
    kernel_.launch({tile_, planner_.start(scratch, device_, stream), p,
                    Source::of(p, p.a, p.m, tile_.rows()), Source::of(p, p.b, p.n, tile_.columns),
                    EpilogueParams::of(p, tile_.columns, tile_.places)},
                   stream);
  }

 private:
  Footprint footprint() const {
    return {tile_.down * tile_.rows(),
            tile_.across * tile_.columns,
            D::kTileK,
            tile_.warps_of_m_blocks(),
            sizeof(Acc),
            tile_.cluster() == 1};
  }

  Kernel<persistent::Params> kernel(int workers) const {
    return {persistent::persistent_kernel<typename D::A, Acc>,
            {int64_t{workers} * tile_.down, kWarpgroupSize + tile_.consumer_threads(),
             tile_.shared_bytes(), tile_.down, tile_.across},
            device_};
  }

  int device_;
  persistent::Tile tile_;
  SchedulePlanner planner_;
  Kernel<persistent::Params> kernel_;
};

}  // namespace tilewright::gemm
