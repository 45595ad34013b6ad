// One token of the delta rule with normed q and k, arranged for a short wait.
//
// Its outputs come from the state before the token, so all its sums across lanes fly together:
//
//   state' q = decay * (state q) + writes * (k . q)
#pragma once

#include "csrc/gated_delta_rule/cuda/recurrence.cuh"
#include "csrc/gated_delta_rule/cuda/step/params.h"

namespace tilewright::gated_delta_rule::step {

constexpr int kLaneColumns = kTileColumns / 4;

template <class Element>
using Tile = StateTile<Element, true, kLaneColumns>;

// A lane's part of 128 values in shared memory.
struct Part {
  float values[kLaneK];

  __device__ explicit Part(const float* all) {
#pragma unroll
    for (int i = 0; i < kLaneK; i += 4) {
      const float4 four = *reinterpret_cast<const float4*>(all + Tile<float>::key(i));
      values[i] = four.x, values[i + 1] = four.y, values[i + 2] = four.z, values[i + 3] = four.w;
    }
  }

  __device__ float times(const float (&other)[kLaneK]) const {
    return dot<Tile<float>>(values, other);
  }
};

// What follows from a token's q and k alone.
struct alignas(16) Norms {
  float of_q, of_k, overlap;

  __device__ static Norms of(const Part& q, const Part& k, float scale) {
    const float qq = q.times(q.values), kk = k.times(k.values), qk = q.times(k.values);
    return {scale * rsqrtf(qq + kNormEpsilon), rsqrtf(kk + kNormEpsilon), qk};
  }
};

// A token's results for a lane's columns.
struct Effect {
  float writes[kLaneColumns], outputs[kLaneColumns];

  template <class State>
  __device__ Effect(const State& state, const Part& q, const Part& k, float2 v, Norms norms,
                    float decay, float beta) {
    unrolled<kLaneColumns>([&](int c) {
      const float of_k = k.times(state.values[c]), of_q = q.times(state.values[c]);
      writes[c] = beta * norms.of_k * fmaf(-decay * norms.of_k, of_k, c ? v.y : v.x);
      outputs[c] = norms.of_q * fmaf(writes[c], norms.overlap, decay * of_q);
    });
  }
};

// It rounds to the pool's dtype, so that drafts give the bits of one token at a time.
template <class State>
__device__ __forceinline__ void update(State& state, const Part& k,
                                       const float (&writes)[kLaneColumns], float decay) {
  unrolled<kLaneColumns>([&](int c) {
    unrolled<kLaneK>([&](int i) {
      state.values[c][i] = fmaf(writes[c], k.values[i], decay * state.values[c][i]);
    });
  });
  state.round();
}

}  // namespace tilewright::gated_delta_rule::step
