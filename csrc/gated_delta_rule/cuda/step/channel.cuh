// What one thread reads for one channel of a step. Making one starts its loads, and waits for none.
#pragma once

#include "csrc/gated_delta_rule/cuda/step/sequence.cuh"
#include "csrc/gated_delta_rule/cuda/step/share.cuh"

namespace tilewright::gated_delta_rule::step {

// The first `count` values along an axis of a view that is fp32 or T. The rest are zeros.
template <class T, int kCount, bool kMayBeWide = true>
class Values {
 public:
  Values() = default;
  __device__ Values(const TensorView<>& view, int64_t at, int axis, int count = kCount)
      : is_wide_(kMayBeWide && view.is_wide) {
    const auto load = [&](const auto* first) {
      unrolled<kCount>([&](int i) {
        if (i < count) bits_[i] = __ldca(first + i * view.strides[axis]);
      });
    };
    is_wide_ ? load(static_cast<const uint32_t*>(view.data) + at)
             : load(static_cast<const uint16_t*>(view.data) + at);
  }

  __device__ float operator[](int i) const {
    return is_wide_ ? __uint_as_float(bits_[i]) : unpack<T>(bits_[i]).x;
  }

 private:
  uint32_t bits_[kCount] = {};
  bool is_wide_ = false;
};

// The causal convolution of up to `kTokens` tokens.
template <class T, int kTokens>
class Convolution {
 public:
  __device__ Convolution(const StepParams& p, const Sequence& sequence, int row, int channel)
      : at_(row * p.conv_state.strides[0] + channel * p.conv_state.strides[1]),
        earlier_(p.conv_state, at_ + (sequence.accepted - 1) * p.conv_state.strides[2], 2),
        tokens_(p.qkv, sequence.first * p.qkv.strides[0] + channel * p.qkv.strides[1], 0,
                kTokens == 1 ? 1 : sequence.tokens),
        weights_(p.conv_weight, channel * p.conv_weight.strides[0], 1),
        bias_(p.conv_bias, channel * p.conv_bias.strides[0], 0, p.conv_bias.data != nullptr) {}

  // With its SiLU.
  __device__ float operator[](int token) const {
    float sum = bias_[0];
    unrolled<kTaps>([&](int tap) { sum = fmaf(input(token + tap), weights_[tap], sum); });
    return sum * sigmoid(sum);
  }

  // Stores the last two earlier inputs, and then the tokens.
  __device__ void save(const StepParams& p, int tokens) const {
    const auto store = [&](auto* first) {
      unrolled<kTaps - 2 + kTokens>([&](int i) {
        if (i < kTaps - 2 + tokens) first[i * p.conv_state.strides[2]] = input(i + 1);
      });
    };
    p.conv_state.is_wide ? store(static_cast<float*>(p.conv_state.data) + at_)
                         : store(static_cast<T*>(p.conv_state.data) + at_);
  }

 private:
  __device__ float input(int i) const {
    return i < kTaps - 1 ? earlier_[i] : tokens_[i - (kTaps - 1)];
  }

  int64_t at_;
  Values<T, kTaps - 1> earlier_;
  Values<T, kTokens, false> tokens_;
  Values<T, kTaps> weights_;
  Values<T, 1> bias_;
};

__device__ inline void prefetch_channel(const StepParams& p, const Sequence& sequence, int row,
                                        int channel) {
  const auto prefetch = [](const TensorView<>& view, int64_t at) {
    prefetch_line(static_cast<const char*>(view.data) + (at << (1 + view.is_wide)));
  };
  const int64_t* strides = p.conv_state.strides;
  unrolled<kTaps - 1>([&](int i) {
    prefetch(p.conv_state,
             row * strides[0] + channel * strides[1] + (sequence.accepted - 1 + i) * strides[2]);
  });
  prefetch(p.conv_weight, channel * p.conv_weight.strides[0]);
}

// What multiplies a normalised output: the norm's weight, and the activation of z.
template <class T, int kTokens>
class OutputGate {
 public:
  OutputGate() = default;
  __device__ OutputGate(const StepParams& p, const Sequence& sequence, int head, int column)
      : z_(p.z, sequence.first * p.z.strides[0] + head * p.z.strides[1] + column * p.z.strides[2],
           0, kTokens == 1 ? 1 : sequence.tokens),
        weight_(p.norm_weight, column * p.norm_weight.strides[0], 0) {}

  __device__ float at(const StepParams& p, int token) const {
    const float z = z_[token];
    return weight_[0] * (p.gate_is_sigmoid ? 1.0f : z) * sigmoid(z);
  }

 private:
  Values<T, kTokens, false> z_;
  Values<T, 1> weight_;
};

// One of q, k or v.
template <class T, int kTokens>
class Channel {
 public:
  __device__ Channel(const StepParams& p, const Share& share, const Sequence& sequence, int row,
                     int channel)
      : channel_(channel), convolved_(p, sequence, row, share.place_of(channel)) {
    if (column() >= 0) gate_ = {p, sequence, share.head_of(column()), column() & (kDim - 1)};
  }

  // Writes its values to shared memory, and its inputs to the convolution's state.
  __device__ void finish(const StepParams& p, int tokens) const {
    unrolled<kTokens>([&](int i) {
      if (i >= tokens) return;
      const Token token(p, i);
      token.channels[channel_] = convolved_[i];
      if (column() >= 0) token.output_gates()[column()] = gate_.at(p, i);
    });
    convolved_.save(p, tokens);
  }

 private:
  __device__ int column() const { return channel_ - kKeyChannels; }

  int channel_;
  Convolution<T, kTokens> convolved_;
  OutputGate<T, kTokens> gate_;
};

}  // namespace tilewright::gated_delta_rule::step
