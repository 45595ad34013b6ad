// Products on CUTLASS's sm80 main loop: all warps copy with cp.async and multiply with mma. It is
// the one with tensor cores for fp64, and for tf32 in every layout.
#pragma once

// clang-format off: the first declares what the second specialises
#include <cutlass/gemm/warp/default_mma_tensor_op.h>
#include <cutlass/gemm/threadblock/default_mma.h>
// clang-format on

#include "csrc/common/cuda/shared.cuh"
#include "csrc/gemm/cuda/schedule.cuh"
#include "csrc/gemm/cuda/types.cuh"

namespace tilewright::gemm {

template <class Design>
__global__ void __launch_bounds__(Design::kThreads)
    multistage_kernel(const __grid_constant__ typename Design::Params params) {
  Design::run(params.problem, params.schedule);
}

template <class D>
class MultistageDesign {
  using A = typename D::A;
  using B = typename D::B;
  using Sum = typename D::Sum;

  static constexpr int kWidest = std::max(sizeof(A), sizeof(B));
  static constexpr int kMmaM = kWidest == 8 ? 8 : 16;
  static constexpr int kWarpM = std::min(D::kTileM / 2, 4 * kMmaM);
  static constexpr int kWarpN = std::min(D::kTileN / 2, 64);
  static constexpr int kWarpsDown = D::kTileM / kWarpM;
  static constexpr int kWarps = kWarpsDown * (D::kTileN / kWarpN);

  using Operation =
      std::conditional_t<sizeof(A) != sizeof(B), cutlass::arch::OpMultiplyAddMixedInputUpcast,
                         std::conditional_t<kWidest == 1, cutlass::arch::OpMultiplyAddSaturate,
                                            cutlass::arch::OpMultiplyAdd>>;
  using Mainloop = typename cutlass::gemm::threadblock::DefaultMma<
      A, typename D::LayoutA, kWidest == 8 ? 1 : D::kAlignA, B, typename D::LayoutB,
      kWidest == 8 ? 1 : D::kAlignB, Sum, cutlass::layout::RowMajor, cutlass::arch::OpClassTensorOp,
      cutlass::arch::Sm80, cutlass::gemm::GemmShape<D::kTileM, D::kTileN, D::kTileK>,
      cutlass::gemm::GemmShape<kWarpM, kWarpN, D::kTileK>,
      cutlass::gemm::GemmShape<kMmaM, 8, 32 / kWidest>, D::kStages, Operation>::ThreadblockMma;
  using Operands = typename Mainloop::SharedStorage;
  using Sums = typename Mainloop::FragmentC;

  // A warp finishes its sums one row of mmas at a time.
  using Places = Patch<kMmaM / 8, 8, kWarpN / 8, 8>;
  static constexpr int kSlabs = kWarpM / kMmaM;

 public:
  struct Params {
    Problem problem;
    Schedule schedule;
  };

  static constexpr int kThreads = kWarps * kWarpSize;
  static constexpr Footprint kFootprint = {D::kTileM, D::kTileN, D::kTileK, kWarps,
                                           sizeof(Widened<Sum>)};

  static Kernel<Params> kernel(int workers, int device) {
    return {multistage_kernel<MultistageDesign>,
            {workers, kThreads, sizeof(Operands) + Panel::kAlignment},
            device};
  }

  static Params describe(const Problem& p, const Schedule& schedule, int) { return {p, schedule}; }

  __device__ __forceinline__ static void run(const Problem& p, const Schedule& schedule) {
    const int warp = uniform(warp_index());
    release_successor();
    wait_for_predecessor();
    Units units(schedule, blockIdx.x);
    for (Unit unit; units.next(unit); __syncthreads()) {
      Sums sums;
      multiply(sums, p, unit, warp);
      if (!take_turn<Sum, Sums::kElements>(schedule, unit, warp, kWarps, sums)) continue;
      const int row = unit.tile_m * D::kTileM + warp % kWarpsDown * kWarpM + lane_row();
      const int column = unit.tile_n * D::kTileN + warp / kWarpsDown * kWarpN + 2 * lane_part();
#pragma unroll 1
      for (int slab = 0; slab < kSlabs; ++slab) {
        Widened<Sum> values[Places::kRows][Places::kColumns];
        unrolled<kSlabs>([&](int known) {
          if (known == 0 || known == slab) copy_slab(values, sums, known);
        });
        finish(p, Places{unit.out_batch, row + slab * kMmaM, column}, values);
      }
    }
  }

 private:
  __device__ __forceinline__ static void multiply(Sums& sums, const Problem& p, const Unit& unit,
                                                  int warp) {
    const int thread = threadIdx.x;
    const int first = unit.first_step * D::kTileK, end = min(unit.end_step * D::kTileK, p.k);
    const typename D::LayoutA a_layout(D::kAIsKMajor ? p.a.row_stride : p.a.column_stride);
    const typename D::LayoutB b_layout(D::kBIsKMajor ? p.b.row_stride : p.b.column_stride);
    const typename Mainloop::IteratorA a(a_layout,
                                         static_cast<A*>(p.a.data) + unit.batch * p.a.batch_stride,
                                         {p.m, end}, thread, {unit.tile_m * D::kTileM, first});
    const typename Mainloop::IteratorB b(b_layout,
                                         static_cast<B*>(p.b.data) + unit.batch * p.b.batch_stride,
                                         {end, p.n}, thread, {first, unit.tile_n * D::kTileN});
    Operands& operands = *static_cast<Operands*>(__cvta_shared_to_generic(first_panel().address));
    sums.clear();
    Mainloop(operands, thread, warp, lane_index())(unit.steps(), sums, a, b, sums);
  }

  // `sums` holds the mmas column by column.
  __device__ __forceinline__ static void copy_slab(
      Widened<Sum> (&values)[Places::kRows][Places::kColumns], const Sums& sums, int slab) {
    for_each(values, [&](Widened<Sum>& value, int i, int j) {
      value = Sum(sums[((j / 2 * kSlabs + slab) * Places::kRows + i) * 2 + j % 2]);
    });
  }
};

template <class D>
using Multistage = Scheduled<MultistageDesign<D>>;

}  // namespace tilewright::gemm
