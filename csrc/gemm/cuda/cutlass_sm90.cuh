// The large GEMMs on Hopper: CUTLASS's TMA and wgmma mainloop, in blocks that stay resident.
//
// One warp loads, running ahead into the next work tile (tile_scheduler.cuh), and two warpgroups
// multiply. If they cooperate, each has half of every tile's rows. In ping-pong each has every
// second tile whole, so that its epilogue hides behind the other's MMAs.
#pragma once

#include <cute/tensor.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>

#include "csrc/common/cuda/gemm/wgmma_epilogue.cuh"
#include "csrc/common/cuda/ptx/pdl.cuh"
#include "csrc/common/cuda/ptx/wgmma.cuh"
#include "csrc/gemm/cuda/cutlass_fp8.cuh"
#include "csrc/gemm/cuda/cutlass_loader.cuh"
#include "csrc/gemm/cuda/cutlass_types.cuh"
#include "csrc/gemm/cuda/pinned_launcher.cuh"

namespace tilewright::gemm {

// For an operand that passes through registers, CUTLASS's builder reads the count from `bytes`.
template <int kCount>
struct FixedStages : cutlass::gemm::collective::StageCount<kCount> {
  static constexpr int bytes = kCount;
};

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

  using Params = PinnedParams;
  using LoaderA =
      CutlassLoader<typename D::A, typename Mainloop::SmemLayoutA, D::kAIsKMajor, D::kClusterN>;
  using LoaderB =
      CutlassLoader<typename D::B, typename Mainloop::SmemLayoutB, D::kBIsKMajor, D::kClusterM>;

 public:
  static constexpr int kMinBlocks = 1;
  static constexpr Blueprint kBlueprint = {
      {D::kTileM * D::kClusterM, D::kTileN * D::kClusterN, D::kTileK, kTileWarps * kClusterSize,
       sizeof(Widened<Acc>), false, kPingpong},
      3 * kWarpgroupSize,
      kBareBytes + 2 * kPlaces * kSubtileBytes,
      D::kClusterM,
      D::kClusterN,
      kPlaces,
      LoaderA::kBox,
      LoaderB::kBox};

  __device__ __forceinline__ static void run(const Params& params) {
    __shared__ uint64_t words[sizeof(Barriers) / 8];  // CUTLASS's barriers cannot be constructed
    Barriers& barriers = *reinterpret_cast<Barriers*>(words);
    const int group = uniform(warpgroup_index());
    const bool loads = uniform(warp_index()) == 0;
    pdl_launch_dependents();
    if (threadIdx.x == 0) {
      prefetch_tensor_maps(params.a, params.b);
      for (Mbarrier& barrier : barriers.multiplied) barrier.init(4);
    }

    using Role = typename CutlassPipeline::ThreadCategory;
    typename CutlassPipeline::Params roles;
    roles.role = group ? Role::Consumer : loads ? Role::Producer : Role::NonParticipant;
    roles.is_leader = threadIdx.x == 0;
    roles.num_consumers = kTileWarps * kWarpSize;
    roles.transaction_bytes = Mainloop::TmaTransactionBytes;
    CutlassPipeline pipeline(barriers.pipeline, roles, Cluster{});
    cluster_sync();
    pdl_wait();

    if (group == 0) {
      warpgroup_reg_dealloc<kPingpong ? 24 : 40>();
      if (loads) load(params, pipeline);
    } else {
      warpgroup_reg_alloc<kPingpong ? 240 : 232>();
      multiply(params, pipeline, barriers, group - 1);
    }
  }

 private:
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
    if (!elect_one()) return;
    constexpr int kColumnOfBlocks = (1 << D::kClusterM) - 1;  // a bit for each, by rank
    constexpr int kRowOfBlocks = ((1 << kClusterSize) - 1) / kColumnOfBlocks;
    const int down = blockIdx.x % D::kClusterM, across = blockIdx.y;
    const LoaderA a(params.a, params.problem.a, &operands().smem_A, across, kRowOfBlocks << down);
    const LoaderB b(params.b, params.problem.b, &operands().smem_B, down,
                    kColumnOfBlocks << across * D::kClusterM);
    CutlassState state = cutlass::make_producer_start_state<CutlassPipeline>();
    TileScheduler scheduler = scheduler_of(params);
    for (WorkTile work; scheduler.next(work);) {
#pragma unroll 1
      for (int step = work.first_step; step < work.end_step; ++step, ++state) {
        pipeline.producer_acquire(state);
        Mbarrier& full = *reinterpret_cast<Mbarrier*>(pipeline.producer_get_barrier(state));
        a.load(work.batch, tile_m(work), step, state.index(), full);
        b.load(work.batch, tile_n(work), step, state.index(), full);
      }
    }
    pipeline.producer_tail(state);  // the cluster's other blocks still arrive here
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
      auto acc = mainloop(pipeline, state, work.steps(), thread, [&] {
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
  __device__ __forceinline__ static auto mainloop(CutlassPipeline pipeline, CutlassState state,
                                                  int steps, int thread, HandOver hand_over) {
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
      mainloop.mma(pipeline, state, acc, steps, thread, operands(), {});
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
      finish_subtiles<D::kTileN, std::is_integral_v<Acc>>(
          params.problem, params.epilogue, buffer, coord, D::kTileN,
          [&](int i) { return Widened<Acc>(acc(i % kValues, m, i / kValues)); });
      coord.row += 16 * kTileWarps;
    });
  }
};

template <class D>
using Cooperative = Pinned<CutlassSm90<ForCutlass<D>, false>>;
template <class D>
using Pingpong = Pinned<CutlassSm90<ForCutlass<D>, true>>;

}  // namespace tilewright::gemm
