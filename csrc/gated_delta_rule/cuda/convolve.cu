// The convolution of the delta net's prefill, with its SiLU and the L2 norm of q and k. A thread
// takes four channels through a run of tokens. Only a sequence's first run reads `conv_state`, so
// that run also writes it.
#include "csrc/common/cuda/ptx/pdl.cuh"
#include "csrc/common/cuda/warp.cuh"
#include "csrc/gated_delta_rule/cuda/prefill/checkpoint.cuh"

namespace tilewright::gated_delta_rule {
namespace {

using prefill::Checkpoint, prefill::Sequence;

constexpr int kThreads = kDim, kChannels = kDim / kWarpSize;
constexpr int kBatch = 8;  // tokens that are loaded together
constexpr int kHistory = kTaps - 1;

// One token's values in the thread's channels.
struct Row {
  float values[kChannels] = {};

  Row() = default;
  __device__ Row(Packed<kChannels> bits) {
    const float2 low = unpack<bf16>(bits.pairs[0]), high = unpack<bf16>(bits.pairs[1]);
    values[0] = low.x, values[1] = low.y, values[2] = high.x, values[3] = high.y;
  }

  // From a view that is fp32 or bf16, with channels along `axis`.
  __device__ Row(const TensorView<>& view, int64_t at, int axis) {
    const auto load = [&](const auto* first) {
      unrolled<kChannels>([&](int i) { values[i] = __ldca(first + i * view.strides[axis]); });
    };
    view.is_wide ? load(static_cast<const float*>(view.data) + at)
                 : load(static_cast<const bf16*>(view.data) + at);
  }

  // A warp has one head.
  __device__ void normalise() {
    float sum = 0.0f;
    for (const float value : values) sum = fmaf(value, value, sum);
    unrolled<5>([&](int bit) { sum += __shfl_xor_sync(kAllLanes, sum, 1 << bit); });
    const float norm = rsqrtf(sum + kNormEpsilon);
    for (float& value : values) value *= norm;
  }

  __device__ Packed<kChannels> rounded() const {
    return {pack<bf16>(values[0], values[1]), pack<bf16>(values[2], values[3])};
  }
};

class Convolution {
 public:
  __device__ Convolution(const NetParams& p, const Sequence& sequence, int channel)
      : p_(p), sequence_(sequence), channel_(channel) {}

  __device__ void run(int begin, int end) {
    Packed<kChannels> next[kBatch];
    const auto load_batch = [&](int first) {
      unrolled<kBatch>([&](int i) { next[i] = input(first + i, first + i < end); });
    };
    load_batch(begin);
    Row window[kHistory + kBatch];
    if (begin > sequence_.begin) {
      unrolled<kHistory>([&](int i) { window[i] = input(begin - kHistory + i); });
    } else if (prefill::resumes(p_, sequence_.index)) {
      unrolled<kHistory>([&](int i) { window[i] = remembered(i); });
    }
    unrolled<kTaps>([&](int tap) {
      const int64_t* strides = p_.conv_weight.strides;
      weights_[tap] = {p_.conv_weight, channel_ * strides[0] + tap * strides[1], 0};
    });
    if (p_.conv_bias.data) bias_ = {p_.conv_bias, channel_ * p_.conv_bias.strides[0], 0};

    const int key_channels = 2 * p_.key_heads * kDim;
    const bool is_value = channel_ >= key_channels;
    const TensorView<>& target = is_value ? p_.o : p_.q;
    const int column = is_value ? channel_ - key_channels : channel_;
    const int64_t stride = target.strides[1];
    bf16* output = static_cast<bf16*>(target.data) + offset_of(target, 0, begin, column / kDim) +
                   column % kDim;
#pragma unroll 1
    for (int token = begin; token < end; token += kBatch) {
      unrolled<kBatch>([&](int i) { window[kHistory + i] = next[i]; });
      load_batch(token + kBatch);
      Row results[kBatch];
      unrolled<kBatch>([&](int i) { results[i] = convolved(window + i); });
      if (!is_value) unrolled<kBatch>([&](int i) { results[i].normalise(); });
      unrolled<kBatch>([&](int i) {
        if (token + i < end) *reinterpret_cast<Packed<kChannels>*>(output) = results[i].rounded();
        output += stride;
      });
      unrolled<kHistory>([&](int i) { window[i] = window[kBatch + i]; });
    }
  }

  // Stores the inputs before token `end` in a row of `conv_state`, which may be the sequence's own.
  __device__ void save(int end, int row) const {
    const bool resumes = prefill::resumes(p_, sequence_.index);
    Row rows[kHistory];
    unrolled<kHistory>([&](int i) {
      const int column = end - sequence_.begin + i;
      if (column >= kHistory) {
        rows[i] = input(end - kHistory + i);
      } else if (resumes) {
        rows[i] = remembered(column);
      }
    });
    const TensorView<>& state = p_.conv_state;
    const auto store = [&](auto* first) {
      unrolled<kHistory * kChannels>([&](int i) {
        first[i % kChannels * state.strides[1] + i / kChannels * state.strides[2]] =
            rows[i / kChannels].values[i % kChannels];
      });
    };
    const int64_t at = offset_of(state, row, channel_, 0);
    state.is_wide ? store(static_cast<float*>(state.data) + at)
                  : store(static_cast<bf16*>(state.data) + at);
  }

 private:
  __device__ Packed<kChannels> input(int token, bool wanted = true) const {
    const bf16* first = static_cast<const bf16*>(p_.qkv.data) + channel_;
    return load_vector<kChannels>(first + token * p_.qkv.strides[0], wanted);
  }

  __device__ Row remembered(int column) const {
    return {p_.conv_state, offset_of(p_.conv_state, sequence_.row, channel_, column), 1};
  }

  __device__ Row convolved(const Row* window) const {
    Row result;
    unrolled<kChannels>([&](int i) {
      float sum = bias_.values[i];
      unrolled<kTaps>(
          [&](int tap) { sum = fmaf(window[tap].values[i], weights_[tap].values[i], sum); });
      result.values[i] = sum * reciprocal_fast(1.0f + exp2_fast(-kLog2OfE * sum));
    });
    return result;
  }

  const NetParams& p_;
  const Sequence& sequence_;
  const int channel_;
  Row weights_[kTaps], bias_;
};

__host__ __device__ int channels_of(const NetParams& p) {
  return (2 * p.key_heads + p.heads) * kDim;
}
__host__ __device__ int blocks_per_run(const NetParams& p) {
  return ceil_div(channels_of(p), kThreads * kChannels);
}

// The last tokens go first: the projection has just left those in the L2, and the rule will want
// the first.
__global__ void __launch_bounds__(kThreads, 4) convolve(const __grid_constant__ NetParams p) {
  pdl_launch_dependents();
  const int run = (gridDim.x - 1 - blockIdx.x) / blocks_per_run(p);
  const int channel = (blockIdx.x % blocks_per_run(p) * kThreads + threadIdx.x) * kChannels;
  const int runs_per_chunk = kChunk >> p.run_bits;
  pdl_wait();
  if (blockIdx.x == 0) {
    const Scalar<bf16> weight(p.norm_weight, threadIdx.x * p.norm_weight.strides[0]);
    p.wide_norm_weight[threadIdx.x] = weight.value();
  }
  const int* chunk = p.chunk_indices + run / runs_per_chunk * 2;
  const int index = __ldcg(chunk), place = __ldcg(chunk + 1);
  if (index < 0 || index >= p.sequences || channel >= channels_of(p)) return;
  const Sequence sequence(p, index);
  const int begin = sequence.begin + place * kChunk + (run % runs_per_chunk << p.run_bits);
  if (sequence.row < 0 || begin >= sequence.end) return;

  Convolution convolution(p, sequence, channel);
  convolution.run(begin, min(begin + (1 << p.run_bits), sequence.end));
  if (begin > sequence.begin) return;
  if (const Checkpoint saved(p, sequence); saved.token >= 0)
    convolution.save(saved.token, saved.row);
  convolution.save(sequence.end, sequence.row);
}

}  // namespace

Kernel<NetParams> convolve_kernel(const NetParams& p) {
  return {convolve, {int64_t{p.chunks} * (kChunk >> p.run_bits) * blocks_per_run(p), kThreads}};
}

}  // namespace tilewright::gated_delta_rule
