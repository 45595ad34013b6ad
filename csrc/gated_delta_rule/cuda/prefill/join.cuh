// Joins the maps of a sequence's pieces into the state at each cut, in fp32: see pieces.cuh.
//
// A block takes eight columns of one head's state through all the cuts of one sequence. Each warp
// multiplies by 16 rows of Phi^T, and then adds up the warps' parts of one column.
#pragma once

#include "csrc/common/cuda/ptx/mma.cuh"
#include "csrc/common/cuda/ptx/pdl.cuh"
#include "csrc/gated_delta_rule/cuda/prefill/pieces.cuh"

namespace tilewright::gated_delta_rule::prefill {

constexpr int kJoinWarps = kDim / kJoinBlocksPerHead;

__device__ __forceinline__ void add_scaled(float4& sum, float factor, float4 x) {
  sum = {fmaf(factor, x.x, sum.x), fmaf(factor, x.y, sum.y), fmaf(factor, x.z, sum.z),
         fmaf(factor, x.w, sum.w)};
}

// The cuts of one sequence, or none. Blocks are numbered by sequence or by cut, whichever are
// fewer.
struct Chain {
  int first = kNoCut, last = kNoCut;

  __device__ Chain(const PrefillParams& p, int number) {
    if (p.sequences <= p.cuts) {
      take(p, Sequence(p, number));
    } else if (const Cut cut(p, number); cut.is_first(p)) {
      take(p, cut.sequence);
    }
  }

 private:
  __device__ void take(const PrefillParams& p, const Sequence& sequence) {
    if (!sequence.is_cut(p)) return;
    first = sequence.cut_at(p, sequence.begin + p.piece_tokens);
    last = first + (sequence.end - sequence.begin - 1) / p.piece_tokens - 1;
  }
};

static __global__ void __launch_bounds__(kJoinWarps* kWarpSize)
    join_kernel(const __grid_constant__ PrefillParams p) {
  constexpr int kLaneK = kDim / kJoinWarps;
  __shared__ float4 state[kJoinWarps][kWarpSize], parts[kJoinWarps][kJoinWarps][kWarpSize];
  pdl_launch_dependents();
  pdl_wait();
  const int head = blockIdx.x / kJoinBlocksPerHead % p.heads;
  const Chain chain(p, blockIdx.x / kJoinBlocksPerHead / p.heads);
  const int first = chain.first, last = chain.last;
  if (first == last) return;

  const int warp = warp_index(), lane = lane_index();
  const int column = blockIdx.x % kJoinBlocksPerHead * kJoinWarps + warp;
  const auto vector = [&](int cut, int which) {
    return reinterpret_cast<float4*>(map_column(p, cut, head, which)) + lane;
  };
  struct Map {
    float4 phi[kLaneK], p;
  };
  const auto read_map = [&](int number) {
    Map map;
#pragma unroll
    for (int i = 0; i < kLaneK; ++i) map.phi[i] = __ldcg(vector(number, kDim + warp * kLaneK + i));
    map.p = __ldcg(vector(number, column));
    return map;
  };

  Map next = read_map(first + 1);
  float4 own = __ldcg(vector(first, column));
#pragma unroll 1
  for (int number = first + 1; number <= last; ++number) {
    const Map map = next;
    if (number < last) next = read_map(number + 1);
    state[warp][lane] = own;
    __syncthreads();
#pragma unroll
    for (int other = 0; other < kJoinWarps; ++other) {
      const float* factors = &state[other][warp * kLaneK / 4].x;
      float4 sum = {};
#pragma unroll
      for (int i = 0; i < kLaneK; ++i) add_scaled(sum, factors[i], map.phi[i]);
      parts[other][warp][lane] = sum;
    }
    __syncthreads();
    own = map.p;
#pragma unroll
    for (int other = 0; other < kJoinWarps; ++other)
      add_scaled(own, 1.0f, parts[warp][other][lane]);
    *vector(number, column) = own;
  }
}

}  // namespace tilewright::gated_delta_rule::prefill
