// The int4 kernel for many tiles. Blocks stay resident and follow a `TileSchedule`. The schedule
// and the epilogue get the transposed problem, whose rows are the weights' columns, as wgmma's are.
#pragma once

#include "csrc/common/cuda/gemm/runs.cuh"
#include "csrc/common/cuda/gemm/scheduled.cuh"
#include "csrc/common/cuda/gemm/wgmma_epilogue.cuh"
#include "csrc/common/cuda/ptx/pdl.cuh"
#include "csrc/gemm/cuda/int4/mainloop.cuh"

namespace tilewright::gemm::w4 {

template <class Tile>
struct PersistentParams {
  static constexpr int kPlaces = Tile::kSlabs * Tile::kTokens / kSubtileSide;  // for a whole tile
  static constexpr int kOtherBytes =
      Tile::kWarpgroups * kPlaces * kSubtileBytes + SmemTile::kAlignment;

  Problem problem;
  TileSchedule schedule;
  Cut runs;
  Feed<Tile> feed;
  TmaStoreDescriptor store;

  explicit PersistentParams(const Problem& p)
      : problem(p),
        runs(Cut::of(ceil_div(p.k, kStepK), p.runs)),
        feed(p.transposed(), 226 * 1024 - kOtherBytes),
        store(TmaStoreDescriptor::of(p, Tile::kTokens, kPlaces)) {
    if (!store.places) throw std::logic_error("tilewright: TMA cannot store this result");
    if (p.runs > 1 && Tile::kSlabs > 1) throw std::logic_error("tilewright: no room to add runs");
  }

  int shared_bytes() const { return feed.shared_bytes() + kOtherBytes; }
  void retarget() { feed.retarget(problem.b, problem.a), store.retarget(problem.out); }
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

// It gives the bits of `Epilogue`, but has only the options that int4 takes: the others would
// spill.
template <class Tile, int kTokens>
__device__ __forceinline__ void finish_slab(const PersistentParams<Tile>& params,
                                            const WorkTile& work, int slab, TmaStoreBuffer& buffer,
                                            Accumulator<kTokens>& acc) {
  const Problem& p = params.problem;
  const int warp = warp_index() % 4, row = work.tile_m * Tile::kColumns + slab * kSlabColumns;
  if (!take_turn<float, kTokens / 2>(params.schedule, work, 4 * slab + warp, 4 * Tile::kAllSlabs,
                                     acc))
    return;
  float biases[2] = {-0.0f, -0.0f};  // which change no bit
  with_type<float>(p.row_bias.data, p.row_bias.type, [&](const auto* data) {
    unrolled<2>([&](int i) {
      if (data)
        biases[i] =
            float(data[min(row + 16 * warp + lane_row() + 8 * i, p.m - 1) * p.row_bias.stride]);
    });
  });
  unrolled<kTokens / kSubtileSide>([&](int subtile) {
    float values[2][16];
    for_each(values, [&](float& x, int i, int j) {
      x = plus(acc_in_subtile<kTokens>([&](int at) { return acc[at]; }, subtile, i, j), biases[i]);
    });
    with_activation<float>(p.activation, [&](auto function) {
      for_each(values, [&](float& x, int, int) { x = function(x); });
    });
    const int token = work.tile_n * kTokens + subtile * kSubtileSide;
    if (row < p.m && token < p.n) buffer.send(values, p.out.type, {0, row, token}, false);
  });
}

template <class Tile>
__device__ __forceinline__ void multiply_tiles(const PersistentParams<Tile>& params,
                                               PipelineStage* stages, int warpgroup) {
  Mainloop<Tile> mainloop(params.feed, stages, warpgroup);
  TmaStoreBuffer buffer(params.store, smem_base().below(params.feed.pipeline.rows() +
                                                        warpgroup * params.kPlaces * kSubtileSide));
  TileScheduler scheduler(params.schedule, blockIdx.x);
  pdl_wait();
  do {
    WorkTile work = {};
    scheduler.next(work);
    typename Mainloop<Tile>::Accs acc;
    if constexpr (Tile::kSlabs == 1) {
      const int runs = params.problem.runs;
      add_runs(acc[0], runs, runs > 1 ? params.runs : Cut{work.steps(), 0}, [&](int steps) {
        typename Mainloop<Tile>::Accs sums;
        mainloop.run(sums, steps);
        return sums[0];
      });
    } else {
      mainloop.run(acc, work.steps());
    }
    if (scheduler.is_done()) pdl_launch_dependents();
    unrolled<Tile::kSlabs>([&](int slab) {
      finish_slab(params, work, Tile::kSlabs * warpgroup + slab, buffer, acc[slab]);
    });
  } while (!scheduler.is_done());
  buffer.clear();
}

template <class Tile>
__global__ void __launch_bounds__(3 * kWarpgroupSize, 1)
    int4_persistent_kernel(const __grid_constant__ PersistentParams<Tile> params) {
  static_assert(Tile::kWarpgroups == 2);
  __shared__ PipelineStage stages[kMaxStages];
  const int warp = uniform(warp_index());
  init_stages<Tile>(stages);
  if (warp >= 4) {
    warpgroup_reg_alloc<232>();
    multiply_tiles(params, stages, warp / 4 - 1);
  } else {
    warpgroup_reg_dealloc<40>();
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
