// What a step's indices say of one sequence.
#pragma once

#include "csrc/common/cuda/ptx/mma.cuh"
#include "csrc/gated_delta_rule/cuda/inputs.cuh"
#include "csrc/gated_delta_rule/cuda/step/params.h"

namespace tilewright::gated_delta_rule::step {

// Whole warps make one, and call its methods. Each lane reads one index, so all take one trip.
class Sequence {
 public:
  int first, tokens;
  int accepted;  // of the last step's tokens; 0 if that is out of range

  __device__ Sequence(const StepParams& p, int n) {
    const int lane = lane_index();
    const bool is_row = lane < p.drafts, is_bound = lane == kBegin || lane == kEnd;
    const TensorView<>& view = is_row ? p.state_indices : is_bound ? p.bounds : p.accepted;
    int64_t value = is_bound ? n + (lane == kEnd) : 1;
    if (view.data) value = read_index(view, n + (lane == kEnd), is_row ? lane : 0);

    const int bound = min(max(value, int64_t{0}), int64_t{p.tokens});
    first = __shfl_sync(kAllLanes, bound, kBegin);
    tokens = __shfl_sync(kAllLanes, bound, kEnd) - first;
    accepted = __shfl_sync(kAllLanes, value >= 1 && value <= p.drafts ? int(value) : 0, kAccepted);
    lane_row_ = is_row ? row_named(p, value) : -1;
  }

  // Where a token leaves its state, or -1.
  __device__ int row(int token) const { return __shfl_sync(kAllLanes, lane_row_, token); }
  __device__ int conv_row() const { return row(0); }
  __device__ int source_row() const { return row(accepted ? accepted - 1 : kAccepted); }

 private:
  static constexpr int kBegin = kMaxDrafts, kEnd = kBegin + 1, kAccepted = kEnd + 1;

  int lane_row_;
};

}  // namespace tilewright::gated_delta_rule::step
