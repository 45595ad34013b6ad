// The delta rule or KDA token by token, which is one read and one write of the state.
#include "csrc/common/cuda/ptx/pdl.cuh"
#include "csrc/common/cuda/ptx/tma.cuh"
#include "csrc/gated_delta_rule/cuda/kda/gates.cuh"
#include "csrc/gated_delta_rule/cuda/recurrence.cuh"

namespace tilewright::gated_delta_rule {
namespace {

constexpr int kThreads = 64;

// Whether the call is too short for memory's rate alone to decide its time.
__host__ __device__ bool is_short(const Params& p) { return p.sequences * p.heads <= 1024; }

// A lane's view of the current token. Its addresses are ready before the kernel ahead has ended.
template <class T, class State, bool kIsKda>
class Token {
 public:
  __device__ Token(const Params& p, int batch, int head, int column) : p_(p), head_(head) {
    const int key_head = head / (p.heads / p.key_heads);
    q_ = static_cast<const T*>(p.q.data) + offset_of(p.q, batch, 0, key_head) + State::key(0);
    k_ = static_cast<const T*>(p.k.data) + offset_of(p.k, batch, 0, key_head) + State::key(0);
    v_ = static_cast<const T*>(p.v.data) + offset_of(p.v, batch, 0, head) + column;
    o_ = static_cast<T*>(p.o.data) + offset_of(p.o, batch, 0, head) + column;
    g_ = offset_of(p.g, batch, 0, head), beta_ = offset_of(p.beta, batch, 0, head);
    asm volatile("" : "+l"(q_), "+l"(k_), "+l"(v_), "+l"(o_), "+l"(g_), "+l"(beta_));
  }

  __device__ void next() {
    q_ += p_.q.strides[1], k_ += p_.k.strides[1], v_ += p_.v.strides[1], o_ += p_.o.strides[1];
    g_ += p_.g.strides[1], beta_ += p_.beta.strides[1];
  }

  // Starts the reads that `apply` waits for.
  __device__ void load() {
#pragma unroll
    for (int i = 0; i < kLaneK / 4; ++i) {
      k_bits_[i] = __ldca(reinterpret_cast<const uint2*>(k_ + 32 * i));
      q_bits_[i] = __ldca(reinterpret_cast<const uint2*>(q_ + 32 * i));
    }
#pragma unroll
    for (int c = 0; c < State::kColumns; ++c) values_[c] = __ldca(v_ + c);
    gates_ = {p_, g_, beta_, head_};
  }

  __device__ void apply(State& state) const {
    float q[kLaneK], k[kLaneK], outputs[State::kColumns];
    widen(q, q_bits_), widen(k, k_bits_);
    float decay = 1.0f;
    if constexpr (kIsKda) {
      gates_.decay(p_, state);
    } else {
      decay = __expf(gates_.log_decay(p_));
    }
    advance(p_, state, q, k, values_, decay, gates_.beta(p_), outputs);
    write(outputs);
  }

  __device__ void write(const float (&outputs)[State::kColumns]) const {
    if (State::key(0) != 0) return;
#pragma unroll
    for (int c = 0; c < State::kColumns; ++c) o_[c] = outputs[c];
  }

 private:
  __device__ static void widen(float (&row)[kLaneK], const uint2 (&bits)[kLaneK / 4]) {
#pragma unroll
    for (int i = 0; i < kLaneK; i += 4) {
      const float2 low = unpack<T>(bits[i / 4].x), high = unpack<T>(bits[i / 4].y);
      row[i] = low.x, row[i + 1] = low.y, row[i + 2] = high.x, row[i + 3] = high.y;
    }
  }

  const Params& p_;
  const int head_;
  const T *q_, *k_, *v_;
  T* o_;
  int64_t g_, beta_;
  uint2 q_bits_[kLaneK / 4], k_bits_[kLaneK / 4];
  T values_[State::kColumns];
  std::conditional_t<kIsKda, kda::ChannelGates<T>, Gates<T>> gates_;
};

template <class T, class State, bool kIsKda>
__global__ void __launch_bounds__(kThreads, 384 / kThreads)
    decode_step_kernel(const __grid_constant__ Params p) {
  const uint32_t warp = blockIdx.x * (kThreads / kWarpSize) + warp_index();
  const int batch = warp / State::kWarpsPerHead / p.heads,
            head = warp / State::kWarpsPerHead % p.heads;
  const int column = State::first_column(warp % State::kWarpsPerHead);
  Token<T, State, kIsKda> token(p, batch, head, column);

  // The kernel ahead may still write the indices, so the row that they give here is a guess.
  State state;
  int row = state_row(p, batch);
  state.locate(p.state, row, head, column);
  if (row >= 0 && is_short(p)) state.prefetch();
  pdl_wait();
  pdl_launch_dependents();  // any sooner, and the next step's blocks would crowd onto a few SMs

  token.load();
  if (p.state_indices.data) {
    row = state_row(p, batch);
    state.locate(p.state, row, head, column);
  }
  if (__any_sync(kAllLanes, row < 0)) {
#pragma unroll 1
    for (int left = p.tokens; left > 0; --left, token.next()) token.write({});
    return;
  }
  // Memory is 2% faster if a line stays in the L2 from its read to its write, which then frees it.
  if constexpr (State::kIsFp32) {
    state.load(p.state.data == p.final_state.data ? evict_last() : evict_normally());
  } else {
    state.load();
  }
  state.locate(p.final_state, row, head, column);
#pragma unroll 1
  for (int left = p.tokens;; token.next(), token.load()) {
    token.apply(state);
    if (--left == 0) break;
  }
  if constexpr (State::kIsFp32) {
    state.store(is_short(p) ? evict_first() : evict_normally());
  } else {
    state.store();
  }
}

template <class T, class State, bool kIsKda>
Kernel<Params> configure(const Params& p) {
  const int64_t blocks =
      int64_t{p.sequences} * p.heads * State::kWarpsPerHead * kWarpSize / kThreads;
  return {decode_step_kernel<T, State, kIsKda>, {blocks, kThreads}};
}

template <class T, class Element, bool kIsKda>
Kernel<Params> select_by_layout(const Params& p) {
  if (p.state.strides[2] != 1) return configure<T, StateTile<Element, false>, kIsKda>(p);
  // Narrower state tiles end sooner, and wider ones spend less on what every warp repeats.
  if (is_short(p)) return configure<T, StateTile<Element, true, 2>, kIsKda>(p);
  return configure<T, StateTile<Element, true>, kIsKda>(p);
}

template <class T, bool kIsKda>
Kernel<Params> select_by_state(const Params& p) {
  if (p.state.is_wide) return select_by_layout<T, float, kIsKda>(p);
  return p.state_is_fp16 ? select_by_layout<T, fp16, kIsKda>(p)
                         : select_by_layout<T, bf16, kIsKda>(p);
}

}  // namespace

Kernel<Params> decode_kernel(const Params& p, bool is_bf16, bool is_kda) {
  if (is_bf16) return is_kda ? select_by_state<bf16, true>(p) : select_by_state<bf16, false>(p);
  return is_kda ? select_by_state<fp16, true>(p) : select_by_state<fp16, false>(p);
}

}  // namespace tilewright::gated_delta_rule
