// What one thread reads of a step. Making one finds its addresses, and `load` starts its reads but
// waits for none.
#pragma once

#include "csrc/gated_delta_rule/cuda/recurrence.cuh"
#include "csrc/gated_delta_rule/cuda/step/sequence.cuh"
#include "csrc/gated_delta_rule/cuda/step/share.cuh"

namespace tilewright::gated_delta_rule::step {

// In a view of the `Layer`, whose strides count bytes.
template <class... Indices>
__device__ __forceinline__ char* address_in(const TensorView<>& view, Indices... indices) {
  char* address = static_cast<char*>(view.data);
  int axis = 0;
  ((address += indices * view.strides[axis++]), ...);
  return address;
}

// Values along an axis of a view that is fp32 or T.
template <class T, int kCount>
class Values {
 public:
  __device__ void locate(char* first) { first_ = pinned(first); }
  __device__ char* first() const { return first_; }

  __device__ void prefetch(int64_t stride, int count = kCount) const {
    along(stride, [&](int i, const char* address) {
      if (i < count) prefetch_line(address);
    });
  }

  // Under any but opposite predicates, the second load would wait for the first.
  __device__ void load(bool is_wide, int64_t stride = 0) {
    along(stride, [&](int i, const char* address) {
      asm volatile(
          "{ .reg .pred wide; setp.ne.b32 wide, %2, 0;"
          "@wide ld.global.b32 %0, [%1]; @!wide ld.global.u16 %0, [%1]; }"
          : "=r"(bits_[i])
          : "l"(address), "r"(int{is_wide}));
    });
  }

  // Those past `count` are zeros.
  __device__ void load_narrow(int64_t stride, int count) {
    along(stride, [&](int i, const char* address) {
      bits_[i] = i < count ? __ldca(reinterpret_cast<const uint16_t*>(address)) : 0;
    });
  }

  __device__ float at(bool is_wide, int i = 0) const {
    return is_wide ? __uint_as_float(bits_[i]) : unpack<T>(bits_[i]).x;
  }

 private:
  template <class Visit>
  __device__ void along(int64_t stride, Visit visit) const {
    const char* address = first_;
    unrolled<kCount>([&](int i) {
      visit(i, address), address += stride;
      asm("" : "+l"(address));  // one addition for each
    });
  }

  char* first_;
  uint32_t bits_[kCount];
};

// The decay and beta of one token and head.
template <class T>
class HeadGates {
 public:
  __device__ void locate(const StepParams& p, int token, int head) {
    const auto at = [](const TensorView<>& view, int i, int j = 0) {
      const int64_t offset = i * view.strides[0] + j * view.strides[1];
      return static_cast<char*>(view.data) + (offset << (1 + view.is_wide));
    };
    g_.locate(at(p.g, token, head)), beta_.locate(at(p.beta, token, head));
    a_log_.locate(at(p.a_log, head)), dt_bias_.locate(at(p.dt_bias, head));
  }

  __device__ void load(const StepParams& p) {
    g_.load(p.g.is_wide), beta_.load(p.beta.is_wide);
    a_log_.load(p.a_log.is_wide), dt_bias_.load(p.dt_bias.is_wide);
  }

  __device__ float2 decay_and_beta(const StepParams& p) const {
    const float step = softplus(g_.at(p.g.is_wide) + dt_bias_.at(p.dt_bias.is_wide));
    return {__expf(-__expf(a_log_.at(p.a_log.is_wide)) * step), sigmoid(beta_.at(p.beta.is_wide))};
  }

 private:
  Values<T, 1> g_, beta_, a_log_, dt_bias_;
};

// The causal convolution of one channel, for up to `kTokens` tokens.
template <class T, int kTokens>
class Convolution {
 public:
  __device__ void locate(const StepParams& p, const Sequence& sequence, int channel) {
    earlier_.locate(address_in(p.conv_state, sequence.home, channel, sequence.accepted - 1));
    tokens_.locate(address_in(p.qkv, sequence.first, channel));
    weights_.locate(address_in(p.conv_weight, channel));
    bias_.locate(p.conv_bias.data ? address_in(p.conv_bias, channel) : weights_.first());
  }

  __device__ void prefetch(const StepParams& p) const {
    earlier_.prefetch(p.conv_state.strides[2]), weights_.prefetch(0, 1);
  }

  __device__ void load(const StepParams& p, int tokens) {
    earlier_.load(p.conv_state.is_wide, p.conv_state.strides[2]);
    tokens_.load_narrow(p.qkv.strides[0], tokens);
    weights_.load(p.conv_weight.is_wide, p.conv_weight.strides[1]);
    bias_.load(p.conv_bias.is_wide);
  }

  // With its SiLU, to one place of each `Token`.
  __device__ void publish(const StepParams& p, int place) const {
    unrolled<kTokens>([&](int token) {
      float sum = p.conv_bias.data ? bias_.at(p.conv_bias.is_wide) : 0.0f;
      unrolled<kTaps>([&](int tap) {
        sum = fmaf(input(p, token + tap), weights_.at(p.conv_weight.is_wide, tap), sum);
      });
      Token(p, token).q()[place] = sum * sigmoid(sum);
    });
  }

  // Stores the last two earlier inputs and then the tokens, or with no tokens all three.
  __device__ void save(const StepParams& p, int tokens, int accepted) const {
    char* target = earlier_.first() - (accepted - 1) * p.conv_state.strides[2];
    unrolled<kTaps - 2 + kTokens>([&](int i) {
      const float value = i < kTaps - 1 && tokens == 0 ? input(p, i) : input(p, i + 1);
      const bool is_saved = i < kTaps - 1 || i < kTaps - 2 + tokens;
      if (is_saved && p.conv_state.is_wide) *reinterpret_cast<float*>(target) = value;
      if (is_saved && !p.conv_state.is_wide) *reinterpret_cast<T*>(target) = value;
      target += p.conv_state.strides[2];
    });
  }

 private:
  __device__ float input(const StepParams& p, int i) const {
    return i < kTaps - 1 ? earlier_.at(p.conv_state.is_wide, i)
                         : tokens_.at(false, i - (kTaps - 1));
  }

  Values<T, kTaps - 1> earlier_;
  Values<T, kTokens> tokens_;
  Values<T, kTaps> weights_;
  Values<T, 1> bias_;
};

// A channel of v, and what multiplies its normalised outputs: the norm's weight and z's activation.
template <class T, int kTokens>
class Column {
 public:
  __device__ void locate(const StepParams& p, const Share& share, const Sequence& sequence,
                         uint32_t column) {
    v_.locate(p, sequence, (2 * p.key_heads + share.first_head) * kDim + column);
    z_.locate(address_in(p.z, sequence.first, share.head_of(column), column % kDim));
    weight_.locate(address_in(p.norm_weight, column % kDim));
  }

  __device__ void prefetch(const StepParams& p) const { v_.prefetch(p); }

  __device__ void load(const StepParams& p, int tokens) {
    v_.load(p, tokens), z_.load_narrow(p.z.strides[0], tokens);
    weight_.load(p.norm_weight.is_wide);
  }

  __device__ void publish(const StepParams& p, int column) const {
    v_.publish(p, kKeyChannels + column);
  }

  // The work that the recurrence does not wait for.
  __device__ void save(const StepParams& p, int tokens, int accepted, int column) const {
    unrolled<kTokens>([&](int i) {
      const float z = z_.at(false, i);
      Token(p, i).output_gates()[column] =
          weight_.at(p.norm_weight.is_wide) * (p.gate_is_sigmoid ? 1.0f : z) * sigmoid(z);
    });
    v_.save(p, tokens, accepted);
  }

 private:
  Convolution<T, kTokens> v_;
  Values<T, kTokens> z_;
  Values<T, 1> weight_;
};

}  // namespace tilewright::gated_delta_rule::step
