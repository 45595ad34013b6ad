// What LayerNorm needs of a key, in the order of additions that batch-invariant mode fixes.
#pragma once

#include "csrc/common/cuda/ptx/mma.cuh"
#include "csrc/indexer/cuda/prolog/params.h"

namespace tilewright::indexer {

class Moments {
 public:
  static constexpr int kBlocks = kHeadDim / 16;

  // Four lanes share a key. `read(b)` gives lane t columns 2t, 2t + 1, 2t + 8 and 2t + 9 of its
  // `b`-th 16.
  template <class Read>
  __device__ Moments(Read read, float eps) {
    float2 total = {}, squares = {};
#pragma unroll
    for (int b = 0; b < kBlocks; ++b) {
      const float4 four = read(b);
      total.x += four.x + four.z, total.y += four.y + four.w;
    }
    mean_ = mean_of_row(total);
    const auto add_squares = [&](float x, float y) {
      squares = {fmaf(x, x, squares.x), fmaf(y, y, squares.y)};
    };
#pragma unroll
    for (int b = 0; b < kBlocks; ++b) {
      const float4 four = read(b);
      add_squares(four.x - mean_, four.y - mean_), add_squares(four.z - mean_, four.w - mean_);
    }
    gain_ = rsqrtf(mean_of_row(squares) + eps);
  }

  __device__ float normalised(float value, float gamma, float beta) const {
    return fmaf((value - mean_) * gain_, gamma, beta);
  }

 private:
  __device__ static float mean_of_row(float2 own) {
    float sum = own.x + own.y;
    sum += __shfl_xor_sync(kAllLanes, sum, 1);
    sum += __shfl_xor_sync(kAllLanes, sum, 2);
    return sum * (1.0f / kHeadDim);
  }

  float mean_, gain_;
};

}  // namespace tilewright::indexer
