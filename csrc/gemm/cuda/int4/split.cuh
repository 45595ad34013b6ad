// The int4 kernel for few tiles. As in swap_ab.cuh, a cluster takes one tile and its blocks split
// K.
#pragma once

#include "csrc/common/cuda/gemm/cluster_sum.cuh"
#include "csrc/common/cuda/gemm/tile_scheduler.cuh"
#include "csrc/common/cuda/ptx/pdl.cuh"
#include "csrc/gemm/cuda/int4/mainloop.cuh"

namespace tilewright::gemm::w4 {

template <class Tile>
struct SplitParams {
  Problem problem;
  FastDivmod splits, tiles_down;
  Cut runs;
  Feed<Tile> feed;
};

template <class Tile>
constexpr int kSplitThreads = (Tile::kWarps + 1) * kWarpSize;

template <class Tile>
using SumOf = ClusterSum<float, Tile::kTokens, Tile::kColumns>;

template <class Tile>
__global__ void __launch_bounds__(kSplitThreads<Tile>,
                                  Tile::kTokens > 64 ? 1 : 4 / Tile::kWarpgroups)
    int4_split_kernel(const __grid_constant__ SplitParams<Tile> params) {
  static_assert(Tile::kSlabs == 1);
  __shared__ PipelineStage stages[kMaxStages];
  const Problem& p = params.problem;
  int part, down;
  const int across = params.tiles_down.divmod(down, params.splits.divmod(part, blockIdx.x));
  const Work work = {down * Tile::kTokens, across * Tile::kColumns, params.runs.start(part),
                     params.runs.start(part + 1)};
  const int warp = uniform(warp_index());
  init_stages<Tile>(stages);

  if (warp == Tile::kWarps) {
    if (!elect_one()) return;
    Producer<Tile> producer(params.feed, stages);
    producer.prefetch(work);
    pdl_wait();
    producer.load(work);
    pdl_launch_dependents();
  } else {
    constexpr int kThreads = Tile::kWarps * kWarpSize;
    Mainloop<Tile> mainloop(params.feed, stages, warp / 4);
    pdl_wait();
    prefetch_vectors(p, work.token, work.column + threadIdx.x % Tile::kColumns);
    typename Mainloop<Tile>::Accs acc;
    mainloop.run(acc, work.end_step - work.first_step);
    pdl_launch_dependents();  // no sooner, or the next kernel's blocks would crowd onto some SMs
    named_barrier_sync(1, kThreads);  // no warp reads the stages any more
    SumOf<Tile>::lay_out(acc[0], 16 * warp);
    p.splits > 1 ? cluster_sync() : named_barrier_sync(1, kThreads);
    constexpr int kRows = std::max(Tile::kTokens / 32, 1);
    SumOf<Tile>::template add_and_finish<kThreads, kRows>(p, part, {0, work.token, work.column});
    if (p.splits > 1) cluster_sync();  // no block may end while another reads its accumulators
  }
}

template <class Tile>
class Split : public LauncherOf<Problem> {
  using Params = SplitParams<Tile>;
  static constexpr int kBytesOfAnSm = 228 * 1024;
  static constexpr int kOtherBytes = 3 * 1024;  // of a block: CUDA's own, alignment and barriers

 public:
  explicit Split(const Problem& p)
      : params_{p, p.splits, ceil_div(p.m, Tile::kTokens), Cut::of(ceil_div(p.k, kStepK), p.splits),
                Feed<Tile>(p, kBytesOfAnSm / p.blocks_per_sm - kOtherBytes)},
        kernel_(int4_split_kernel<Tile>, shape(p)) {}

  void launch(const Problem& p, void*, uintptr_t stream) const override {
    Params params = params_;
    params.problem = p, params.feed.retarget(p.a, p.b);
    kernel_.launch(params, stream);
  }

 private:
  typename Kernel<Params>::Shape shape(const Problem& p) const {
    const int64_t tiles = int64_t{params_.tiles_down.divisor} * ceil_div(p.n, Tile::kColumns);
    const int bytes = std::max(params_.feed.shared_bytes(), +SumOf<Tile>::kBytes);
    return {tiles * p.splits, kSplitThreads<Tile>, bytes + SmemTile::kAlignment, p.splits, 1, true};
  }

  Params params_;
  Kernel<Params> kernel_;
};

}  // namespace tilewright::gemm::w4
