// The whole gated delta net for a few tokens of each sequence, in one kernel.
//
// A cluster takes one key head of one sequence, so that it alone uses those channels of the
// convolution's state. Its blocks share out the columns, and work in three phases:
//
//   convolve   a thread for each channel of q and k, and for each of the block's columns
//   recur      a warp for each tile of the state, through all the tokens; outputs go to every block
//   finish     a thread for each column: the gated RMS norm
//
// No sum's order depends on the size of the cluster.
#include "csrc/common/cuda/ptx/pdl.cuh"
#include "csrc/gated_delta_rule/cuda/step/channel.cuh"
#include "csrc/gated_delta_rule/cuda/step/records.cuh"
#include "csrc/gated_delta_rule/cuda/step/rule.cuh"

namespace tilewright::gated_delta_rule {
namespace step {
namespace {

__shared__ Outputs outputs;
__shared__ Norms warp_norms[kWarps][kMaxDrafts];

// A thread's part in its block, for sequences of up to `kTokens` tokens.
template <class T, class Element, int kTokens>
class Block {
  using State = Tile<Element>;
  static constexpr int kTileStep = kWarps * kTileColumns;
  static constexpr bool kHoldsTileEarly = kTokens <= 4;  // beside the convolution's inputs

 public:
  __device__ Block(const StepParams& p, const Share& share, const Sequence& sequence)
      : p_(p),
        share_(share),
        sequence_(sequence),
        records_(p, share, sequence),
        warp_(uniform(warp_index())) {}

  // Finds the addresses of the first loads, and may ask the L2 for them.
  __device__ void locate(bool prefetches) {
    state_ = state_at(first_tile()), state_.pin();
    if (prefetches && first_tile() < share_.end) state_.prefetch();
    const int of_key = (threadIdx.x / kDim * p_.key_heads + share_.key_head) * kDim;
    key_.locate(p_, sequence_, of_key + threadIdx.x % kDim);
    column_.locate(p_, share_, sequence_, first_column());
    gates_.locate(p_, sequence_.first + gated_token(), share_.first_head + gated_head());
    output_ = pinned(output_at(sequence_.first, first_column()));
    if (!prefetches) return;
    if (first_column() < share_.end) column_.prefetch(p_);
    key_.prefetch(p_), records_.prefetch();
  }

  // Starts them, and waits for none.
  __device__ void load() {
    key_.load(p_, tokens());
    if (first_column() < share_.end) column_.load(p_, tokens());
    if (has_gates()) gates_.load(p_);
    if (first_tile() < share_.end) kHoldsTileEarly ? state_.load() : state_.prefetch();
    records_.load();
  }

  __device__ void serve() {
    if (share_.blocks > 1 && threadIdx.x == 0) outputs.expect(p_, tokens());
    convolve();
    if (!kHoldsTileEarly && first_tile() < share_.end) state_.load();
    if (kTokens > 1 && first_tile() < share_.end) find_norms();
    for (int tile = first_tile(); tile < share_.end;) {
      if (tile + kTileStep < share_.end) state_at(tile + kTileStep).prefetch();
      recur(tile);
      tile += kTileStep;
      if (tile < share_.end) state_ = state_at(tile), state_.load();
    }
    finish();
  }

  __device__ void zero(int token, int end) const {
#pragma unroll 1
    for (; token < end; ++token) {
#pragma unroll 1
      for (int column = first_column(); column < share_.end; column += kThreads)
        *output_at(token, column) = 0.0f;
    }
  }

 private:
  __device__ int tokens() const { return kTokens == 1 ? 1 : sequence_.tokens; }
  __device__ int accepted() const { return kTokens == 1 ? 1 : sequence_.accepted; }

  // Tiles go to the first warps, columns to the last, and gates to the middle. So in a small share
  // no warp has two of them.
  __device__ int first_tile() const { return share_.begin + warp_ * kTileColumns; }
  __device__ int first_column() const {
    return share_.begin + (threadIdx.x ^ (kThreads - kWarpSize));
  }
  __device__ int gated_token() const { return threadIdx.x % kTokens; }
  __device__ int gated_head() const { return (threadIdx.x ^ kThreads / 2) / kTokens; }
  __device__ bool has_gates() const { return gated_token() < tokens() && gated_head() < p_.group; }

  __device__ State state_at(uint32_t tile) const {
    State state;
    state.locate(p_.state, sequence_.source, share_.head_of(tile),
                 tile % kDim + State::first_column(0));
    return state;
  }

  __device__ T* output_at(int token, uint32_t column) const {
    const int64_t* strides = p_.o.strides;
    return static_cast<T*>(p_.o.data) + token * strides[0] + share_.head_of(column) * strides[1] +
           column % kDim * strides[2];
  }

  __device__ void convolve() {
    key_.publish(p_, threadIdx.x);
    if (has_gates())
      Token(p_, gated_token()).decays_and_betas()[gated_head()] = gates_.decay_and_beta(p_);
    int column = first_column();
    if (column < share_.end) column_.publish(p_, column);
#pragma unroll 1
    while (column + kThreads < share_.end) {
      column_.save(p_, tokens(), accepted(), column);
      column += kThreads;
      column_.locate(p_, share_, sequence_, column), column_.load(p_, tokens());
      column_.publish(p_, column);
    }
    if (kTokens > 1) cp_async_commit(), cp_async_wait<0>();
    __syncthreads();
    if (column < share_.end) column_.save(p_, tokens(), accepted(), column);
  }

  // Eight lanes take a token. Each warp keeps its own, and so waits for no other.
  __device__ void find_norms() const {
    unrolled<kTokens / 4>([&](int round) {
      const int i = 4 * round + lane_index() / 8;
      const Token token(p_, i);
      const Norms norms = Norms::of(Part(token.q()), Part(token.k()), p_.scale);
      if (lane_index() % 8 == 0) warp_norms[warp_][i] = norms;
    });
    __syncwarp();
  }

  __device__ void recur(uint32_t tile) {
    const int column = tile + State::first_column(0);
#pragma unroll 1
    for (int i = 0; i < records_.accepted(); ++i) {
      const Record record(p_, kTokens, i);
      const float writes[] = {record.writes()[column], record.writes()[column + 1]};
      update(state_, Part(record.k()), writes, record.decays()[tile / kDim]);
    }
    if (tokens() == 0) state_.store();

    int row = sequence_.source;
    float* const first_write = records_.write_at(column + lane_index() % kLaneColumns);
#pragma unroll 1
    for (int i = 0; i < tokens(); ++i) {
      const Token token(p_, i);
      float2* const own = reinterpret_cast<float2*>(token.v_or_outputs() + column);
      const Part q(token.q()), k(token.k());
      const auto [decay, beta] = token.decays_and_betas()[tile / kDim];
      const Norms norms = kTokens == 1 ? Norms::of(q, k, p_.scale) : warp_norms[warp_][i];
      const int target = kTokens == 1 ? row : sequence_.row(i);
      const Effect effect(state_, q, k, *own, norms, decay, beta);
      __syncwarp();  // every lane has read v
      outputs.send(share_, own, {effect.outputs[0], effect.outputs[1]});

      if (records_.are_kept() && i > 0 && lane_index() % 8 < kLaneColumns) {
        first_write[(i - 1) * p_.records.strides[1]] =
            lane_index() % kLaneColumns ? effect.writes[1] : effect.writes[0];
      }
      update(state_, k, effect.writes, decay);
      if (target >= 0) {
        state_.move(p_.state, target - row), row = target;
        state_.template store</*kStreams=*/true>();
      }
    }
  }

  // Eight lanes add up the squares of their head.
  __device__ void finish() const {
    T* target = output_;
    __syncwarp();  // lanes past the end read their neighbour's gates
    outputs.wait(share_, tokens());
#pragma unroll 1
    for (int first = share_.begin + (kWarps - 1 - warp_) * kWarpSize; first < share_.end;
         first += kThreads) {
      const int own = first + lane_index();
      const uint32_t column = min(own, share_.end - 1);
      float results[kTokens];
      unrolled<kTokens>([&](int i) {
        const Token token(p_, i);
        const Part head(token.v_or_outputs() + column / kDim * kDim);
        const float norm = rsqrtf(fmaf(head.times(head.values), 1.0f / kDim, p_.eps));
        results[i] = token.v_or_outputs()[column] * norm * token.output_gates()[column];
      });
      unrolled<kTokens>([&](int i) {
        if (i < tokens() && own < share_.end) target[i * p_.o.strides[0]] = results[i];
      });
      target += kThreads / kDim * p_.o.strides[1];
    }
    // No block needs the old values of these any more.
    if (share_.rank == (warp_ + 1) % kWarps * share_.blocks / kWarps)
      key_.save(p_, tokens(), accepted());
    if (share_.rank == 0) records_.save_keys_and_decays();
  }

  const StepParams& p_;
  const Share& share_;
  const Sequence& sequence_;
  const Records<kTokens> records_;
  const int warp_;
  Convolution<T, kTokens> key_;  // a channel of q or k
  Column<T, kTokens> column_;
  HeadGates<T> gates_;
  T* output_;
  State state_;
};

template <class T, class Element, int kTokens>
__global__ void __launch_bounds__(kThreads, 2)
    fused_step_kernel(const __grid_constant__ StepParams p) {
  const Share share(p);
  const LaneIndex index(p, share.sequence);
  int2 guess = index.load();
  if (share.blocks > 1) {
    if (threadIdx.x == 0) outputs.init();
    __syncwarp();
    cluster_arrive_after_init();
  }

  // The kernel ahead may still write the indices. So they are read again beside the first loads,
  // which start over if the guess was wrong.
  Sequence sequence(p, index.value(guess));
  Block<T, Element, kTokens> block(p, share, sequence);
  block.locate(sequence.is_live);
  if (share.blocks > 1) __syncwarp(), cluster_wait();
  pdl_wait();
  pdl_launch_dependents();  // any sooner, and the next step's blocks would pair up on half the SMs
  const int2 read = index.load();
  if (sequence.is_live) block.load();
  if (__builtin_expect(__any_sync(kAllLanes, read.x != guess.x || read.y != guess.y), false)) {
    if (kTokens > 1) cp_async_commit(), cp_async_wait<0>();
    sequence = Sequence(p, index.value(read));
    block.locate(false);
    if (sequence.is_live) block.load();
  }

  if (sequence.is_live) block.serve();
  const int last = sequence.first + sequence.tokens;
  block.zero(share.sequence == 0 ? 0 : sequence.first, sequence.is_live ? sequence.first : last);
  if (share.sequence == p.sequences - 1) block.zero(last, p.tokens);
}

template <class T, class Element, int kTokens>
Kernel<StepParams> configure(const StepParams& p) {
  const int records = p.index_columns < p.drafts ? kTokens - 1 : 0;
  const int floats = kTokens * Token::floats(p) + records * Record::floats(p);
  return {fused_step_kernel<T, Element, kTokens>,
          {int64_t{p.sequences} * p.key_heads * p.cluster, kThreads, floats * int{sizeof(float)},
           p.cluster, 1, /*balances=*/true}};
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
