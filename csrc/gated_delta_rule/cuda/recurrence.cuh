// One token of the delta rule, on a tile of the state in registers.
//
// A warp holds all of K for a few columns of one head's state, so it needs no other warp. Eight
// lanes share a column, with 16 values each. Either axis of the state may be the contiguous one:
// that changes which lanes those are, and not the order of any sum.
#pragma once

#include "csrc/common/cuda/ptx/mma.cuh"
#include "csrc/gated_delta_rule/cuda/inputs.cuh"

namespace tilewright::gated_delta_rule {

constexpr int kLaneK = 16;  // values of K in a lane

// Keeps the work that led to a global address from moving to where that is used.
template <class T>
__device__ __forceinline__ T* pinned(T* pointer) {
  size_t address = __cvta_generic_to_global(pointer);
  asm volatile("" : "+l"(address));
  return static_cast<T*>(__cvta_global_to_generic(address));
}

// Four values on a vector boundary.
template <class Element>
struct alignas(4 * sizeof(Element)) Quad {
  Element values[4];
};

template <class Element, bool kKeysAdjoin, int kColumns_ = 4>
class StateTile {
 public:
  static constexpr int kColumns = kColumns_;  // in a lane
  static constexpr bool kIsFp32 = std::is_same_v<Element, float>;
  static constexpr int kWarpsPerHead = kDim / (4 * kColumns);

  float values[kColumns][kLaneK];

  __device__ static int first_column(int warp) {
    return (warp * 4 + (kKeysAdjoin ? lane_index() / 8 : lane_index() % 4)) * kColumns;
  }
  __device__ static int key(int i) {
    return i / 4 * 32 + (kKeysAdjoin ? lane_index() % 8 : lane_index() / 4) * 4 + i % 4;
  }

  // Over the lanes that share a column.
  __device__ static float total(float value) {
#pragma unroll
    for (int bit = 1; bit < 8; bit *= 2)
      value += __shfl_xor_sync(kAllLanes, value, kKeysAdjoin ? bit : 4 * bit);
    return value;
  }

  __device__ void locate(const TensorView<>& state, int row, int head, int column) {
    first_ = static_cast<Element*>(state.data) + row * state.strides[0] + head * state.strides[1] +
             column * state.strides[3];
    stride_ = state.strides[kKeysAdjoin ? 3 : 2];
  }

  __device__ void pin() { first_ = pinned(first_); }

  // To the same place in another row.
  __device__ void move(const TensorView<>& state, int rows) { first_ += rows * state.strides[0]; }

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

  // The L2 evicts streamed values first, which helps where fp32 states are mostly written.
  template <bool kStreams = false>
  __device__ void store() {
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      if constexpr (kStreams && kIsFp32) {
        __stcs(reinterpret_cast<float4*>(quad(i)),
               {value(i, 0), value(i, 1), value(i, 2), value(i, 3)});
      } else {
        *quad(i) = {value(i, 0), value(i, 1), value(i, 2), value(i, 3)};
      }
    }
  }

  // The same two for fp32, with a policy for the L2.
  __device__ void load(uint64_t policy) {
    unrolled<kQuads>([&](int i) {
      asm volatile("ld.global.L1::no_allocate.L2::cache_hint.v4.f32 {%0, %1, %2, %3}, [%4], %5;"
                   : "=f"(value(i, 0)), "=f"(value(i, 1)), "=f"(value(i, 2)), "=f"(value(i, 3))
                   : "l"(quad(i)), "l"(policy));
    });
  }
  __device__ void store(uint64_t policy) {
    unrolled<kQuads>([&](int i) {
      asm volatile("st.global.L2::cache_hint.v4.f32 [%4], {%0, %1, %2, %3}, %5;" ::"f"(value(i, 0)),
                   "f"(value(i, 1)), "f"(value(i, 2)), "f"(value(i, 3)), "l"(quad(i)), "l"(policy)
                   : "memory");
    });
  }

  // To what `store` writes.
  __device__ void round() {
    unrolled<kQuads>([&](int i) {
      unrolled<4>([&](int j) { value(i, j) = static_cast<Element>(value(i, j)); });
    });
  }

 private:
  static constexpr int kQuads = kColumns * kLaneK / 4;

  __device__ Quad<Element>* quad(int i) const {
    return reinterpret_cast<Quad<Element>*>(kKeysAdjoin ? first_ + i / 4 * stride_ + key(i % 4 * 4)
                                                        : first_ + key(i) * stride_);
  }
  __device__ float& value(int i, int j) {
    return kKeysAdjoin ? values[i / 4][i % 4 * 4 + j] : values[j][i];
  }

  Element* first_;
  int64_t stride_;
};

template <class State>
__device__ __forceinline__ float dot(const float (&left)[kLaneK], const float (&right)[kLaneK]) {
  float even = 0.0f, odd = 0.0f;
#pragma unroll
  for (int i = 0; i < kLaneK; i += 2)
    even = fmaf(left[i], right[i], even), odd = fmaf(left[i + 1], right[i + 1], odd);
  return State::total(even + odd);
}

// Every lane that shares a column gets that column's output.
template <class State, class Value>
__device__ __forceinline__ void advance(const Params& p, State& state, const float (&q)[kLaneK],
                                        const float (&k)[kLaneK], const Value (&v)[State::kColumns],
                                        float decay, float beta,
                                        float (&outputs)[State::kColumns]) {
  const float q_length = dot<State>(q, q), k_length = dot<State>(k, k);
  const float q_norm = p.normalises ? p.scale * rsqrtf(q_length + kNormEpsilon) : p.scale;
  const float k_norm = p.normalises ? rsqrtf(k_length + kNormEpsilon) : 1.0f;
  float writes[State::kColumns];
#pragma unroll
  for (int c = 0; c < State::kColumns; ++c)
    writes[c] = beta * k_norm * fmaf(-decay * k_norm, dot<State>(state.values[c], k), float{v[c]});
#pragma unroll
  for (int c = 0; c < State::kColumns; ++c) {
#pragma unroll
    for (int i = 0; i < kLaneK; ++i)
      state.values[c][i] = fmaf(writes[c], k[i], decay * state.values[c][i]);
    outputs[c] = q_norm * dot<State>(state.values[c], q);
  }
}

}  // namespace tilewright::gated_delta_rule
