// The delta rule token by token, which is one read and one write of the state.
//
// A warp holds all of K for a few columns of one head's state in registers, so it needs no other
// warp. Eight lanes share a column, with 16 values each. Either axis of the state may be the
// contiguous one: that changes which lanes those are, and not the order of any sum.
#include "csrc/common/cuda/memory.cuh"
#include "csrc/common/cuda/mma.cuh"
#include "csrc/common/cuda/sync.cuh"
#include "csrc/gated_delta_rule/cuda/inputs.cuh"

namespace tilewright::gated_delta_rule {
namespace {

constexpr int kThreads = TW_DT;
constexpr int kDepth = 16;  // values of K in a lane

// Four values on a vector boundary.
template <class Element>
struct alignas(4 * sizeof(Element)) Quad {
  Element values[4];
};

template <class Element, bool kKeysAdjoin>
class Slab {
 public:
  static constexpr int kColumns = kKeysAdjoin ? TW_DC : 4;  // in a lane
  static constexpr int kWarpsPerHead = kDim / (4 * kColumns);

  float values[kColumns][kDepth];

  __device__ static int first_column(int warp) {
    return (warp * 4 + (kKeysAdjoin ? lane_index() / 8 : lane_index() % 4)) * kColumns;
  }
  __device__ static int key(int i) {
    return i / 4 * 32 + (kKeysAdjoin ? lane_index() % 8 : lane_index() / 4) * 4 + i % 4;
  }

  // Over the lanes that share a column.
  __device__ static float total(float value) {
#pragma unroll
    for (int bit = 1; bit < 8; bit *= 2) value += __shfl_xor_sync(kAllLanes, value, kKeysAdjoin ? bit : 4 * bit);
    return value;
  }

  __device__ void locate(const View& state, int row, int head, int column) {
    first_ = static_cast<Element*>(state.data) + row * state.strides[0] + head * state.strides[1] + column * state.strides[3];
    stride_ = state.strides[kKeysAdjoin ? 3 : 2];
  }

  __device__ void prefetch() {
#pragma unroll
    for (int i = 0; i < kQuads; ++i) prefetch_line(quad(i));
  }

  __device__ void load() {
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      const Quad<Element> four = *quad(i);
#pragma unroll
      for (int j = 0; j < 4; ++j) value(i, j) = four.values[j];
    }
  }

  __device__ void store() {
#pragma unroll
    for (int i = 0; i < kQuads; ++i) *quad(i) = {value(i, 0), value(i, 1), value(i, 2), value(i, 3)};
  }

 private:
  static constexpr int kQuads = kColumns * kDepth / 4;

  __device__ Quad<Element>* quad(int i) const {
    return reinterpret_cast<Quad<Element>*>(kKeysAdjoin ? first_ + i / 4 * stride_ + key(i % 4 * 4) : first_ + key(i) * stride_);
  }
  __device__ float& value(int i, int j) { return kKeysAdjoin ? values[i / 4][i % 4 * 4 + j] : values[j][i]; }

  Element* first_;
  int64_t stride_;
};

template <class T, class State>
__device__ __forceinline__ void read_row(float (&row)[kDepth], const T* source) {
#pragma unroll
  for (int i = 0; i < kDepth; i += 4) {
    const uint2 bits = *reinterpret_cast<const uint2*>(source + State::key(i));
    const float2 low = unpack<T>(bits.x), high = unpack<T>(bits.y);
    row[i] = low.x, row[i + 1] = low.y, row[i + 2] = high.x, row[i + 3] = high.y;
  }
}

template <class State>
__device__ __forceinline__ float dot(const float (&left)[kDepth], const float (&right)[kDepth]) {
  float sum = 0.0f;
#pragma unroll
  for (int i = 0; i < kDepth; ++i) sum = fmaf(left[i], right[i], sum);
  return State::total(sum);
}

template <class T>
__device__ __forceinline__ T* row_of(const View& view, int batch, int token, int head) {
  return static_cast<T*>(view.data) + offset_of(view, batch, token, head);
}

template <class T, class State>
__device__ __forceinline__ void step(State& state, const Params& p, int batch, int token, int head, int key_head, int column) {
  const Gates<T> gates(p, batch, token, head);
  T v[State::kColumns];
#pragma unroll
  for (int c = 0; c < State::kColumns; ++c) v[c] = row_of<T>(p.v, batch, token, head)[column + c];
  float q[kDepth], k[kDepth];
  read_row<T, State>(q, row_of<T>(p.q, batch, token, key_head));
  read_row<T, State>(k, row_of<T>(p.k, batch, token, key_head));

  float q_norm = p.scale, k_norm = 1.0f;
  if (p.normalises) {
    q_norm *= rsqrtf(dot<State>(q, q) + kNormEpsilon);
    k_norm = rsqrtf(dot<State>(k, k) + kNormEpsilon);
  }
  const float decay = expf(gates.log_decay(p)), gain = gates.beta(p) * k_norm;
  float outputs[State::kColumns];
#pragma unroll
  for (int c = 0; c < State::kColumns; ++c) {
    const float write = gain * fmaf(-decay * k_norm, dot<State>(state.values[c], k), float{v[c]});
#pragma unroll
    for (int i = 0; i < kDepth; ++i) state.values[c][i] = fmaf(write, k[i], decay * state.values[c][i]);
    outputs[c] = q_norm * dot<State>(state.values[c], q);
  }
  if (State::key(0) != 0) return;
#pragma unroll
  for (int c = 0; c < State::kColumns; ++c) row_of<T>(p.o, batch, token, head)[column + c] = outputs[c];
}

template <class T, class State>
__global__ void __launch_bounds__(kThreads, (State::kColumns == 4 ? 384 : 512) / kThreads) decode_step_kernel(const __grid_constant__ Params p) {
  release_successor();
  const uint32_t warp = blockIdx.x * (kThreads / kWarpSize) + warp_index();
  const int batch = warp / State::kWarpsPerHead / p.heads, head = warp / State::kWarpsPerHead % p.heads;
  const int key_head = head / (p.heads / p.key_heads), column = State::first_column(warp % State::kWarpsPerHead);

  State state;
  if (blockIdx.x < p.flags) {  // the index may still change, and then this was in vain
    const int guess = state_row(p, batch);
    state.locate(p.state, guess, head, column);
    if (guess >= 0) state.prefetch();
  }
  wait_for_predecessor();

  const int row = state_row(p, batch);
  if (row < 0) {
    for (int token = 0; token < p.tokens; ++token) {
      for (int c = 0; c < State::kColumns; ++c) row_of<T>(p.o, batch, token, head)[column + c] = 0.0f;
    }
    return;
  }
  state.locate(p.state, row, head, column);
  state.load();
#pragma unroll 1
  for (int token = 0; token < p.tokens; ++token) step<T>(state, p, batch, token, head, key_head, column);
  state.store();
}

template <class T, class State>
Kernel<Params> configure(const Params& p, int device) {
  const int64_t blocks = int64_t{p.sequences} * p.heads * State::kWarpsPerHead * kWarpSize / kThreads;
  return {decode_step_kernel<T, State>, {blocks, kThreads}, device};
}

template <class T, class Element>
Kernel<Params> select_by_layout(const Params& p, int device) {
  return p.state.strides[2] == 1 ? configure<T, Slab<Element, true>>(p, device) : configure<T, Slab<Element, false>>(p, device);
}

template <class T>
Kernel<Params> select_by_state(const Params& p, int device) {
  return p.state.is_wide ? select_by_layout<T, float>(p, device) : select_by_layout<T, bf16>(p, device);
}

}  // namespace

Kernel<Params> decode_kernel(const Params& params, bool is_bf16, int device) {
  return is_bf16 ? select_by_state<bf16>(params, device) : select_by_state<fp16>(params, device);
}

}  // namespace tilewright::gated_delta_rule
