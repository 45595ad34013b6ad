// The consumer's side of CUTLASS's mainloop for fp8, with a promotion after every step.
//
// A warpgroup takes 64 rows in runs of at most 128 columns, so only one run needs the extra
// registers, and a tile can be as wide as in the other types.
#pragma once

#include <cute/tensor.hpp>

#include "csrc/common/cuda/gemm/fp8_promotion.cuh"

namespace tilewright::gemm {

// `Mainloop` is CUTLASS's, which lays out the operands and loads them.
template <class Mainloop, int kWarpgroups>
class CutlassFp8 {
  using Tile = typename Mainloop::TileShape;

  static constexpr int kTileN = cute::size<1>(Tile{}), kTileK = cute::size<2>(Tile{});
  static constexpr int kRunColumns = kTileN > 128 ? kTileN / 2 : kTileN;
  static constexpr int kRunsDown = cute::size<0>(Tile{}) / (64 * kWarpgroups);
  static constexpr int kRuns = kRunsDown * kTileN / kRunColumns;

  using Run = cute::Shape<cute::Int<64 * kWarpgroups>, cute::Int<kRunColumns>, cute::Int<kTileK>>;
  using Mma = decltype(cute::make_tiled_mma(
      cute::GMMA::ss_op_selector<typename Mainloop::ElementA, typename Mainloop::ElementB, float,
                                 Run>(),
      cute::Layout<cute::Shape<cute::Int<kWarpgroups>>>{}));
  using RunLayout = decltype(cute::partition_fragment_C(Mma{}, cute::take<0, 2>(Run{})).layout());

 public:
  // Returns the accumulators of the tile's warpgroup `group`, as [values, M blocks, 1].
  __device__ __forceinline__ static auto multiply(typename Mainloop::MainloopPipeline pipeline,
                                                  typename Mainloop::PipelineState state, int steps,
                                                  int group,
                                                  typename Mainloop::TensorStorage& operands) {
    const auto own = Mma{}.get_slice(group * kWarpgroupSize);
    const auto a = own.make_fragment_A(own.partition_A(cute::make_tensor(
        cute::make_smem_ptr(operands.smem_A.data()), typename Mainloop::SmemLayoutA{})));
    const auto b = own.make_fragment_B(own.partition_B(cute::make_tensor(
        cute::make_smem_ptr(operands.smem_B.data()), typename Mainloop::SmemLayoutB{})));
    auto acc = cute::make_tensor<float>(
        cute::Shape<cute::Int<kTileN / 2>, cute::Int<kRunsDown>, cute::_1>{});
    cute::clear(acc);
    Fp8Promotion<kRunColumns> promotion;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ++state) {
      pipeline.consumer_wait(state);
      unrolled<kRuns>([&](int i) {
        const int down = i % kRunsDown, across = i / kRunsDown;
        promotion.start([&](auto& part) { issue(part, a, b, down, across, state.index()); });
        warpgroup_wait();
        if (i + 1 == kRuns) pipeline.consumer_release(state);
        promotion.add_to(&acc(across * kRunColumns / 2, down, 0));
      });
    }
    return acc;
  }

 private:
  template <class A, class B>
  __device__ __forceinline__ static void issue(Accumulator<kRunColumns>& part, const A& a,
                                               const B& b, int down, int across, int stage) {
    using cute::_;
    constexpr int kMmas = cute::size<2>(RunLayout{});  // across a run
    auto run = cute::make_tensor(cute::make_rmem_ptr(&part[0]), RunLayout{});
    Mma mma;
    unrolled<kTileK / 32>([&](int k) {
      mma.accumulate_ = k ? cute::GMMA::ScaleOut::One : cute::GMMA::ScaleOut::Zero;
      unrolled<kMmas>([&](int j) {
        cute::gemm(mma, a(_, down, k, stage), b(_, across * kMmas + j, k, stage), run(_, 0, j));
      });
    });
  }
};

}  // namespace tilewright::gemm
