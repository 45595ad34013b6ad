// What a step's indices say of one sequence.
#pragma once

#include "csrc/common/cuda/ptx/mma.cuh"
#include "csrc/gated_delta_rule/cuda/inputs.cuh"
#include "csrc/gated_delta_rule/cuda/step/params.h"

namespace tilewright::gated_delta_rule::step {

// Each lane of a warp reads one of a sequence's indices, so that all take one trip.
class LaneIndex {
 public:
  static constexpr int kBegin = kMaxDrafts, kEnd = kBegin + 1, kAccepted = kEnd + 1;

  __device__ LaneIndex(const StepParams& p, int n) {
    const int lane = lane_index(), entry = n + (lane == kEnd);
    const bool is_row = lane < p.index_columns, is_bound = lane == kBegin || lane == kEnd;
    const TensorView<>& view = is_row ? p.state_indices : is_bound ? p.bounds : p.accepted;
    is_wide_ = view.is_wide, by_default_ = is_bound ? entry : 1;
    const int64_t at = entry * view.strides[0] + lane * view.strides[1];
    address_ = view.data ? static_cast<const int*>(view.data) + (at << is_wide_) : nullptr;
  }

  // Starts a read, and does not wait for it.
  __device__ int2 load() const {
    int2 halves = {by_default_, 0};
    if (address_) halves.x = __ldcg(address_);
    if (address_ && is_wide_) halves.y = __ldcg(address_ + 1);
    return halves;
  }

  __device__ int64_t value(int2 halves) const {
    return is_wide_ ? int64_t{halves.y} << 32 | uint32_t(halves.x) : halves.x;
  }

 private:
  const int* address_;
  int by_default_;
  bool is_wide_;
};

// Whole warps make one, and call its methods.
class Sequence {
 public:
  int first, tokens;
  int accepted;  // of the last step's tokens; 0 if that is out of range
  int home, source;
  bool is_live;

  // From each lane's `LaneIndex`.
  __device__ Sequence(const StepParams& p, int64_t index) {
    const int bound = min(max(index, int64_t{0}), int64_t{p.tokens});
    first = __shfl_sync(kAllLanes, bound, LaneIndex::kBegin);
    tokens = __shfl_sync(kAllLanes, bound, LaneIndex::kEnd) - first;
    const int count = index >= 1 && index <= p.drafts ? index : 0;
    accepted = __shfl_sync(kAllLanes, count, LaneIndex::kAccepted);
    lane_row_ = lane_index() < p.index_columns ? row_named(p, index) : -1;
    home = row(0), source = row(p.records.data ? 0 : accepted - 1);
    const bool has_work = tokens > 0 || (p.records.data && accepted > 1);
    is_live = has_work && tokens <= p.drafts && accepted > 0 && home >= 0 && source >= 0;
    tokens = max(tokens, 0);
  }

  // Where a token leaves its state, or -1.
  __device__ int row(int token) const { return __shfl_sync(kAllLanes, lane_row_, token); }

 private:
  int lane_row_;
};

}  // namespace tilewright::gated_delta_rule::step
