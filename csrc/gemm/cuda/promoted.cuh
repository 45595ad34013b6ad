// The multiplying side of Hopper's mainloop for fp8, whose sums must leave the tensor cores' short
// accumulator after every step.
//
// A warpgroup takes 64 rows in runs of at most 128 columns, so only one run needs the extra
// registers, and a tile can be as wide as in the other types.
#pragma once

#include <cute/tensor.hpp>

#include "csrc/common/cuda/gemm/epilogue.cuh"
#include "csrc/common/cuda/ptx/wgmma.cuh"

namespace tilewright::gemm {

// `Mainloop` is CUTLASS's, which lays out the operands and loads them.
template <class Mainloop, int kWarpgroups>
class Promoted {
  using Tile = typename Mainloop::TileShape;
  using CutlassPipeline = typename Mainloop::MainloopPipeline;
  using CutlassState = typename Mainloop::PipelineState;

  static constexpr int kTileN = cute::size<1>(Tile{}), kTileK = cute::size<2>(Tile{});
  static constexpr int kRunColumns = kTileN > 128 ? kTileN / 2 : kTileN;
  static constexpr int kRunsDown = cute::size<0>(Tile{}) / (64 * kWarpgroups);
  static constexpr int kRuns = kRunsDown * kTileN / kRunColumns;
  static constexpr int kRunValues = kRunColumns / 2;

  using Run = cute::Shape<cute::Int<64 * kWarpgroups>, cute::Int<kRunColumns>, cute::Int<kTileK>>;

 public:
  using Mma = decltype(cute::make_tiled_mma(
      cute::GMMA::ss_op_selector<typename Mainloop::ElementA, typename Mainloop::ElementB, float,
                                 Run>(),
      cute::Layout<cute::Shape<cute::Int<kWarpgroups>>>{}));

  // `acc` is a fragment of `Mma` for the whole tile, and `group` the warpgroup's place in it.
  template <class Accs>
  __device__ __forceinline__ static void multiply(Accs& acc, CutlassPipeline pipeline,
                                                  CutlassState state, int steps, int group,
                                                  typename Mainloop::TensorStorage& operands) {
    const auto own = Mma{}.get_slice(group * kWarpgroupSize);
    const auto a = own.make_fragment_A(own.partition_A(cute::make_tensor(
        cute::make_smem_ptr(operands.smem_A.data()), typename Mainloop::SmemLayoutA{})));
    const auto b = own.make_fragment_B(own.partition_B(cute::make_tensor(
        cute::make_smem_ptr(operands.smem_B.data()), typename Mainloop::SmemLayoutB{})));
    cute::clear(acc);
    auto run = cute::partition_fragment_C(Mma{}, cute::take<0, 2>(Run{}));
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ++state) {
      pipeline.consumer_wait(state);
      unrolled<kRuns>([&](int i) {
        start(run, a, b, i, state.index());
        warpgroup_wait();
        if (i + 1 == kRuns) pipeline.consumer_release(state);
        promote(acc, run, i);
      });
    }
  }

 private:
  template <class RunAccs, class A, class B>
  __device__ __forceinline__ static void start(RunAccs& run, const A& a, const B& b, int i,
                                               int stage) {
    using cute::_;
    constexpr int kAcross = cute::size<2>(typename RunAccs::layout_type{});
    Mma mma;
    cute::warpgroup_fence_operand(run);
    warpgroup_arrive();
    unrolled<kTileK / 32>([&](int k) {
      mma.accumulate_ = k ? cute::GMMA::ScaleOut::One : cute::GMMA::ScaleOut::Zero;
      unrolled<kAcross>([&](int j) {
        cute::gemm(mma, a(_, i % kRunsDown, k, stage), b(_, i / kRunsDown * kAcross + j, k, stage),
                   run(_, 0, j));
      });
    });
    warpgroup_commit_batch();
  }

  template <class Accs, class RunAccs>
  __device__ __forceinline__ static void promote(Accs& acc, RunAccs& run, int i) {
    constexpr int kValues = cute::size<0>(typename RunAccs::layout_type{});
    cute::warpgroup_fence_operand(run);
    unrolled<kRunValues>([&](int v) {
      acc(v % kValues, i % kRunsDown, (i / kRunsDown * kRunValues + v) / kValues) += run(v);
    });
  }
};

}  // namespace tilewright::gemm
