// The launcher of a kernel that follows a `TileSchedule`.
#pragma once

#include "csrc/common/cuda/gemm/launcher.h"
#include "csrc/common/cuda/gemm/tile_scheduler.cuh"
#include "csrc/common/cuda/host/launch.h"

namespace tilewright::gemm {

// The parameters of a kernel with no tensor maps. Others have the same members, and more.
struct ScheduledParams {
  Problem problem;
  TileSchedule schedule;

  explicit ScheduledParams(const Problem& p) : problem(p) {}
  void retarget() {}
};

// `Design` has the kernel's `Params`, and says what a worker covers and how it is launched.
template <class Design, class Problem = decltype(Design::Params::problem)>
class Scheduled : public LauncherOf<Problem> {
  using Params = typename Design::Params;

 public:
  explicit Scheduled(const Problem& problem)
      : params_(problem),
        planner_(problem, Design::footprint(params_),
                 Design::kernel(params_, 1).resident_clusters()),
        kernel_(Design::kernel(params_, planner_.workers())) {}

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
