// A team of threads takes a group: part of a warp a short one, and a block of the right size a long
// one. It holds a piece of the group in registers, and so reads all but the first piece twice.
#pragma once

#include <cfloat>

#include "csrc/common/cuda/ptx/ld_st.cuh"
#include "csrc/common/cuda/warp.cuh"
#include "csrc/gemm/cuda/quantize.h"

namespace tilewright::gemm {

constexpr int kShortGroup = 128, kSmallTeam = 8, kSmallTeamsInBlock = 32;
constexpr int kMaxThreads = 1024;

// Those that a thread holds, of 8 values each. Strided ones take more registers.
constexpr int count_vectors(bool is_short, bool in_vectors) {
  return is_short ? kShortGroup / kSmallTeam / 8 : in_vectors ? 4 : 1;
}

// `x / scale`, rounded as a division would. The product alone would give some values another code.
__device__ __forceinline__ float divided(float x, float scale, float reciprocal) {
  const float near = x * reciprocal;
  return fmaf(-fmaf(near, scale, -x), reciprocal, near);
}

__device__ __forceinline__ float scale_for(float largest, bool power_of_two) {
  const float exact = largest / 448, scale = exact < FLT_MIN ? FLT_MIN : exact;
  if (!power_of_two || isnan(scale)) return scale;
  return __uint_as_float((__float_as_uint(scale) + 0x7fffff) & 0x7f800000);
}

template <bool kIsShort>
__device__ __forceinline__ uint32_t largest_in_team(uint32_t value) {
  if constexpr (!kIsShort) {
    __shared__ uint32_t of_warps[kMaxThreads / kWarpSize];
    value = __reduce_max_sync(kAllLanes, value);
    if (lane_index() == 0) of_warps[warp_index()] = value;
    __syncthreads();
    return __reduce_max_sync(kAllLanes,
                             lane_index() * kWarpSize < blockDim.x ? of_warps[lane_index()] : 0);
  } else {
#pragma unroll
    for (int distance = 1; distance < kSmallTeam; distance *= 2)
      value = max(value, __shfl_xor_sync(kAllLanes, value, distance));
    return value;
  }
}

// A thread's part of a piece.
template <class T, bool kIsShort, bool kInVectors>
class Piece {
 public:
  static constexpr int kVectors = count_vectors(kIsShort, kInVectors);

  Packed<8> vectors[kVectors];

  __device__ static int team() { return kIsShort ? kSmallTeam : blockDim.x; }
  __device__ static int member() { return kIsShort ? threadIdx.x % kSmallTeam : threadIdx.x; }
  __device__ static int length() { return 8 * team() * kVectors; }

  __device__ Piece(const Quantization& q, int64_t row, int64_t column, int length)
      : source_step_(kInVectors ? 1 : q.x.strides[1]),
        target_step_(kInVectors ? 1 : q.codes.strides[1]),
        source_(q.x.data + row * q.x.strides[0] + column * source_step_),
        target_(q.codes.data + column * target_step_),
        length_(length) {}

  // From then on, it loads zeros and stores nothing.
  __device__ void drop() { length_ = 0; }

  __device__ __forceinline__ void load(int start) {
    start_ = start + member() * 8;
    unrolled<kVectors>([&](int i) {
      const uint16_t* source = source_ + place(i) * source_step_;
      vectors[i] = kInVectors ? load_vector<8>(source, place(i) < length_)
                              : load_strided<8>(source, source_step_, length_ - place(i));
    });
  }

  // The bits of the largest magnitude. As integers they keep their order, and NaN is the largest.
  __device__ __forceinline__ uint32_t largest() const {
    uint32_t two = 0;
    unrolled<4 * kVectors>(
        [&](int i) { two = __vmaxu2(two, vectors[i / 4].pairs[i % 4] & 0x7fff7fff); });
    return max(two & 0xffff, two >> 16);
  }

  // From each member's `largest`.
  __device__ __forceinline__ static float scale_of(uint32_t largest, bool power_of_two) {
    return scale_for(unpack<T>(largest_in_team<kIsShort>(largest)).x, power_of_two);
  }

  __device__ __forceinline__ void encode(float scale) {
    const float reciprocal = 1 / scale;
    unrolled<kVectors>([&](int i) {
      codes_[i] = {};
      unrolled<4>([&](int j) {
        const float2 x = unpack<T>(vectors[i].pairs[j]);
        const float2 ratio = {divided(x.x, scale, reciprocal), divided(x.y, scale, reciprocal)};
        const uint32_t two = __nv_cvt_float2_to_fp8x2(ratio, __NV_SATFINITE, __NV_E4M3);
        codes_[i].pairs[j / 2] |= two << j % 2 * 16;
      });
    });
  }

  __device__ __forceinline__ void store(const Quantization& q, int64_t row) const {
    unrolled<kVectors>([&](int i) {
      const Packed<4>& codes = codes_[i];
      uint8_t* target = target_ + row * q.codes.strides[0] + place(i) * target_step_;
      if (kInVectors) return store_vector(target, codes, place(i) < length_);
      unrolled<8>([&](int j) {
        if (place(i) + j < length_) target[j * target_step_] = codes.pairs[j / 4] >> j % 4 * 8;
      });
    });
  }

  __device__ int place(int vector) const { return start_ + 8 * team() * vector; }

 private:
  const int64_t source_step_, target_step_;
  const uint16_t* const source_;
  uint8_t* const target_;
  int length_, start_;
  Packed<4> codes_[kVectors];
};

__device__ __forceinline__ float& scale_at(const Quantization& q, int64_t row, int64_t group) {
  return q.scales.data[row * q.scales.strides[0] + group * q.scales.strides[1]];
}

}  // namespace tilewright::gemm
