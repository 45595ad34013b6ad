// The int4 kernel for many tiles. Blocks stay resident and follow a `TileSchedule`. The schedule
// and the epilogue get the transposed problem, whose rows are the weights' columns, as wgmma's are.
#pragma once

#include "csrc/common/cuda/gemm/scheduled.cuh"
#include "csrc/common/cuda/gemm/wgmma_epilogue.cuh"
#include "csrc/common/cuda/ptx/pdl.cuh"
#include "csrc/gemm/cuda/int4/mainloop.cuh"

namespace tilewright::gemm::w4 {

template <class Tile>
struct PersistentParams {
  static constexpr int kBytes = 226 * 1024 - SmemTile::kAlignment;
  static constexpr int kPlaceBytes = Tile::kWarpgroups * kSubtileBytes;  // one in each store buffer

  Problem problem;
  TileSchedule schedule;
  Feed<Tile> feed;
  int places;
  EpilogueParams epilogue;

  explicit PersistentParams(const Problem& p)
      : problem(p),
        feed(p.transposed(), std::min(p.stages * 1024, kBytes - kPlaceBytes)),
        places((kBytes - feed.shared_bytes()) / kPlaceBytes),
        epilogue(p, Tile::kTokens, places) {}

  int shared_bytes() const {
    return feed.shared_bytes() + places * kPlaceBytes + SmemTile::kAlignment;
  }
  void retarget() { feed.retarget(problem.b, problem.a), epilogue.retarget(problem); }
};

template <class Tile>
__device__ __forceinline__ void load_tiles(const PersistentParams<Tile>& params,
                                           PipelineStage* stages) {
  Producer<Tile> producer(params.feed, stages);
  TileScheduler scheduler(params.schedule, blockIdx.x);
  prefetch_tensor_maps(params.feed.tokens);
  pdl_wait();
  for (WorkTile work; scheduler.next(work);)
    producer.load({work.tile_n * Tile::kTokens, work.tile_m * Tile::kColumns, work.first_step,
                   work.end_step});
}

template <class Tile>
__device__ __forceinline__ void multiply_tiles(const PersistentParams<Tile>& params,
                                               PipelineStage* stages, int warpgroup) {
  constexpr int kTokens = Tile::kTokens;
  Mainloop<Tile> mainloop(params.feed, stages, warpgroup);
  TmaStoreBuffer buffer(
      params.epilogue.store,
      smem_base().below(params.feed.pipeline.rows() + warpgroup * params.places * kSubtileSide));
  TileScheduler scheduler(params.schedule, blockIdx.x);
  pdl_wait();
  for (WorkTile work; scheduler.next(work);) {
    typename Mainloop<Tile>::Accs acc;
    mainloop.run(acc, work.steps());
    if (scheduler.is_done()) pdl_launch_dependents();
    // If it sees a mere copy, ptxas tries to share the registers, fails, and serialises.
    const float nothing = uniform(-0.0f);
#pragma unroll 1
    for (int i = 0; i < Tile::kSlabs; ++i) {
      const int slab = warpgroup * Tile::kSlabs + i;
      const Coord3 at = {0, work.tile_m * Tile::kColumns + slab * kSlabColumns,
                         work.tile_n * kTokens};
      if (take_turn<float, kTokens / 2>(params.schedule, work, 4 * slab + warp_index() % 4,
                                        4 * Tile::kAllSlabs, acc[0])) {
        finish_subtiles<kTokens>(params.problem, params.epilogue, buffer, at, kTokens,
                                 [&](int j) { return acc[0][j]; });
      }
      unrolled<kTokens / 2>([&](int j) { acc[0][j] = plus(acc[Tile::kSlabs - 1][j], nothing); });
    }
  }
  buffer.clear();
}

template <class Tile>
__global__ void __launch_bounds__(3 * kWarpgroupSize, 1)
    int4_persistent_kernel(const __grid_constant__ PersistentParams<Tile> params) {
  static_assert(Tile::kWarpgroups == 2 && Tile::kSlabs <= 2);
  __shared__ PipelineStage stages[kMaxStages];
  const int warp = uniform(warp_index());
  if (threadIdx.x < kMaxStages) {
    stages[threadIdx.x].init(1, Tile::kWarps);
    fence_barrier_init();
  }
  __syncthreads();
  if (warp >= 4) {
    warpgroup_reg_alloc<240>();
    multiply_tiles(params, stages, warp / 4 - 1);
  } else {
    warpgroup_reg_dealloc<24>();
    if (warp == 0 && elect_one()) load_tiles(params, stages);
  }
}

template <class Tile>
struct PersistentDesign {
  using Params = PersistentParams<Tile>;

  static Footprint footprint(const Params&) {
    return {Tile::kColumns, Tile::kTokens, kStepK, 4 * Tile::kAllSlabs, sizeof(float), true};
  }
  static Kernel<Params> kernel(const Params& params, int workers) {
    return {int4_persistent_kernel<Tile>, {workers, 3 * kWarpgroupSize, params.shared_bytes()}};
  }
};

template <class Tile>
class Persistent : public Scheduled<PersistentDesign<Tile>> {
  using Base = Scheduled<PersistentDesign<Tile>>;

 public:
  explicit Persistent(const Problem& p) : Base(p.transposed()) {}

  void launch(const Problem& p, void* scratch, uintptr_t stream) const override {
    Base::launch(p.transposed(), scratch, stream);
  }
};

}  // namespace tilewright::gemm::w4
