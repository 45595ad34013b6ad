// GEMMs with few rows, whose time is that of reading b once.
//
// The operands change places: b's rows fill wgmma's 64, and the few rows of a are its narrow side.
// The blocks of a cluster split K, so that all SMs read, and add their accumulators through each
// other's shared memory, in order. Up to 64 rows the pipeline is small enough for two blocks on an
// SM, so the next launch starts early, and has the L2 fetch the start of its b while this one ends.
// Long runs of K may give that up: see `kernel_for`.
#pragma once

#include "csrc/common/cuda/gemm/block_scales.cuh"
#include "csrc/common/cuda/gemm/cluster_sum.cuh"
#include "csrc/common/cuda/gemm/eviction.cuh"
#include "csrc/common/cuda/gemm/fp8_promotion.cuh"
#include "csrc/common/cuda/gemm/launcher.h"
#include "csrc/common/cuda/gemm/tile_scheduler.cuh"
#include "csrc/common/cuda/gemm/types.cuh"
#include "csrc/common/cuda/host/launch.h"
#include "csrc/common/cuda/pipeline.cuh"
#include "csrc/common/cuda/ptx/pdl.cuh"
#include "csrc/common/cuda/ptx/tma.cuh"

namespace tilewright::gemm {

template <class Tail>
struct SwapAbParams {
  typename Tail::Problem problem;
  Cut runs;
  CUtensorMap a_map, b_map;
};

template <class D>
class SwapAbBlock {
  using T = typename D::A;
  using Acc = typename D::Acc;
  using Tail = typename D::Tail;
  static constexpr int kM = D::kTileM, kN = D::kTileN, kK = D::kTileK, kStages = D::kStages;
  static_assert(std::is_same_v<T, typename D::B> && kK * sizeof(T) == SmemTile::kRowBytes);

  static constexpr int kEarlySteps = 4;   // more would only hold up TMA
  static constexpr int kTailMayLoad = 1;  // a named barrier
  static constexpr int kConsumerWarps = kN / 16;
  static constexpr int kStageBytes = (kM + kN) * SmemTile::kRowBytes;
  static constexpr bool kHasBlockScales = D::kHasBlockScales;
  static constexpr int kReaders = kConsumerWarps * (kHasBlockScales ? kWarpSize : 1);
  static constexpr int kArrivals = kHasTail<Tail> ? Tail::kArrivals : 1;
  static constexpr int kOtherLoaders = kHasBlockScales ? kScaleWarps : kHasTail<Tail>;
  static_assert(!kHasBlockScales || (!kHasTail<Tail> && scale_run(kN) == kN));
  static constexpr int kScaleBytes = kHasBlockScales * scale_offset(kM);
  using Sum = ClusterSum<Acc, kM, kN>;
  static_assert(Sum::kBytes <= kStages * kStageBytes);

  using Accs = Accumulator<kM, Acc>;
  using Stages = Pipeline<StaticState<kStages>>;

 public:
  static constexpr int kThreads = (kConsumerWarps + 1 + kOtherLoaders) * kWarpSize;
  static constexpr int kSharedBytes = kStages * (kStageBytes + kScaleBytes) + SmemTile::kAlignment;

  __device__ SwapAbBlock(const SwapAbParams<Tail>& params, PipelineStage* stages)
      : params_(params), p_(params.problem), stages_(stages), part_(blockIdx.x % p_.splits) {
    const int tile = blockIdx.x / p_.splits, down = ceil_div(p_.m, kM), across = ceil_div(p_.n, kN);
    row_ = tile % down * kM, column_ = tile / down % across * kN, batch_ = tile / down / across;
    first_step_ = params.runs.start(part_), steps_ = params.runs.start(part_ + 1) - first_step_;
  }

  __device__ __forceinline__ void run() const {
    const bool loads = uniform(warp_index()) == kConsumerWarps;
    const bool multiplies = kOtherLoaders ? uniform(warp_index()) < kConsumerWarps : !loads;
    if (threadIdx.x < kStages) {
      stages_[threadIdx.x].init(kArrivals + kHasBlockScales * kScaleArrivals, kReaders);
      fence_async_proxy();
    }
    if (loads && elect_one()) {
      prefetch_tensor_maps(params_.a_map);
      for (int step = 0; step < min(kEarlySteps, steps_); ++step) {
        tma_prefetch(params_.b_map, coord(p_.b, column_, step));
      }
    }
    if (kHasBlockScales && !loads && !multiplies) scale_copier().prefetch();
    __syncthreads();
    await_operands<Tail>();

    Accs acc;
    if (multiplies) {
      prefetch_vectors(p_, row_ + threadIdx.x % kM, column_ + threadIdx.x % kN);
      multiply(acc);
    } else if (loads) {
      if (elect_one()) load();
      __syncwarp();
      if constexpr (kHasTail<Tail>) named_barrier_arrive(kTailMayLoad, 2 * kWarpSize);
    } else if constexpr (kHasTail<Tail>) {
      load_tail();
    } else if constexpr (kHasBlockScales) {
      load_scales();
    }
    __syncthreads();
    if (multiplies) Sum::lay_out(acc, 16 * warp_index());
    cluster_sync();
    Sum::template add_and_finish<kThreads>(p_, part_, {batch_, row_, column_});
    if (p_.splits > 1) cluster_sync();  // no block may end while another reads its accumulators
  }

 private:
  __device__ static SmemTile b_smem(int stage) { return smem_base().below(stage * kN); }
  __device__ static SmemTile a_smem(int stage) { return b_smem(kStages).below(stage * kM); }
  __device__ static uint32_t scales_smem(int stage) {
    return a_smem(kStages).address + stage * kScaleBytes;
  }

  __device__ Coord3 coord(const Matrix& matrix, int row, int step) const {
    return {matrix.batch_stride ? batch_ : 0, row, (first_step_ + step) * kK};
  }

  __device__ void load() const {
    const uint64_t policy = eviction_policy(p_, /*of_a=*/false, kM, kN);
    for (Stages at(stages_); at.step < steps_; at.advance()) {
      Mbarrier& full = at.producer_acquire();
      full.arrive_and_expect_tx<kArrivals>((kN + min(kM, p_.m)) * SmemTile::kRowBytes);
      tma_load(b_smem(at.index()), params_.b_map, coord(p_.b, column_, at.step), full, policy);
      tma_load(a_smem(at.index()), params_.a_map, coord(p_.a, row_, at.step), full);
    }
    pdl_launch_dependents();
  }

  __device__ ScaleCopier scale_copier() const {
    return {p_, batch_, {row_, kM, column_, kN}, first_step_};
  }

  __device__ __forceinline__ void load_scales() const {
    scale_copier().run(uniform(warp_index()) == kConsumerWarps + 1, [&](auto copy) {
#pragma unroll 1
      for (Stages at(stages_); at.step < steps_; at.advance())
        copy(scales_smem(at.index()), at.producer_acquire());
    });
  }

  __device__ __forceinline__ void load_tail() const {
    const Region own = {row_, kM, column_, kN};
    const typename Tail::Loader loader(p_, {own, own, part_ == 0});
    named_barrier_sync(kTailMayLoad, 2 * kWarpSize);
    loader.load([&] {
      const Stages at = Stages(stages_).after(steps_);
      return TailStage{int(at.index()), b_smem(at.index()), at.producer_acquire()};
    });
  }

  __device__ __forceinline__ void multiply(Accs& acc) const {
    const KMajorDescriptor first_wide =
        columns_of({uniform(b_smem(0).below(64 * warpgroup_index()).address)});
    const KMajorDescriptor first_narrow = columns_of({uniform(a_smem(0).address)});
    Fp8Promotion<kM> promotion;
    std::conditional_t<kHasBlockScales, SwappedBlockFactors<kM>, NoFactors> factors;
    acc = {};
    acc.fence_operand();
#pragma unroll 1
    for (Stages at(stages_); at.step < steps_; at.advance()) {
      const int index = uniform(at.index());
      const KMajorDescriptor wide = first_wide.advanced(index * kN * SmemTile::kRowBytes);
      const KMajorDescriptor narrow = first_narrow.advanced(index * kM * SmemTile::kRowBytes);
      at.consumer_wait();
      if constexpr (kIsFp8<T>) {
        promotion.start([&](auto& part) { wgmma_tiles<T>(part, wide, narrow, false); });
        factors.read(scales_smem(index));
        warpgroup_wait();
        kHasBlockScales ? at.stage().empty.arrive() : at.stage().empty.arrive_as_warp();
        promotion.add_to(acc.values, factors);
      } else {
        warpgroup_arrive();
        wgmma_tiles<T>(acc, wide, narrow);
        warpgroup_commit_batch();
        warpgroup_wait<1>();
        if (at.step) at.after(-1).stage().empty.arrive_as_warp();
      }
    }
    warpgroup_wait();
    acc.fence_operand();
    if constexpr (kHasTail<Tail>) {
      const Stages at = Stages(stages_).after(steps_);
      at.consumer_wait();
      if (part_ == 0) Tail::add_swapped(acc, b_smem(at.index()));
    }
  }

  const SwapAbParams<Tail>& params_;
  const typename Tail::Problem& p_;
  PipelineStage* const stages_;
  const int part_;
  int batch_, row_, column_, first_step_, steps_;
};

template <class D>
__global__ void __launch_bounds__(SwapAbBlock<D>::kThreads)
    swap_ab_kernel(const __grid_constant__ SwapAbParams<typename D::Tail> params) {
  __shared__ PipelineStage stages[D::kStages];
  SwapAbBlock<D>(params, stages).run();
}

template <class D, class Problem = typename D::Tail::Problem>
class SwapAb : public LauncherOf<Problem> {
  using Block = SwapAbBlock<D>;
  using Params = SwapAbParams<typename D::Tail>;

 public:
  explicit SwapAb(const Problem& p)
      // TMA is slow to fill rows with zeros, and nothing reads the accumulators of absent rows.
      : params_{p, Cut::of(ceil_div(p.k, D::kTileK), p.splits),
                map_operand(p, p.a, p.m, std::min(D::kTileM, p.m)),
                map_operand(p, p.b, p.n, D::kTileN)},
        kernel_(kernel_for(p)) {}

  void launch(const Problem& p, void*, uintptr_t stream) const override {
    Params params = params_;
    params.problem = p;
    retarget(params.a_map, p.a.data), retarget(params.b_map, p.b.data);
    kernel_.launch(params, stream);
  }

 private:
  static constexpr int kManySteps = 48, kOverHalfAnSm = 116 * 1024;

  // Blocks that start early go two at a time to the first SMs with room, and leave others idle.
  // Over many steps that loses more than the early start gains. So if there is an SM for each,
  // they ask for too much shared memory to share one, unless another kernel must fit beside them.
  static Kernel<Params> kernel_for(const Problem& p) {
    const int64_t tiles = int64_t{p.batches} * ceil_div(p.m, D::kTileM) * ceil_div(p.n, D::kTileN);
    const auto with = [&](int shared_bytes) -> Kernel<Params> {
      return {swap_ab_kernel<D>, {tiles * p.splits, Block::kThreads, shared_bytes, p.splits}};
    };
    const Kernel<Params> sharing = with(Block::kSharedBytes);
    if (D::Tail::kRunsBeside || p.k / D::kTileK / p.splits < kManySteps) return sharing;
    try {
      const Kernel<Params> apart = with(std::max(+Block::kSharedBytes, +kOverHalfAnSm));
      return tiles <= apart.resident_clusters() ? apart : sharing;
    } catch (const DoesNotFit&) {  // in a MIG slice
      return sharing;
    }
  }

  Params params_;
  Kernel<Params> kernel_;
};

}  // namespace tilewright::gemm
