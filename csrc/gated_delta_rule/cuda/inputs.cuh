// The small inputs that prefill and decode read alike: indices and gates.
#pragma once

#include "csrc/common/cuda/ptx/ld_st.cuh"
#include "csrc/common/cuda/ptx/math.cuh"
#include "csrc/gated_delta_rule/cuda/params.h"

namespace tilewright::gated_delta_rule {

constexpr float kNormEpsilon = 1e-6f, kLog2OfE = 1.44269504f;

// The row of `state` that an index names, or -1 if it is padding.
__device__ __forceinline__ int row_named(const Params& p, int64_t index) {
  return static_cast<uint64_t>(index) < p.state_rows && index != p.null_index ? index : -1;
}

__device__ __forceinline__ int state_row(const Params& p, int sequence) {
  return p.state_indices.data ? row_named(p, read_index(p.state_indices, sequence)) : sequence;
}

__device__ __forceinline__ int64_t offset_of(const TensorView<>& view, int batch, int token,
                                             int head) {
  return batch * view.strides[0] + token * view.strides[1] + head * view.strides[2];
}

// One value of a view that is fp32 or T. Reading it does not wait for it, and `value` does.
//
// Each width has its own register: if two loads shared one, the idle one would wait for the other.
template <class T>
class Scalar {
 public:
  Scalar() = default;
  __device__ Scalar(const TensorView<>& view, int64_t at) {
    asm volatile(
        "{ .reg .pred wide; setp.ne.b32 wide, %3, 0;"
        "@wide ld.global.cg.b32 %0, [%2]; @!wide ld.global.cg.u16 %1, [%2]; }"
        : "+r"(wide_), "+r"(narrow_)
        : "l"(static_cast<const char*>(view.data) + (at << (1 + view.is_wide))),
          "r"(int{view.is_wide}));
  }

  __device__ float value() const {
    return __uint_as_float(wide_ | __float_as_uint(unpack<T>(narrow_).x));
  }

 private:
  uint32_t wide_ = 0, narrow_ = 0;
};

// The same for an entry of a vector of indices. It is 0 if there is no such vector.
class Index {
 public:
  __device__ Index(const TensorView<>& view, int at) {
    asm volatile(
        "{ .reg .pred any, wide, narrow; setp.ne.b64 any, %3, 0;"
        "setp.ne.and.b32 wide|narrow, %4, 0, any;"
        "@wide ld.global.cg.b64 %0, [%2]; @narrow ld.global.cg.b32 %1, [%2]; }"
        : "+l"(wide_), "+r"(narrow_)
        : "l"(static_cast<const char*>(view.data) + (at * view.strides[0] << (2 + view.is_wide))),
          "l"(view.data), "r"(int{view.is_wide}));
  }

  __device__ int64_t value() const { return wide_ | narrow_; }

 private:
  int64_t wide_ = 0;
  int narrow_ = 0;
};

__device__ __forceinline__ float sigmoid(float x) { return __fdividef(1.0f, 1.0f + __expf(-x)); }

// The series keeps the relative error small where 1 + exp(x) would round to nearly 1.
__device__ __forceinline__ float softplus(float x) {
  const float e = __expf(x), series = e * fmaf(e, fmaf(e, fmaf(e, -0.25f, 1.0f / 3), -0.5f), 1.0f);
  return x > 20.0f ? x : e < 0.0625f ? series : __logf(1.0f + e);
}

__device__ __forceinline__ float beta_from(const Params& p, float given) {
  const float squashed = sigmoid(given);
  return p.beta_is_logit ? squashed : given;
}

// A token's gates.
template <class T>
class Gates {
 public:
  Gates() = default;
  __device__ Gates(const Params& p, int64_t g_offset, int64_t beta_offset, int head)
      : g_(p.g, g_offset), beta_(p.beta, beta_offset) {
    if (!p.a_log.data) return;
    a_log_ = {p.a_log, head * p.a_log.strides[0]};
    dt_bias_ = {p.dt_bias, head * p.dt_bias.strides[0]};
  }

  __device__ float log_decay(const Params& p) const {
    const float g = g_.value();
    const float gated = -__expf(a_log_.value()) * softplus(g + dt_bias_.value());
    return p.a_log.data ? gated : g;
  }

  __device__ float beta(const Params& p) const { return beta_from(p, beta_.value()); }

 private:
  Scalar<T> g_, beta_, a_log_, dt_bias_;
};

}  // namespace tilewright::gated_delta_rule
