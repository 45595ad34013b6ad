// The launcher of a kernel that follows a `TileSchedule`.
#pragma once

#include "csrc/common/cuda/gemm/launcher.h"
#include "csrc/common/cuda/gemm/tile_scheduler.cuh"
#include "csrc/common/cuda/host/launch.h"

namespace tilewright::gemm {

// `Design` has the kernel's `Params`, and says what a worker covers and how it is launched. The
// parameters have a `problem`, a `schedule`, and `retarget()` for their tensor maps.
template <class Design, class Problem = decltype(Design::Params::problem)>
class Scheduled : public LauncherOf<Problem> {
  using Params = typename Design::Params;

 public:
  explicit Scheduled(const Problem& problem) : Scheduled(Params(problem), Design{}) {}

  Scheduled(const Params& params, const Design& design)
      : params_(params),
        planner_(params.problem, design.footprint(params),
                 design.kernel(params, 1).resident_clusters()),
        kernel_(design.kernel(params, planner_.workers())) {}

  int64_t scratch_bytes() const override { return planner_.scratch_bytes(); }

  void launch(const Problem& problem, void* scratch, uintptr_t stream) const override {
    Params params = params_;
    params.problem = problem, params.schedule = planner_.start(scratch, stream);
    params.retarget();
    kernel_.launch(params, stream);
  }

 private:
  Params params_;
  SchedulePlanner planner_;
  Kernel<Params> kernel_;
};

}  // namespace tilewright::gemm
