// GEMMs with few rows, whose time is that of reading b once.
//
// The operands change places: b's rows fill wgmma's 64, and the few rows of a are its narrow side.
// The blocks of a cluster split K, so that all SMs read, and add their accumulators through each
// other's shared memory, in order. Up to 64 rows the pipeline is small enough for two blocks on an
// SM, so the next launch starts early, and has the L2 fetch the start of its b while this one ends.
#pragma once

#include <cute/atom/mma_atom.hpp>
#include <cute/tensor.hpp>

#include "csrc/common/cuda/gemm/operand_map.h"
#include "csrc/common/cuda/gemm/tile_scheduler.cuh"
#include "csrc/common/cuda/ptx/pdl.cuh"
#include "csrc/common/cuda/ptx/tma.cuh"
#include "csrc/common/cuda/ptx/wgmma.cuh"
#include "csrc/gemm/cuda/types.cuh"

namespace tilewright::gemm {

struct SwapAbParams {
  Problem problem;
  Cut runs;
  CUtensorMap a_map, b_map;
};

template <class D>
class SwapAbBlock {
  using T = typename D::A;
  using Acc = typename D::Acc;
  static constexpr int kM = D::kTileM, kN = D::kTileN, kK = D::kTileK, kStages = D::kStages;
  static_assert(std::is_same_v<T, typename D::B> && kK * sizeof(T) == SmemTile::kRowBytes);

  static constexpr int kEarlySteps = 4;  // more would only hold up TMA
  static constexpr int kConsumerWarps = kN / 16;
  static constexpr int kStageBytes = (kM + kN) * SmemTile::kRowBytes;
  static constexpr int kAccStride = kN + 4;  // free of bank conflicts
  static_assert(kM * kAccStride * sizeof(Acc) <= kStages * kStageBytes);

  using Tile = cute::Shape<cute::Int<kN>, cute::Int<kM>, cute::Int<kK>>;
  using Mma = decltype(cute::make_tiled_mma(cute::GMMA::ss_op_selector<T, T, Acc, Tile>(),
                                            cute::Layout<cute::Shape<cute::Int<kN / 64>>>{}));

 public:
  static constexpr int kThreads = (kConsumerWarps + 1) * kWarpSize;
  static constexpr int kSharedBytes = kStages * kStageBytes + SmemTile::kAlignment;
  static constexpr int kMaxSplits = 8;

  struct Stage {
    Mbarrier full, empty;
  };

  __device__ SwapAbBlock(const SwapAbParams& params, Stage* stages)
      : params_(params), p_(params.problem), stages_(stages), part_(blockIdx.x % p_.splits) {
    const int tile = blockIdx.x / p_.splits, down = ceil_div(p_.m, kM), across = ceil_div(p_.n, kN);
    row_ = tile % down * kM, column_ = tile / down % across * kN, batch_ = tile / down / across;
    first_step_ = params.runs.start(part_), steps_ = params.runs.start(part_ + 1) - first_step_;
  }

  __device__ __forceinline__ void run() const {
    const bool loads = uniform(warp_index()) == kConsumerWarps;
    if (threadIdx.x < kStages) {
      stages_[threadIdx.x].full.init(1);
      stages_[threadIdx.x].empty.init(kConsumerWarps);
      fence_async_proxy();
    }
    if (loads && elect_one()) {
      prefetch_tma_descriptor(params_.a_map);
      for (int step = 0; step < min(kEarlySteps, steps_); ++step) {
        tma_prefetch(params_.b_map, coord(p_.b, column_, step));
      }
    }
    __syncthreads();
    pdl_wait();

    auto acc = cute::partition_fragment_C(Mma{}, cute::take<0, 2>(Tile{}));
    if (!loads) {
      prefetch_vectors(p_, row_ + threadIdx.x % kM, column_ + threadIdx.x % kN);
      multiply(acc);
    } else {
      if (elect_one()) load();
      __syncwarp();
    }
    __syncthreads();
    if (!loads) lay_out(acc);
    cluster_sync();
    add_and_finish();
    if (p_.splits > 1) cluster_sync();  // no block may end while another reads its accumulators
  }

 private:
  __device__ static SmemTile b_smem(int stage) { return smem_base().below(stage * kN); }
  __device__ static SmemTile a_smem(int stage) { return b_smem(kStages).below(stage * kM); }

  __device__ Coord3 coord(const Matrix& matrix, int row, int step) const {
    return {matrix.batch_stride ? batch_ : 0, row, (first_step_ + step) * kK};
  }

  __device__ void load() const {
    for (int step = 0; step < steps_; ++step) {
      const int index = step % kStages;
      Stage& stage = stages_[index];
      if (step >= kStages) stage.empty.wait(step / kStages - 1);
      stage.full.arrive_and_expect_tx((kN + min(kM, p_.m)) * SmemTile::kRowBytes);
      tma_load(b_smem(index), params_.b_map, coord(p_.b, column_, step), stage.full);
      tma_load(a_smem(index), params_.a_map, coord(p_.a, row_, step), stage.full);
    }
    pdl_launch_dependents();
  }

  template <int kRows>
  __device__ static auto tiles(SmemTile first) {
    const auto shape = cute::Shape<cute::Int<kRows>, cute::Int<kK>, cute::Int<kStages>>{};
    T* data = static_cast<T*>(__cvta_shared_to_generic(first.address));
    return cute::make_tensor(cute::make_smem_ptr(data),
                             cute::tile_to_shape(cute::GMMA::Layout_K_SW128_Atom<T>{}, shape));
  }

  // fp8 sums leave the tensor cores' short accumulator after every step.
  template <class Accs>
  __device__ __forceinline__ void multiply(Accs& acc) const {
    using cute::_;
    Mma mma;
    const auto own = mma.get_slice(uniform(warpgroup_index()) * kWarpgroupSize);
    const auto wide = own.make_fragment_A(own.partition_A(tiles<kN>(b_smem(0))));
    const auto narrow = own.make_fragment_B(own.partition_B(tiles<kM>(a_smem(0))));
    Accs short_acc;
    Accs& target = kIsFp8<T> ? short_acc : acc;
    cute::clear(acc);
    cute::warpgroup_fence_operand(target);
#pragma unroll 1
    for (int step = 0; step < steps_; ++step) {
      const int index = uniform(step % kStages);
      stages_[index].full.wait(step / kStages);
      warpgroup_arrive();
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const bool adds = i || !kIsFp8<T>;
        mma.accumulate_ = adds ? cute::GMMA::ScaleOut::One : cute::GMMA::ScaleOut::Zero;
        cute::gemm(mma, wide(_, _, i, index), narrow(_, _, i, index), target);
      }
      warpgroup_commit_batch();
      if constexpr (kIsFp8<T>) {
        warpgroup_wait();
        cute::warpgroup_fence_operand(target);
        stages_[index].empty.arrive_as_warp();
        unrolled<kM / 2>([&](int i) { acc[i] += short_acc[i]; });
      } else {
        warpgroup_wait<1>();
        if (step) stages_[(step - 1) % kStages].empty.arrive_as_warp();
      }
    }
    warpgroup_wait();
    cute::warpgroup_fence_operand(acc);
  }

  // Writes the block's accumulators over the pipeline, as rows of the output.
  template <class Accs>
  __device__ __forceinline__ static void lay_out(const Accs& acc) {
    Acc* own = static_cast<Acc*>(__cvta_shared_to_generic(smem_base().address)) +
               2 * lane_part() * kAccStride + 16 * warp_index() + lane_row();
    unrolled<kM / 2>(
        [&](int i) { own[(i / 4 * 8 + i % 2) * kAccStride + i / 2 % 2 * 8] = acc[i]; });
  }

  // All threads of the cluster share the tile, four neighbours at a time.
  __device__ __forceinline__ void add_and_finish() const {
    constexpr int kQuadsAcross = kN / 4;
    const int quads = min(kM, p_.m - row_) * kQuadsAcross;
#pragma unroll 1
    for (int quad = part_ * kThreads + threadIdx.x; quad < quads; quad += p_.splits * kThreads) {
      const int row = quad / kQuadsAcross, column = quad % kQuadsAcross * 4;
      const uint32_t address = smem_base().address + (row * kAccStride + column) * sizeof(Acc);
      float4 parts[kMaxSplits];
      unrolled<kMaxSplits>([&](int part) {
        if (part < p_.splits) parts[part] = ld_dsmem(part, address);
      });
      Acc total[1][4];
      unrolled<kMaxSplits>([&](int part) {
        Acc four[4];
        memcpy(four, &parts[part], sizeof(four));
        if (part >= p_.splits) return;
        for_each(total,
                 [&](Acc& acc_at, int, int j) { acc_at = part ? plus(acc_at, four[j]) : four[j]; });
      });
      finish(p_, Patch<1, 0, 2, 2>{batch_, row_ + row, column_ + column}, total);
    }
  }

  const SwapAbParams& params_;
  const Problem& p_;
  Stage* const stages_;
  const int part_;
  int batch_, row_, column_, first_step_, steps_;
};

template <class D>
__global__ void __launch_bounds__(SwapAbBlock<D>::kThreads)
    swap_ab_kernel(const __grid_constant__ SwapAbParams params) {
  __shared__ typename SwapAbBlock<D>::Stage stages[D::kStages];
  SwapAbBlock<D>(params, stages).run();
}

template <class D>
class SwapAb : public Launcher {
  using Block = SwapAbBlock<D>;

 public:
  SwapAb(const Problem& p, int device)
      : device_(device),
        runs_(Cut::of(ceil_div(p.k, D::kTileK), p.splits)),
        kernel_(swap_ab_kernel<D>, {blocks(p), Block::kThreads, Block::kSharedBytes, p.splits},
                device) {}

  void launch(const Problem& p, void*, uintptr_t stream) const override {
    const DeviceGuard guard(device_);
    // TMA is slow to fill rows with zeros, and nothing reads the sums of absent rows.
    kernel_.launch({p, runs_, map_operand(p, p.a, p.m, std::min(D::kTileM, p.m)),
                    map_operand(p, p.b, p.n, D::kTileN)},
                   stream);
  }

 private:
  static int64_t blocks(const Problem& p) {
    return int64_t{p.batches} * ceil_div(p.m, D::kTileM) * ceil_div(p.n, D::kTileN) * p.splits;
  }

  int device_;
  Cut runs_;
  Kernel<SwapAbParams> kernel_;
};

}  // namespace tilewright::gemm
