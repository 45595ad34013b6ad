// The convolution of the delta net's prefill, with its SiLU and the L2 norm of q and k.
//
// A warp takes one head through a run of tokens, four channels to a lane. The whole run goes to
// shared memory at once, since registers would hold too few loads to keep memory busy. Only a
// sequence's first run reads `conv_state`, so that run also writes it.
#include "csrc/common/cuda/ptx/pdl.cuh"
#include "csrc/common/cuda/warp.cuh"
#include "csrc/gated_delta_rule/cuda/prefill/net_sequence.cuh"

namespace tilewright::gated_delta_rule {
namespace {

using prefill::NetSequence;

constexpr int kWarps = 4, kChannels = kDim / kWarpSize;
constexpr int kRun = 32, kRunsPerChunk = kChunk / kRun;
constexpr int kHistory = kTaps - 1;

using Bits = Packed<kChannels>;

// One token's values in the lane's channels.
struct Row {
  float values[kChannels] = {};

  Row() = default;
  __device__ Row(Bits bits) {
    const float2 low = unpack<bf16>(bits.pairs[0]), high = unpack<bf16>(bits.pairs[1]);
    values[0] = low.x, values[1] = low.y, values[2] = high.x, values[3] = high.y;
  }

  __device__ void scale(float factor) {
    for (float& value : values) value *= factor;
  }

  __device__ void normalise() {
    float sum = 0.0f;
    for (const float value : values) sum = fmaf(value, value, sum);
    scale(rsqrt_fast(sum_of_lanes(sum) + kNormEpsilon));
  }

  __device__ Bits rounded() const {
    return {pack<bf16>(values[0], values[1]), pack<bf16>(values[2], values[3])};
  }
};

// Calls `visit` with each value of `rows`, and its place in a view that is fp32 or bf16. The view's
// channels lie along `axis`, and its rows along the next.
template <int kRows, class Visit>
__device__ void for_each_place(Row (&rows)[kRows], const TensorView<>& view, int64_t at, int axis,
                               Visit visit) {
  const auto walk = [&](auto* first) {
    unrolled<kChannels>([&](int i) {
      unrolled<kRows>(
          [&](int row) { visit(rows[row].values[i], first + row * view.strides[axis + 1]); });
      first += view.strides[axis];
    });
  };
  view.is_wide ? walk(static_cast<float*>(view.data) + at)
               : walk(static_cast<bf16*>(view.data) + at);
}

template <int kRows>
__device__ void read(Row (&rows)[kRows], const TensorView<>& view, int64_t at, int axis) {
  for_each_place(rows, view, at, axis, [](float& value, auto* place) { value = *place; });
}

class Convolution {
 public:
  __device__ Convolution(const NetParams& p, const NetSequence& sequence, int head)
      : p_(p), sequence_(sequence), head_(head), channel_(head * kDim + kChannels * lane_index()) {}

  __device__ void run(int begin, int tokens) {
    __shared__ __align__(16) Bits staged[kWarps][kRun][kWarpSize];
    const auto& inputs = staged[warp_index()];
    const int64_t stride = p_.qkv.strides[0];
    const int first = lane_index() / 16, vector = lane_index() % 16;
    const bf16* source = static_cast<const bf16*>(p_.qkv.data) + (begin + first) * stride +
                         head_ * kDim + 8 * vector;
#pragma unroll 4
    for (int row = first; row < tokens; row += 2, source += 2 * stride)
      cp_async(shared_address(&inputs[row][2 * vector]), source);
    cp_async_commit();

    Row history[kHistory];
    read_history(history, begin);
    read(weights_, p_.conv_weight, channel_ * p_.conv_weight.strides[0], 0);
    if (p_.conv_bias.data) read(bias_, p_.conv_bias, channel_ * p_.conv_bias.strides[0], 0);
    for (Row& row : weights_) row.scale(0.5f);
    bias_[0].scale(0.5f);

    const int value_head = head_ - 2 * p_.key_heads;
    const TensorView<>& target = value_head < 0 ? p_.q : p_.o;
    const int64_t step = target.strides[1];
    bf16* output = static_cast<bf16*>(target.data) + kChannels * lane_index() +
                   offset_of(target, 0, begin, value_head < 0 ? head_ : value_head);
    Row window[kHistory + kTaps];
    unrolled<kHistory>([&](int i) { window[i] = history[i]; });
    cp_async_wait<0>();
    __syncwarp();
#pragma unroll 1
    for (int token = 0; token < tokens; token += kTaps) {
      Row results[kTaps];
      unrolled<kTaps>([&](int i) { window[kHistory + i] = inputs[token + i][lane_index()]; });
      unrolled<kTaps>([&](int i) { results[i] = convolved(window + i); });
      if (value_head < 0) unrolled<kTaps>([&](int i) { results[i].normalise(); });
      unrolled<kTaps>([&](int i) {
        store_vector(output, results[i].rounded(), token + i < tokens);
        output += step;
      });
      unrolled<kHistory>([&](int i) { window[i] = window[kTaps + i]; });
    }
  }

  // Stores the inputs before token `end` in a row of `conv_state`, which may be the sequence's own.
  __device__ void save(int end, int row) const {
    Row history[kHistory];
    read_history(history, end);
    for_each_place(history, p_.conv_state, offset_of(p_.conv_state, row, channel_, 0), 1,
                   [](float value, auto* place) { *place = value; });
  }

 private:
  // The inputs before token `end`.
  __device__ void read_history(Row (&history)[kHistory], int end) const {
    const int known = min(end - sequence_.begin, kHistory);
    if (known < kHistory && sequence_.resumes) {
      read(history, p_.conv_state, offset_of(p_.conv_state, sequence_.row, channel_, 0), 1);
      for (int i = 0; i < known; ++i) history[0] = history[1], history[1] = history[2];
    }
    const bf16* first = static_cast<const bf16*>(p_.qkv.data) + channel_;
    Bits bits[kHistory];
    unrolled<kHistory>([&](int i) {
      bits[i] = load_vector<kChannels>(first + (end - kHistory + i) * p_.qkv.strides[0],
                                       i >= kHistory - known);
    });
    unrolled<kHistory>([&](int i) {
      if (i >= kHistory - known) history[i] = bits[i];
    });
  }

  // The weights are halved, as the SiLU of 2x is x + x tanh(x).
  __device__ Row convolved(const Row* window) const {
    Row result;
    unrolled<kChannels>([&](int i) {
      float x = bias_[0].values[i];
      unrolled<kTaps>(
          [&](int tap) { x = fmaf(window[tap].values[i], weights_[tap].values[i], x); });
      result.values[i] = fmaf(x, tanh_fast(x), x);
    });
    return result;
  }

  const NetParams& p_;
  const NetSequence& sequence_;
  const int head_, channel_;
  Row weights_[kTaps], bias_[1];
};

// Of q, k and v.
__host__ __device__ int heads_of(const NetParams& p) { return 2 * p.key_heads + p.heads; }

// The last tokens go first: the projection has just left those in the L2, and the rule will want
// the first.
__global__ void __launch_bounds__(kWarps* kWarpSize, 6)
    convolve(const __grid_constant__ NetParams p) {
  pdl_launch_dependents();
  const uint32_t blocks_per_run = ceil_div(heads_of(p), kWarps);
  const uint32_t run = (gridDim.x - 1 - blockIdx.x) / blocks_per_run;
  const int head = blockIdx.x % blocks_per_run * kWarps + warp_in_group();
  pdl_wait();
  const int* chunk = p.chunk_indices + run / kRunsPerChunk * 2;
  const int index = __ldcg(chunk), place = __ldcg(chunk + 1);
  if (uniform(index) < 0 || index >= p.sequences || head >= heads_of(p)) return;
  const NetSequence sequence(p, index);
  const int begin = sequence.begin + place * kChunk + run % kRunsPerChunk * kRun;
  const int tokens = uniform(sequence.row < 0 ? 0 : min(sequence.end - begin, kRun));
  if (tokens <= 0) return;

  Convolution convolution(p, sequence, head);
  convolution.run(begin, tokens);
  if (begin > sequence.begin) return;
  if (const auto [token, row] = sequence.checkpoint; token >= 0) convolution.save(token, row);
  convolution.save(sequence.end, sequence.row);
}

}  // namespace

Kernel<NetParams> convolve_kernel(const NetParams& p) {
  return {convolve,
          {int64_t{p.chunks} * kRunsPerChunk * ceil_div(heads_of(p), kWarps), kWarps * kWarpSize}};
}

}  // namespace tilewright::gated_delta_rule
