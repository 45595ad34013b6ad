// What the two kernels with a gated activation share, so that they round alike.
#pragma once

#include "csrc/common/cuda/gemm/epilogue.cuh"
#include "csrc/common/cuda/ptx/ld_st.cuh"
#include "csrc/gemm/cuda/experts/gate.h"

namespace tilewright::gemm {

// As 1 + tanh(u) is 2 sigmoid(2 u), which does not cancel for negative u.
__device__ __forceinline__ float gelu_tanh(float x) {
  const float twice = x * fmaf(x * x, 0.0713548163f, 1.59576912f);
  return x * reciprocal_fast(1.0f + exp2_fast(twice * -1.44269504f));
}

template <class T>
__device__ __forceinline__ Packed<8> gated(Gate gate, Packed<8> gates, Packed<8> values) {
  const auto with = [&](auto activate) {
    unrolled<4>([&](int i) {
      const float2 g = unpack<T>(gates.pairs[i]), v = unpack<T>(values.pairs[i]);
      values.pairs[i] = pack<T>(activate(g.x) * v.x, activate(g.y) * v.y);
    });
    return values;
  };
  if (gate == Gate::kSilu) return with([](float x) { return silu(x); });
  if (gate == Gate::kGelu) return with([](float x) { return gelu(x); });
  return with([](float x) { return gelu_tanh(x); });
}

__device__ __forceinline__ int count_live(const TensorView<>& live_rows, int rows) {
  return live_rows.data ? min(max(read_index(live_rows, 0), int64_t{0}), int64_t{rows}) : rows;
}

}  // namespace tilewright::gemm
