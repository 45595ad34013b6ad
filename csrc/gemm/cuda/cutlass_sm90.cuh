// The large products on Hopper: CUTLASS's TMA and wgmma main loop, in blocks that stay resident.
//
// One warp loads, running ahead into the next unit (schedule.cuh), and two warpgroups multiply.
// If they cooperate, each has half of every tile's rows. In ping-pong each has every second tile
// whole, so that its epilogue hides behind the other's products.
#pragma once

#include <cute/tensor.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>

#include "csrc/common/cuda/wgmma.cuh"
#include "csrc/gemm/cuda/promoted.cuh"
#include "csrc/gemm/cuda/schedule.cuh"
#include "csrc/gemm/cuda/slabs.cuh"
#include "csrc/gemm/cuda/types.cuh"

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
  using Sum = typename D::Sum;
  using Tile = cute::Shape<cute::Int<D::kTileM>, cute::Int<D::kTileN>, cute::Int<D::kTileK>>;
  using Cluster = cute::Shape<cute::Int<D::kClusterM>, cute::Int<D::kClusterN>, cute::_1>;
  using Mainloop = typename cutlass::gemm::collective::CollectiveBuilder<
      cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, typename D::A, typename D::LayoutA,
      D::kAlignA, typename D::B, typename D::LayoutB, D::kAlignB, Sum, Tile, Cluster,
      FixedStages<D::kStages>,
      std::conditional_t<kPingpong, cutlass::gemm::KernelTmaWarpSpecializedPingpong,
                         cutlass::gemm::KernelTmaWarpSpecializedCooperative>>::CollectiveOp;
  using Ring = typename Mainloop::MainloopPipeline;
  using RingPlace = typename Mainloop::PipelineState;
  using Operands = typename Mainloop::TensorStorage;

  static constexpr int kTileWarps = kPingpong ? 4 : 8;
  static constexpr int kRuns = D::kTileM / (16 * kTileWarps);  // of 64 rows, in a warpgroup
  static constexpr int kClusterSize = D::kClusterM * D::kClusterN;

  struct Barriers {
    typename Mainloop::PipelineStorage ring;
    Barrier multiplied[2];  // in ping-pong, a warpgroup has started its unit's last product
  };

  static constexpr int kOperandBytes = round_up(sizeof(Operands), Panel::kAlignment);
  static constexpr int kBareBytes = kOperandBytes + Panel::kAlignment;
  static constexpr int kMaxSharedBytes = 227 * 1024 - round_up(sizeof(Barriers), 1024);
  static constexpr int kPlaces = kBareBytes + 4 * kSlabBytes <= kMaxSharedBytes ? 2 : 0;

 public:
  struct Params {
    Problem problem;
    Schedule schedule;
    typename Mainloop::Params mainloop;
    Ending ending;
  };

  static constexpr Footprint kFootprint = {D::kTileM * D::kClusterM, D::kTileN * D::kClusterN,
                                           D::kTileK, kTileWarps * kClusterSize,
                                           sizeof(Widened<Sum>)};

  static Kernel<Params> kernel(int workers, int device) {
    const int bytes = kBareBytes + 2 * kPlaces * kSlabBytes;
    return {
        cutlass_sm90_kernel<CutlassSm90>,
        {int64_t{workers} * D::kClusterM, 3 * kWarpgroupSize, bytes, D::kClusterM, D::kClusterN},
        device};
  }

  static Params describe(const Problem& p, const Schedule& schedule, int device) {
    const DeviceGuard guard(device);
    const typename Mainloop::Arguments operands = {
        static_cast<const typename D::A*>(p.a.data), strides<D::kAIsKMajor>(p.a),
        static_cast<const typename D::B*>(p.b.data), strides<D::kBIsKMajor>(p.b)};
    return {p, schedule, Mainloop::to_underlying_arguments(sizes(p), operands, nullptr),
            Ending::of(p, D::kTileN, kPlaces)};
  }

  __device__ __forceinline__ static void run(const Params& params) {
    __shared__ uint64_t words[sizeof(Barriers) / 8];  // CUTLASS's barriers cannot be constructed
    Barriers& barriers = *reinterpret_cast<Barriers*>(words);
    const int group = uniform(warpgroup_index());
    const bool loads = uniform(warp_index()) == 0;
    release_successor();
    if (threadIdx.x == 0) {
      Mainloop::prefetch_tma_descriptors(params.mainloop);
      for (Barrier& barrier : barriers.multiplied) barrier.init(4);
    }

    using Role = typename Ring::ThreadCategory;
    typename Ring::Params roles;
    roles.role = group ? Role::Consumer : loads ? Role::Producer : Role::NonParticipant;
    roles.is_leader = threadIdx.x == 0;
    roles.num_consumers = kTileWarps * kWarpSize;
    roles.transaction_bytes = params.mainloop.tma_transaction_bytes;
    Ring ring(barriers.ring, roles, Cluster{});
    cluster_sync();
    wait_for_predecessor();

    if (group == 0) {
      lower_registers<40>();
      if (loads) load(params, ring);
    } else {
      raise_registers<232>();
      multiply(params, ring, barriers, group - 1);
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
    return *static_cast<Operands*>(__cvta_shared_to_generic(first_panel().address));
  }

  // A cluster is a worker, and its blocks lie side by side in the unit.
  __device__ static Units units_of(const Params& params) {
    return {params.schedule, static_cast<int>(blockIdx.x / D::kClusterM)};
  }
  __device__ static int tile_m(const Unit& unit) {
    return unit.tile_m * D::kClusterM + blockIdx.x % D::kClusterM;
  }
  __device__ static int tile_n(const Unit& unit) { return unit.tile_n * D::kClusterN + blockIdx.y; }
  __device__ static int rank() { return blockIdx.x % D::kClusterM + blockIdx.y * D::kClusterM; }

  __device__ __forceinline__ static void load(const Params& params, Ring ring) {
    Mainloop mainloop;
    const auto sources = mainloop.load_init(sizes(params.problem), params.mainloop);
    RingPlace place = cutlass::make_producer_start_state<Ring>();
    Units units = units_of(params);
    for (Unit unit; units.next(unit); place.advance(unit.steps())) {
      const auto tile = cute::make_coord(tile_m(unit), tile_n(unit), cute::_, unit.batch);
      const auto step = cute::make_coord_iterator(unit.first_step, params.schedule.steps.divisor);
      mainloop.load(params.mainloop, ring, place, sources, tile, step, unit.steps(), lane_index(),
                    rank(), operands());
    }
    mainloop.load_tail(ring, place);  // the cluster's other blocks still arrive on this one's ring
  }

  __device__ __forceinline__ static void multiply(const Params& params, Ring ring,
                                                  Barriers& barriers, int group) {
    const int thread = (threadIdx.x - kWarpgroupSize) % (kTileWarps * kWarpSize);
    const int warp = thread / kWarpSize;
    Outbox outbox(params.ending.outlet,
                  {first_panel().address + kOperandBytes + group * kPlaces * kSlabBytes});
    RingPlace place;
    Units units = units_of(params);
    Unit unit;
    for (int n = 0; units.next(unit); ++n, place.advance(unit.steps())) {
      if (kPingpong && n % 2 != group) continue;
      const int row = tile_m(unit) * D::kTileM, column = tile_n(unit) * D::kTileN;
      prefetch_vectors(params.problem, row + 2 * thread % D::kTileM,
                       column + 2 * thread % D::kTileN);

      if (kPingpong && n) barriers.multiplied[1 - group].wait((n - 1) / 2);
      auto sums = products(params, ring, place, unit.steps(), thread, [&] {
        if (kPingpong) barriers.multiplied[group].arrive_as_warp();
      });
      if (take_turn<Sum, kRuns * D::kTileN / 2>(params.schedule, unit, rank() * kTileWarps + warp,
                                                kFootprint.warps, sums)) {
        finish_runs(params, outbox, sums,
                    {unit.out_batch, row + (kPingpong ? 0 : 64 * group), column});
      }
    }
    outbox.clear();
  }

  // Calls `hand_over` once the last product has started.
  template <class HandOver>
  __device__ __forceinline__ static auto products(const Params& params, Ring ring, RingPlace place,
                                                  int steps, int thread, HandOver hand_over) {
    if constexpr (kIsFp8<typename D::B>) {
      using Loop = Promoted<Mainloop, kTileWarps / 4>;
      auto sums = cute::partition_fragment_C(typename Loop::Mma{}, cute::take<0, 2>(Tile{}));
      const int group = uniform(thread / kWarpgroupSize);
      Loop::multiply(sums, ring, place, steps, group, operands());
      hand_over();
      return sums;
    } else {
      Mainloop mainloop;
      auto sums =
          cute::partition_fragment_C(typename Mainloop::TiledMma{}, cute::take<0, 2>(Tile{}));
      mainloop.mma(ring, place, sums, steps, thread, operands(), params.mainloop);
      hand_over();
      mainloop.mma_tail(ring, place, steps);
      cute::warpgroup_fence_operand(sums);
      return sums;
    }
  }

  // `sums` is [the values of one wgmma, wgmmas down, wgmmas across].
  template <class Sums>
  __device__ __forceinline__ static void finish_runs(const Params& params, Outbox& outbox,
                                                     const Sums& sums, MatrixCorner corner) {
    constexpr int kValues = cute::size<0>(typename Sums::layout_type{});
    unrolled<kRuns>([&](int run) {
      finish_slabs<D::kTileN>(params.problem, params.ending, outbox, corner, D::kTileN, [&](int i) {
        return Widened<Sum>(sums(i % kValues, run, i / kValues));
      });
      corner.row += 16 * kTileWarps;
    });
  }
};

template <class D>
using Cooperative = Scheduled<CutlassSm90<D, false>>;
template <class D>
using Pingpong = Scheduled<CutlassSm90<D, true>>;

}  // namespace tilewright::gemm
