// Factors for each token of a chunk, and how they multiply an accumulator whose columns are tokens.
#pragma once

#include "csrc/common/cuda/ptx/wgmma.cuh"
#include "csrc/gated_delta_rule/cuda/prefill/params.h"

namespace tilewright::gated_delta_rule::prefill {

constexpr int kBlocks = kChunk / 16;  // along each side of a 64 x 64 matrix

// A value for each token, ordered so that a lane's four columns of a block are one vector.
class PerToken {
 public:
  __device__ float& operator[](int token) { return values_[place_of(token)]; }
  __device__ float operator[](int token) const { return values_[place_of(token)]; }

  // Those of the columns of a `Fragment`.
  struct Columns {
    float4 values;
    __device__ float2 of_pair(int i) const {
      return i < 2 ? float2{values.x, values.y} : float2{values.z, values.w};
    }
  };

  __device__ Columns of_block(int block) const {
    return {reinterpret_cast<const float4*>(values_)[4 * block + lane_part()]};
  }

 private:
  __device__ static int place_of(int token) {
    return token / 16 * 16 + token % 8 / 2 * 4 + token / 8 % 2 * 2 + token % 2;
  }

  alignas(16) float values_[kChunk];
};

using Tokens = Accumulator<kChunk>;
using Factors = PerToken::Columns[kBlocks];

__device__ __forceinline__ void read(Factors& factors, const PerToken& from) {
#pragma unroll
  for (int block = 0; block < kBlocks; ++block) factors[block] = from.of_block(block);
}

__device__ __forceinline__ void scale_columns(Tokens& acc, const Factors& factors) {
#pragma unroll
  for (int block = 0; block < kBlocks; ++block) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      acc.pair(block, i)[0] *= factors[block].of_pair(i).x;
      acc.pair(block, i)[1] *= factors[block].of_pair(i).y;
    }
  }
}

__device__ __forceinline__ void scale_all(Factors& factors, float scale) {
#pragma unroll
  for (int block = 0; block < kBlocks; ++block) {
    float4& x = factors[block].values;
    x = {x.x * scale, x.y * scale, x.z * scale, x.w * scale};
  }
}

template <int kWidth>
__device__ __forceinline__ void scale_all(Accumulator<kWidth>& acc, float scale) {
#pragma unroll
  for (int i = 0; i < kWidth / 2; ++i) acc[i] *= scale;
}

// The floor of log2 |x|: -127 for 0, and 128 for what is not finite.
__device__ __forceinline__ int exponent_of(float x) {
  return (__float_as_int(x) >> 23 & 0xff) - 127;
}

__device__ __forceinline__ float power_of_two(int exponent) {
  return __int_as_float((exponent + 127) << 23);
}

}  // namespace tilewright::gated_delta_rule::prefill
