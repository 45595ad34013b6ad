// A lane's share of a head: 16 values that make eight whole pairs, so that rotating them needs no
// other lane. The two kinds of share have one interface, and differ in how they reach memory.
#pragma once

#include "csrc/common/cuda/ptx/ld_st.cuh"
#include "csrc/common/cuda/ptx/math.cuh"
#include "csrc/qknorm_rope/cuda/params.h"

namespace tilewright::qknorm_rope {

constexpr int kPairs = 8;
constexpr int kValues = 2 * kPairs;

using Floats = float[kValues];

// Two 16-byte vectors, at the same place in the two halves of the rotated part or of the rest.
template <bool kNeox>
class VectorShare {
 public:
  static constexpr bool kVectorised = true;

  __device__ VectorShare(const Params& p, int lane) {
    present_ = lane * kValues < p.head_dim;
    if (!present_) lane = 0;  // so that it reads weights and angles within bounds
    lane_ = lane;
    rotated_ = lane * kValues < p.rope_dim;
    starts_[0] = lane * 8 + (rotated_ ? 0 : p.rope_dim / 2);
    starts_[1] = lane * 8 + (rotated_ ? p.rope_dim : p.head_dim) / 2;
  }

  // Which of the lane's values make a pair.
  __device__ static constexpr int first(int pair) { return kNeox ? pair : 2 * pair; }
  __device__ static constexpr int second(int pair) { return kNeox ? pair + kPairs : 2 * pair + 1; }

  __device__ bool present(int) const { return present_; }
  __device__ bool rotated(int) const { return rotated_; }
  __device__ int column(int value) const { return starts_[value / 8] + value % 8; }
  __device__ int frequency(int pair) const {
    return kNeox ? column(pair) : starts_[pair / 4] / 2 + pair % 4;
  }

  // The lanes of a lane group ask for one 32-byte sector each.
  __device__ void prefetch(const uint16_t* head) const { prefetch_line(head + lane_ * kValues); }

  __device__ Packed<kValues> load(const uint16_t* head, int64_t, bool wanted) const {
    return join(load_vector<8>(head + starts_[0], wanted && present_),
                load_vector<8>(head + starts_[1], wanted && present_));
  }

  __device__ void store(uint16_t* head, int64_t, const Packed<kValues>& values) const {
    if (!present_) return;
    const uint32_t* v = values.pairs;
    store_vector(head + starts_[0], {v[0], v[1], v[2], v[3]});
    store_vector(head + starts_[1], {v[4], v[5], v[6], v[7]});
  }

  __device__ void store(uint8_t* head, int64_t, const uint32_t (&quads)[4]) const {
    if (!present_) return;
    *reinterpret_cast<uint2*>(head + starts_[0]) = {quads[0], quads[1]};
    *reinterpret_cast<uint2*>(head + starts_[1]) = {quads[2], quads[3]};
  }

 private:
  __device__ static Packed<kValues> join(const Packed<8>& low, const Packed<8>& high) {
    const uint32_t *l = low.pairs, *h = high.pairs;
    return {l[0], l[1], l[2], l[3], h[0], h[1], h[2], h[3]};
  }

  int lane_, starts_[2];
  bool rotated_, present_;
};

// The lanes take the head's pairs in turn, value by value: any even widths, strides and alignment.
class StridedShare {
 public:
  static constexpr bool kVectorised = false;

  __device__ StridedShare(const Params& p, int lane) : p_(p), lane_(lane) {}

  __device__ static constexpr int first(int pair) { return 2 * pair; }
  __device__ static constexpr int second(int pair) { return 2 * pair + 1; }

  __device__ bool present(int value) const { return 2 * frequency(value / 2) < p_.head_dim; }
  __device__ bool rotated(int pair) const { return 2 * frequency(pair) < p_.rope_dim; }
  __device__ int frequency(int pair) const { return (pair << p_.group_bits) + lane_; }
  __device__ int column(int value) const {
    const int pair = frequency(value / 2), side = value % 2;
    return p_.is_neox && rotated(value / 2) ? pair + side * p_.rope_dim / 2 : 2 * pair + side;
  }

  __device__ Packed<kValues> load(const uint16_t* head, int64_t stride, bool wanted) const {
    Packed<kValues> values = {};
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      const uint32_t bits = wanted && present(i) ? head[column(i) * stride] : 0;
      values.pairs[i / 2] |= bits << (i % 2 * 16);
    }
    return values;
  }

  __device__ void store(uint16_t* head, int64_t stride, const Packed<kValues>& values) const {
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      if (present(i)) head[column(i) * stride] = values.pairs[i / 2] >> (i % 2 * 16);
    }
  }

  __device__ void store(uint8_t* head, int64_t stride, const uint32_t (&quads)[4]) const {
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      if (present(i)) head[column(i) * stride] = quads[i / 4] >> (i % 4 * 8);
    }
  }

 private:
  const Params& p_;
  const int lane_;
};

template <class T>
__device__ __forceinline__ void widen(Floats& wide, const Packed<kValues>& values) {
#pragma unroll
  for (int i = 0; i < kPairs; ++i) {
    const float2 two = unpack<T>(values.pairs[i]);
    wide[2 * i] = two.x, wide[2 * i + 1] = two.y;
  }
}

template <class T>
__device__ __forceinline__ Packed<kValues> narrow(const Floats& wide) {
  Packed<kValues> values;
#pragma unroll
  for (int i = 0; i < kPairs; ++i) values.pairs[i] = pack<T>(wide[2 * i], wide[2 * i + 1]);
  return values;
}

}  // namespace tilewright::qknorm_rope
