// Joins the maps of a sequence's pieces into the state at each cut, in fp32: see pieces.cuh.
//
// A block takes eight columns of one head's state through all the cuts of one sequence. Each warp
// multiplies by 16 rows of Phi^T, and then adds up the warps' parts of one column.
#pragma once

#include "csrc/common/cuda/mma.cuh"
#include "csrc/common/cuda/sync.cuh"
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

static __global__ void __launch_bounds__(kJoinWarps* kWarpSize, 2)
    join_kernel(const __grid_constant__ PrefillParams p) {
  constexpr int kDepth = kDim / kJoinWarps;
  __shared__ float4 state[kJoinWarps][kWarpSize], parts[kJoinWarps][kJoinWarps][kWarpSize];
  release_successor();
  wait_for_predecessor();
  const int head = blockIdx.x / kJoinBlocksPerHead % p.heads;
  const Chain chain(p, blockIdx.x / kJoinBlocksPerHead / p.heads);
  const int first = chain.first, last = chain.last;
  if (first == last) return;

  const int warp = warp_index(), lane = lane_index();
  const int column = blockIdx.x % kJoinBlocksPerHead * kJoinWarps + warp;
  const auto vector = [&](int cut, int which) {
    return reinterpret_cast<float4*>(map_column(p, cut, head, which)) + lane;
  };
  float4* own_place = vector(first, column);
  const float4* next_phi = vector(first + 1, kDim + warp * kDepth);
  const int to_next_cut = 2 * p.heads * kDim * kDim / 4;
  float4 own = __ldcg(own_place), phi[kDepth];
#pragma unroll
  for (int i = 0; i < kDepth; ++i) phi[i] = __ldcg(next_phi + i * kWarpSize);

  // Each row of the next Phi is asked for as soon as its register is free.
#pragma unroll 1
  for (int left = last - first; left > 0; --left) {
    state[warp][lane] = own;
    own_place += to_next_cut;
    own = __ldcg(own_place);
    if (left > 1) next_phi += to_next_cut;
    __syncthreads();
    float4 sums[kJoinWarps] = {};
#pragma unroll
    for (int i = 0; i < kDepth; i += 4) {
#pragma unroll
      for (int other = 0; other < kJoinWarps; ++other) {
        const float4 factors = state[other][(warp * kDepth + i) / 4];
        add_scaled(sums[other], factors.x, phi[i]), add_scaled(sums[other], factors.y, phi[i + 1]);
        add_scaled(sums[other], factors.z, phi[i + 2]),
            add_scaled(sums[other], factors.w, phi[i + 3]);
      }
#pragma unroll
      for (int j = i; j < i + 4; ++j) phi[j] = __ldcg(next_phi + j * kWarpSize);
      __syncwarp();  // or ptxas moves these loads to the end of the step
    }
#pragma unroll
    for (int other = 0; other < kJoinWarps; ++other) parts[other][warp][lane] = sums[other];
    __syncthreads();
#pragma unroll
    for (int other = 0; other < kJoinWarps; ++other)
      add_scaled(own, 1.0f, parts[warp][other][lane]);
    *own_place = own;
  }
}

}  // namespace tilewright::gated_delta_rule::prefill
