// Launches a grouped GEMM, on the kernel that suits its groups. Every sum runs over all of K in
// order, so all give the same bits.
#pragma once

#include "csrc/gemm/cuda/grouped/long_groups.cuh"
#include "csrc/gemm/cuda/grouped/short_groups.cuh"

namespace tilewright::gemm::grouped {

template <class Design>
class Grouped : public LauncherOf<Problem> {
  using Params = typename Design::Params;

 public:
  explicit Grouped(const Problem& p)
      : params_(Design::params_of(p)),
        kernel_(Design::kernel(
            params_,
            std::min<int64_t>(most_tiles(p), Design::kernel(params_, 1).resident_clusters()))) {}

  int64_t scratch_bytes() const override { return params_.problem.deals_on_demand * sizeof(int); }

  void launch(const Problem& p, void* scratch, uintptr_t stream) const override {
    Params params = params_;
    params.problem = p, params.schedule.dealt = static_cast<int*>(scratch);
    params.maps.retarget(p);
    if (p.deals_on_demand) {
      check(cudaMemsetAsync(scratch, 0, sizeof(int), reinterpret_cast<cudaStream_t>(stream)),
            "resetting the count of tiles");
    }
    kernel_.launch(params, stream);
  }

 private:
  static int64_t most_tiles(const Problem& p) {
    const int64_t chunks = std::min<int64_t>(p.m, int64_t{p.m} / p.tile_m + p.batches);
    const int64_t tiles = chunks * ceil_div(p.n, p.tile_n);
    if (tiles > INT32_MAX / 2) throw DoesNotFit("it needs too many tiles");
    return tiles;
  }

  Params params_;
  Kernel<Params> kernel_;
};

template <Type kOperands>
std::unique_ptr<LauncherOf<Problem>> make_launcher(const Problem& p) {
  if constexpr (kOperands == Type::kE4m3) {
    if (!p.has_long_groups) return std::make_unique<Grouped<ShortGroups<e4m3>>>(p);
    if (p.tile_m == LongGroups<2>::kRows) return std::make_unique<Grouped<LongGroups<2>>>(p);
    return std::make_unique<Grouped<LongGroups<3>>>(p);
  } else {
    using T = std::conditional_t<kOperands == Type::kBf16, bf16, fp16>;
    return std::make_unique<Grouped<ShortGroups<T>>>(p);
  }
}

}  // namespace tilewright::gemm::grouped
