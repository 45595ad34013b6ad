// The large GEMMs on Hopper: CUTLASS's TMA and wgmma mainloop, in blocks that stay resident.
//
// One warp loads, running ahead into the next work tile (tile_scheduler.cuh), and two warpgroups
// multiply. If they cooperate, each has half of every tile's rows. In ping-pong each has every
// second tile whole, so that its epilogue hides behind the other's MMAs.
#pragma once

#include <cute/tensor.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>

#include "csrc/common/cuda/gemm/scheduled.cuh"
#include "csrc/common/cuda/gemm/wgmma_epilogue.cuh"
#include "csrc/common/cuda/ptx/pdl.cuh"
#include "csrc/common/cuda/ptx/wgmma.cuh"
#include "csrc/gemm/cuda/cutlass_fp8.cuh"
#include "csrc/gemm/cuda/cutlass_types.cuh"

namespace tilewright::gemm {

// For an operand that passes through registers, CUTLASS's builder reads the count from `bytes`.
template <int kCount>
struct FixedStages : cutlass::gemm::collective::StageCount<kCount> {
  static constexpr int bytes = kCount;
};

template <class Design>
__global__ void __launch_bounds__(3 * kWarpgroupSize, 1)
    cutlass_sm90_kernel(const __grid_constant__ typename Design::Params params) {
  Design::run(params);
}

template <class D, bool kPingpong>
class CutlassSm90 {
  using Acc = typename D::Acc;
  using Tile = cute::Shape<cute::Int<D::kTileM>, cute::Int<D::kTileN>, cute::Int<D::kTileK>>;
  using Cluster = cute::Shape<cute::Int<D::kClusterM>, cute::Int<D::kClusterN>, cute::_1>;
  using Mainloop = typename cutlass::gemm::collective::CollectiveBuilder<
      cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, typename D::A, typename D::LayoutA,
      D::kAlignA, typename D::B, typename D::LayoutB, D::kAlignB, Acc, Tile, Cluster,
      FixedStages<D::kStages>,
      std::conditional_t<kPingpong, cutlass::gemm::KernelTmaWarpSpecializedPingpong,
                         cutlass::gemm::KernelTmaWarpSpecializedCooperative>>::CollectiveOp;
  using CutlassPipeline = typename Mainloop::MainloopPipeline;
  using CutlassState = typename Mainloop::PipelineState;
  using Operands = typename Mainloop::TensorStorage;

  static constexpr int kTileWarps = kPingpong ? 4 : 8;
  static constexpr int kMBlocks = D::kTileM / (16 * kTileWarps);  // in a warpgroup
  static constexpr int kClusterSize = D::kClusterM * D::kClusterN;

  struct Barriers {
    typename Mainloop::PipelineStorage pipeline;
    Mbarrier multiplied[2];  // in ping-pong, a warpgroup has started its work tile's last MMA
  };

  static constexpr int kOperandBytes = round_up(sizeof(Operands), SmemTile::kAlignment);
  static constexpr int kBareBytes = kOperandBytes + SmemTile::kAlignment;
  static constexpr int kMaxSharedBytes = 227 * 1024 - round_up(sizeof(Barriers), 1024);
  static constexpr int kPlaces = kBareBytes + 4 * kSubtileBytes <= kMaxSharedBytes ? 2 : 0;

 public:
  struct Params {
    Problem problem;
    TileSchedule schedule;
    typename Mainloop::Params mainloop;
    EpilogueParams epilogue;

    explicit Params(const Problem& p)
        : problem(p),
          mainloop(Mainloop::to_underlying_arguments(
              sizes(p),
              {static_cast<const typename D::A*>(kNoMemory), strides<D::kAIsKMajor>(p.a),
               static_cast<const typename D::B*>(kNoMemory), strides<D::kBIsKMajor>(p.b)},
              nullptr)),
          epilogue(p, D::kTileN, kPlaces) {}

    void retarget() {
      const auto map_of = [](auto& copy) {
        return const_cast<CUtensorMap*>(copy.get_tma_descriptor());
      };
      tilewright::retarget(*map_of(mainloop.tma_load_a), problem.a.data);
      tilewright::retarget(*map_of(mainloop.tma_load_b), problem.b.data);
      epilogue.retarget(problem);
    }
  };

  static Footprint footprint(const Params&) {
    return {D::kTileM * D::kClusterM, D::kTileN * D::kClusterN, D::kTileK,
            kTileWarps * kClusterSize, sizeof(Widened<Acc>)};
  }

  static Kernel<Params> kernel(const Params&, int workers) {
    const int bytes = kBareBytes + 2 * kPlaces * kSubtileBytes;
    return {
        cutlass_sm90_kernel<CutlassSm90>,
        {int64_t{workers} * D::kClusterM, 3 * kWarpgroupSize, bytes, D::kClusterM, D::kClusterN}};
  }

  __device__ __forceinline__ static void run(const Params& params) {
    __shared__ uint64_t words[sizeof(Barriers) / 8];  // CUTLASS's barriers cannot be constructed
    Barriers& barriers = *reinterpret_cast<Barriers*>(words);
    const int group = uniform(warpgroup_index());
    const bool loads = uniform(warp_index()) == 0;
    pdl_launch_dependents();
    if (threadIdx.x == 0) {
      Mainloop::prefetch_tma_descriptors(params.mainloop);
      for (Mbarrier& barrier : barriers.multiplied) barrier.init(4);
    }

    using Role = typename CutlassPipeline::ThreadCategory;
    typename CutlassPipeline::Params roles;
    roles.role = group ? Role::Consumer : loads ? Role::Producer : Role::NonParticipant;
    roles.is_leader = threadIdx.x == 0;
    roles.num_consumers = kTileWarps * kWarpSize;
    roles.transaction_bytes = params.mainloop.tma_transaction_bytes;
    CutlassPipeline pipeline(barriers.pipeline, roles, Cluster{});
    cluster_sync();
    pdl_wait();

    if (group == 0) {
      warpgroup_reg_dealloc<40>();
      if (loads) load(params, pipeline);
    } else {
      warpgroup_reg_alloc<232>();
      multiply(params, pipeline, barriers, group - 1);
    }
  }

 private:
  __host__ __device__ static auto sizes(const Problem& p) {
    return cute::make_shape(p.m, p.n, p.k, p.batches);
  }

  template <bool kIsKMajor>
  static auto strides(const Matrix& matrix) {
    if constexpr (kIsKMajor) {
      return cute::make_stride(matrix.row_stride, cute::_1{}, matrix.batch_stride);
    } else {
      return cute::make_stride(cute::_1{}, matrix.column_stride, matrix.batch_stride);
    }
  }

  __device__ static Operands& operands() {
    return *static_cast<Operands*>(__cvta_shared_to_generic(smem_base().address));
  }

  // A cluster is a worker, and its blocks lie side by side in the work tile.
  __device__ static TileScheduler scheduler_of(const Params& params) {
    return {params.schedule, static_cast<int>(blockIdx.x / D::kClusterM)};
  }
  __device__ static int tile_m(const WorkTile& work) {
    return work.tile_m * D::kClusterM + blockIdx.x % D::kClusterM;
  }
  __device__ static int tile_n(const WorkTile& work) {
    return work.tile_n * D::kClusterN + blockIdx.y;
  }
  __device__ static int rank() { return blockIdx.x % D::kClusterM + blockIdx.y * D::kClusterM; }

  __device__ __forceinline__ static void load(const Params& params, CutlassPipeline pipeline) {
    Mainloop mainloop;
    const auto sources = mainloop.load_init(sizes(params.problem), params.mainloop);
    CutlassState state = cutlass::make_producer_start_state<CutlassPipeline>();
    TileScheduler scheduler = scheduler_of(params);
    for (WorkTile work; scheduler.next(work); state.advance(work.steps())) {
      const auto tile = cute::make_coord(tile_m(work), tile_n(work), cute::_, work.batch);
      const auto step = cute::make_coord_iterator(work.first_step, params.schedule.steps.divisor);
      mainloop.load(params.mainloop, pipeline, state, sources, tile, step, work.steps(),
                    lane_index(), rank(), operands());
    }
    mainloop.load_tail(pipeline, state);  // the cluster's other blocks still arrive here
  }

  __device__ __forceinline__ static void multiply(const Params& params, CutlassPipeline pipeline,
                                                  Barriers& barriers, int group) {
    const int thread = (threadIdx.x - kWarpgroupSize) % (kTileWarps * kWarpSize);
    const int warp = thread / kWarpSize;
    TmaStoreBuffer buffer(params.epilogue.store,
                          {smem_base().address + kOperandBytes + group * kPlaces * kSubtileBytes});
    CutlassState state;
    TileScheduler scheduler = scheduler_of(params);
    WorkTile work;
    for (int n = 0; scheduler.next(work); ++n, state.advance(work.steps())) {
      if (kPingpong && n % 2 != group) continue;
      const int row = tile_m(work) * D::kTileM, column = tile_n(work) * D::kTileN;
      prefetch_vectors(params.problem, row + 2 * thread % D::kTileM,
                       column + 2 * thread % D::kTileN);

      if (kPingpong && n) barriers.multiplied[1 - group].wait((n - 1) / 2);
      auto acc = mainloop(params, pipeline, state, work.steps(), thread, [&] {
        if (kPingpong) barriers.multiplied[group].arrive_as_warp();
      });
      if (take_turn<Acc, kMBlocks * D::kTileN / 2>(
              params.schedule, work, rank() * kTileWarps + warp, kTileWarps * kClusterSize, acc)) {
        finish_m_blocks(params, buffer, acc,
                        {work.out_batch, row + (kPingpong ? 0 : 64 * group), column});
      }
    }
    buffer.clear();
  }

  // Calls `hand_over` once the last MMA has started.
  template <class HandOver>
  __device__ __forceinline__ static auto mainloop(const Params& params, CutlassPipeline pipeline,
                                                  CutlassState state, int steps, int thread,
                                                  HandOver hand_over) {
    if constexpr (D::kPromotes) {
      const int group = uniform(thread / kWarpgroupSize);
      auto acc =
          CutlassFp8<Mainloop, kTileWarps / 4>::multiply(pipeline, state, steps, group, operands());
      hand_over();
      return acc;
    } else {
      Mainloop mainloop;
      auto acc =
          cute::partition_fragment_C(typename Mainloop::TiledMma{}, cute::take<0, 2>(Tile{}));
      mainloop.mma(pipeline, state, acc, steps, thread, operands(), params.mainloop);
      hand_over();
      mainloop.mma_tail(pipeline, state, steps);
      cute::warpgroup_fence_operand(acc);
      return acc;
    }
  }

  // `acc` is [the values of one wgmma, wgmmas down, wgmmas across].
  template <class Accs>
  __device__ __forceinline__ static void finish_m_blocks(const Params& params,
                                                         TmaStoreBuffer& buffer, const Accs& acc,
                                                         Coord3 coord) {
    constexpr int kValues = cute::size<0>(typename Accs::layout_type{});
    unrolled<kMBlocks>([&](int m) {
      finish_subtiles<D::kTileN>(
          params.problem, params.epilogue, buffer, coord, D::kTileN,
          [&](int i) { return Widened<Acc>(acc(i % kValues, m, i / kValues)); });
      coord.row += 16 * kTileWarps;
    });
  }
};

template <class D>
using Cooperative = Scheduled<CutlassSm90<ForCutlass<D>, false>>;
template <class D>
using Pingpong = Scheduled<CutlassSm90<ForCutlass<D>, true>>;

}  // namespace tilewright::gemm
