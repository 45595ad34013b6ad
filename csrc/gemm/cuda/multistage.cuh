// GEMMs on CUTLASS's sm80 mainloop: all warps copy with cp.async and multiply with mma. It is the
// one with tensor cores for fp64, and for tf32 in every layout.
#pragma once

// clang-format off: the first declares what the second specialises
#include <cutlass/gemm/warp/default_mma_tensor_op.h>
#include <cutlass/gemm/threadblock/default_mma.h>
// clang-format on

#include "csrc/common/cuda/ptx/pdl.cuh"
#include "csrc/common/cuda/smem_tile.cuh"
#include "csrc/gemm/cuda/cutlass_types.cuh"
#include "csrc/gemm/cuda/pinned_launcher.cuh"

namespace tilewright::gemm {

template <class D>
class MultistageDesign {
  using A = typename D::A;
  using B = typename D::B;
  using Acc = typename D::Acc;

  static constexpr int kWidest = cutlass::const_max(sizeof(A), sizeof(B));
  static constexpr int kMmaM = kWidest == 8 ? 8 : 16;
  static constexpr int kWarpM = cutlass::const_min(D::kTileM / 2, 4 * kMmaM);
  static constexpr int kWarpN = cutlass::const_min(D::kTileN / 2, 64);
  static constexpr int kWarpsDown = D::kTileM / kWarpM;
  static constexpr int kWarps = kWarpsDown * (D::kTileN / kWarpN);

  using Operation =
      std::conditional_t<sizeof(A) != sizeof(B), cutlass::arch::OpMultiplyAddMixedInputUpcast,
                         std::conditional_t<kWidest == 1, cutlass::arch::OpMultiplyAddSaturate,
                                            cutlass::arch::OpMultiplyAdd>>;
  using Mainloop = typename cutlass::gemm::threadblock::DefaultMma<
      A, typename D::LayoutA, kWidest == 8 ? 1 : D::kAlignA, B, typename D::LayoutB,
      kWidest == 8 ? 1 : D::kAlignB, Acc, cutlass::layout::RowMajor, cutlass::arch::OpClassTensorOp,
      cutlass::arch::Sm80, cutlass::gemm::GemmShape<D::kTileM, D::kTileN, D::kTileK>,
      cutlass::gemm::GemmShape<kWarpM, kWarpN, D::kTileK>,
      cutlass::gemm::GemmShape<kMmaM, 8, 32 / kWidest>, D::kStages, Operation>::ThreadblockMma;
  using Operands = typename Mainloop::SharedStorage;
  using Accs = typename Mainloop::FragmentC;

  // A warp finishes its accumulators one row of mmas at a time.
  using Places = Patch<kMmaM / 8, 8, kWarpN / 8, 8>;
  static constexpr int kSubtiles = kWarpM / kMmaM;

 public:
  static constexpr int kMinBlocks = 0;
  static constexpr Blueprint kBlueprint = {
      {D::kTileM, D::kTileN, D::kTileK, kWarps, sizeof(Widened<Acc>)},
      kWarps * kWarpSize,
      sizeof(Operands) + SmemTile::kAlignment};

  __device__ __forceinline__ static void run(const PinnedParams& params) {
    const Problem& p = params.problem;
    const TileSchedule& schedule = params.schedule;
    const int warp = uniform(warp_index());
    pdl_launch_dependents();
    pdl_wait();
    TileScheduler scheduler(schedule, blockIdx.x);
    for (WorkTile work; scheduler.next(work); __syncthreads()) {
      Accs acc;
      multiply(acc, p, work, warp);
      if (!take_turn<Acc, Accs::kElements>(schedule, work, warp, kWarps, acc)) continue;
      const int row = work.tile_m * D::kTileM + warp % kWarpsDown * kWarpM + lane_row();
      const int column = work.tile_n * D::kTileN + warp / kWarpsDown * kWarpN + 2 * lane_part();
#pragma unroll 1
      for (int subtile = 0; subtile < kSubtiles; ++subtile) {
        Widened<Acc> values[Places::kRows][Places::kColumns];
        unrolled<kSubtiles>([&](int known) {
          if (known == 0 || known == subtile) copy_subtile(values, acc, known);
        });
        finish(p, Places{work.out_batch, row + subtile * kMmaM, column}, values);
      }
    }
  }

 private:
  __device__ __forceinline__ static void multiply(Accs& acc, const Problem& p, const WorkTile& work,
                                                  int warp) {
    const int thread = threadIdx.x;
    const int first = work.first_step * D::kTileK, end = min(work.end_step * D::kTileK, p.k);
    const typename D::LayoutA a_layout(D::kAIsKMajor ? p.a.row_stride : p.a.column_stride);
    const typename D::LayoutB b_layout(D::kBIsKMajor ? p.b.row_stride : p.b.column_stride);
    const typename Mainloop::IteratorA a(a_layout,
                                         static_cast<A*>(p.a.data) + work.batch * p.a.batch_stride,
                                         {p.m, end}, thread, {work.tile_m * D::kTileM, first});
    const typename Mainloop::IteratorB b(b_layout,
                                         static_cast<B*>(p.b.data) + work.batch * p.b.batch_stride,
                                         {end, p.n}, thread, {first, work.tile_n * D::kTileN});
    Operands& operands = *static_cast<Operands*>(__cvta_shared_to_generic(smem_base().address));
    acc.clear();
    Mainloop(operands, thread, warp, lane_index())(work.steps(), acc, a, b, acc);
  }

  // `acc` holds the mmas column by column.
  __device__ __forceinline__ static void copy_subtile(
      Widened<Acc> (&values)[Places::kRows][Places::kColumns], const Accs& acc, int subtile) {
    for_each(values, [&](Widened<Acc>& value, int i, int j) {
      value = Acc(acc[((j / 2 * kSubtiles + subtile) * Places::kRows + i) * 2 + j % 2]);
    });
  }
};

template <class D>
using Multistage = Pinned<MultistageDesign<ForCutlass<D>>>;

}  // namespace tilewright::gemm
