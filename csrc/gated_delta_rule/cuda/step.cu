// The whole gated delta net for a few tokens of each sequence, in one kernel.
//
// A cluster takes one key head of one sequence, so that each channel of the convolution's state has
// one reader, who also overwrites it. Its blocks share out the channels, and work in three phases:
//
//   convolve   a thread for each channel; q and k go to every block
//   recur      a warp for each tile of the state, through all the tokens; outputs go to every block
//   finish     a thread for each column and token: the gated RMS norm
//
// No sum's order depends on the size of the cluster.
#include "csrc/common/cuda/ptx/pdl.cuh"
#include "csrc/gated_delta_rule/cuda/recurrence.cuh"
#include "csrc/gated_delta_rule/cuda/step/channel.cuh"
#include "csrc/gated_delta_rule/cuda/step/share.cuh"

namespace tilewright::gated_delta_rule {
namespace step {
namespace {

__shared__ AllGather q_and_k, outputs;

// For sequences of up to `kTokens` tokens.
template <class T, class State, int kTokens>
class Block {
  static constexpr int kTileColumns = 4 * State::kColumns, kTileStep = kWarps * kTileColumns;

 public:
  __device__ Block(const StepParams& p, const Share& share)
      : p_(p), share_(share), sequence_(p, share.sequence) {}

  // What the first loads will read, if the kernel ahead leaves the indices as they are.
  __device__ void prefetch() const {
    const int conv_row = sequence_.conv_row(), source_row = sequence_.source_row();
    if (conv_row < 0 || source_row < 0) return;
    if (first_tile() < share_.end()) state_at(source_row, first_tile()).prefetch();
    if (threadIdx.x < channels())
      prefetch_channel(p_, sequence_, conv_row, share_.place_of(channel_at(threadIdx.x)));
  }

  __device__ void run() const {
    const int conv_row = sequence_.conv_row(), source_row = sequence_.source_row();
    const int first = sequence_.first, last = first + sequence_.tokens;
    const bool is_live =
        first < last && last - first <= p_.drafts && conv_row >= 0 && source_row >= 0;
    if (is_live) serve(conv_row, source_row);
    zero(share_.sequence == 0 ? 0 : first, is_live ? first : last);
    if (share_.sequence == p_.sequences - 1) zero(last, p_.tokens);
  }

 private:
  __device__ int tokens() const { return kTokens == 1 ? 1 : sequence_.tokens; }
  __device__ int first_tile() const { return share_.begin() + warp_index() * kTileColumns; }
  __device__ int channels() const { return share_.key_channels() + share_.columns(); }

  // The key head's channel that is number `i` of the block's.
  __device__ int channel_at(int i) const {
    const int column = i - share_.key_channels();
    return column < 0 ? share_.rank() * share_.key_channels() + i
                      : kKeyChannels + share_.begin() + column;
  }

  __device__ State state_at(int row, uint32_t tile) const {
    State state;
    state.locate(p_.state, row, share_.head_of(tile), tile % kDim + State::first_column(0));
    return state;
  }

  __device__ void serve(int conv_row, int source_row) const {
    int tile = first_tile();
    State state = state_at(source_row, tile);
    if (tile < share_.end()) state.load();
    convolve(conv_row);
    q_and_k.run(p_, share_, tokens(), 0, kKeyChannels);

    while (tile < share_.end()) {
      if (tile + kTileStep < share_.end()) state_at(source_row, tile + kTileStep).prefetch();
      recur(state, source_row, tile);
      tile += kTileStep;
      if (tile < share_.end()) state = state_at(source_row, tile), state.load();
    }
    outputs.run(p_, share_, tokens(), kKeyChannels, share_.all_columns());
    finish();
  }

  // The last threads take the gates, since a small share leaves them no channel. All of a thread's
  // first loads fly together: those, and two channels if the registers hold them.
  __device__ void convolve(int row) const {
    constexpr bool kTakesTwo = kTokens == 1;
    const int gated = kThreads - 1 - threadIdx.x, token = gated % kTokens, head = gated / kTokens;
    const bool has_gates = token < tokens() && head < p_.group;
    const Gates<T> gates = has_gates ? gates_of(token, share_.head_of(head * kDim)) : Gates<T>();
#pragma unroll 1
    for (int i = threadIdx.x; i < channels(); i += (1 + kTakesTwo) * kThreads) {
      const Channel<T, kTokens> one(p_, share_, sequence_, row, channel_at(i));
      if (kTakesTwo && i + kThreads < channels())
        Channel<T, kTokens>(p_, share_, sequence_, row, channel_at(i + kThreads))
            .finish(p_, tokens());
      one.finish(p_, tokens());
    }
    if (has_gates)
      Token(p_, token).decays_and_betas()[head] = {__expf(gates.log_decay(p_)), gates.beta(p_)};
  }

  __device__ Gates<T> gates_of(int token, int head) const {
    const auto at = [&](const TensorView<>& view) {
      return (sequence_.first + token) * view.strides[0] + head * view.strides[1];
    };
    return {p_, at(p_.g), at(p_.beta), head};
  }

  __device__ void recur(State& state, int row, uint32_t tile) const {
#pragma unroll 1
    for (int i = 0; i < tokens(); ++i) {
      const Token token(p_, i);
      float q[kLaneK], k[kLaneK], v[State::kColumns], results[State::kColumns];
      float* const columns = token.v_or_outputs() + tile + State::first_column(0);
      read(q, token.channels), read(k, token.channels + kDim);
      unrolled<State::kColumns>([&](int c) { v[c] = columns[c]; });
      const float2 gates = token.decays_and_betas()[tile / kDim];
      advance(p_, state, q, k, v, gates.x, gates.y, results);

      state.round();  // so that drafts give the bits of one token at a time
      if (const int target = kTokens == 1 ? row : sequence_.row(i); target >= 0) {
        state.move(p_.state, target - row), row = target;
        state.template store</*kStreams=*/true>();
      }
      __syncwarp();  // every lane has read v
      if (State::key(0) == 0) unrolled<State::kColumns>([&](int c) { columns[c] = results[c]; });
    }
  }

  // For each 32 columns, the warps take a token each. Eight lanes add up their head's squares.
  __device__ void finish() const {
#pragma unroll 1
    for (int first = share_.begin(); first < share_.end(); first += kWarpSize) {
      const int i = uint32_t(first / kWarpSize + warp_index()) % kWarps;
      if (i >= tokens()) continue;
      const Token token(p_, i);
      const uint32_t column = min(first + lane_index(), share_.end() - 1);
      float head[kLaneK];
      read(head, token.v_or_outputs() + column / kDim * kDim);
      const float norm = rsqrtf(dot<State>(head, head) / kDim + p_.eps);
      const float output = token.v_or_outputs()[column] * norm * token.output_gates()[column];
      if (first + lane_index() < share_.end()) write(sequence_.first + i, column, output);
    }
  }

  // The lane's part of 128 values.
  __device__ static void read(float (&part)[kLaneK], const float* values) {
#pragma unroll
    for (int i = 0; i < kLaneK; i += 4) {
      const float4 four = *reinterpret_cast<const float4*>(values + State::key(i));
      part[i] = four.x, part[i + 1] = four.y, part[i + 2] = four.z, part[i + 3] = four.w;
    }
  }

  __device__ void write(int token, uint32_t column, float value) const {
    const int64_t* strides = p_.o.strides;
    T* const head =
        static_cast<T*>(p_.o.data) + token * strides[0] + share_.head_of(column) * strides[1];
    head[column % kDim * strides[2]] = value;
  }

  __device__ void zero(int token, int end) const {
#pragma unroll 1
    for (; token < end; ++token) {
#pragma unroll 1
      for (int column = share_.begin() + threadIdx.x; column < share_.end(); column += kThreads)
        write(token, column, 0);
    }
  }

  const StepParams& p_;
  const Share& share_;
  const Sequence sequence_;
};

template <class T, class State, int kTokens>
__global__ void __launch_bounds__(kThreads, 2)
    fused_step_kernel(const __grid_constant__ StepParams p) {
  pdl_launch_dependents();
  const Share share(p);
  if (p.cluster_bits) {
    if (threadIdx.x == 0) q_and_k.init(), outputs.init();
    cluster_arrive_after_init();
  }
  Block<T, State, kTokens>(p, share).prefetch();
  if (p.cluster_bits) cluster_wait();
  pdl_wait();
  Block<T, State, kTokens>(p, share).run();
}

template <class T, class Element, int kTokens>
Kernel<StepParams> configure(const StepParams& p) {
  return {fused_step_kernel<T, StateTile<Element, true, 2>, kTokens>,
          {int64_t{p.sequences} * p.key_heads << p.cluster_bits, kThreads,
           p.drafts * Token::floats(p) * int{sizeof(float)}, 1 << p.cluster_bits, 1,
           /*balances=*/true}};
}

template <class T, class Element>
Kernel<StepParams> select_by_drafts(const StepParams& p) {
  if (p.drafts == 1) return configure<T, Element, 1>(p);
  return p.drafts <= 4 ? configure<T, Element, 4>(p) : configure<T, Element, kMaxDrafts>(p);
}

template <class T>
Kernel<StepParams> select_by_state(const StepParams& p) {
  if (p.state.is_wide) return select_by_drafts<T, float>(p);
  return p.state_is_fp16 ? select_by_drafts<T, fp16>(p) : select_by_drafts<T, bf16>(p);
}

}  // namespace
}  // namespace step

Kernel<StepParams> step_kernel(const StepParams& params, bool is_bf16) {
  return is_bf16 ? step::select_by_state<bf16>(params) : step::select_by_state<fp16>(params);
}

}  // namespace tilewright::gated_delta_rule
