// The gates of Kimi delta attention, which has a decay for each key channel.
#pragma once

#include "csrc/gated_delta_rule/cuda/recurrence.cuh"

namespace tilewright::gated_delta_rule::kda {

// Each turns a value of g and its bias into a decay. `rate` is exp(A_log).
struct BoundedGate {
  float bound, slope;
  __device__ float operator()(float g, float bias) const {
    return exp2_fast(bound * reciprocal_fast(1.0f + exp2_fast(slope * (g + bias))));
  }
};

// In base 2, and with no branch. The series keeps the relative error small, as in `softplus`.
struct SoftplusGate {
  float rate;
  __device__ float operator()(float g, float bias) const {
    const float x = kLog2OfE * (g + bias), e = exp2_fast(-fabsf(x)), far = __log2f(1.0f + e);
    const float near =
        e * fmaf(e, fmaf(e, fmaf(e, -kLog2OfE / 4, kLog2OfE / 3), -kLog2OfE / 2), kLog2OfE);
    return exp2_fast(-rate * (fmaxf(x, 0.0f) + (e < 0.0625f ? near : far)));
  }
};

struct GivenGate {
  __device__ float operator()(float g, float) const { return exp2_fast(kLog2OfE * g); }
};

// Calls `visit` with the call's kind of gate.
template <class Visit>
__device__ __forceinline__ void with_gate(const Params& p, float rate, Visit visit) {
  if (signbit(p.lower_bound)) {
    visit(BoundedGate{kLog2OfE * p.lower_bound, -kLog2OfE * rate});
  } else if (p.a_log.data) {
    visit(SoftplusGate{rate});
  } else {
    visit(GivenGate{});
  }
}

// One of A_log or dt_bias, or 0 if the call has neither.
template <class T>
__device__ __forceinline__ Scalar<T> parameter(const TensorView<>& vector, int index) {
  return vector.data ? Scalar<T>(vector, index * vector.strides[0]) : Scalar<T>();
}

// A token's gates, for a decode step. Each lane of a warp finds the decays of four channels.
template <class T>
class ChannelGates {
 public:
  ChannelGates() = default;
  __device__ ChannelGates(const Params& p, int64_t g_offset, int64_t beta_offset, int head)
      : beta_(p.beta, beta_offset), a_log_(parameter<T>(p.a_log, head)) {
    unrolled<4>([&](int i) {
      const int channel = 4 * lane_index() + i;
      g_[i] = {p.g, g_offset + channel * p.g.strides[3]};
      dt_bias_[i] = parameter<T>(p.dt_bias, head * kDim + channel);
    });
  }

  // Decays a `StateTile`.
  template <class State>
  __device__ void decay(const Params& p, State& state) const {
    float decays[4];
    with_gate(p, __expf(a_log_.value()), [&](auto gate) {
      unrolled<4>([&](int i) { decays[i] = gate(g_[i].value(), dt_bias_[i].value()); });
    });
    unrolled<kLaneK>([&](int i) {
      const float decay = __shfl_sync(kAllLanes, decays[i % 4], State::key(i) / 4);
      unrolled<State::kColumns>([&](int c) { state.values[c][i] *= decay; });
    });
  }

  __device__ float beta(const Params& p) const { return beta_from(p, beta_.value()); }

 private:
  Scalar<T> beta_, a_log_, g_[4], dt_bias_[4];
};

}  // namespace tilewright::gated_delta_rule::kda
