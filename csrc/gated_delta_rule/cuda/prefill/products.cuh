// The MMAs of a warpgroup that holds 64 columns of a state transposed. Their left operands are in
// registers. The two halves of a right operand that is 128 wide lie two smem tiles apart.
#pragma once

#include "csrc/gated_delta_rule/cuda/prefill/stages.cuh"

namespace tilewright::gated_delta_rule::prefill {

using Fragments = Fragment[kBlocks];

// What a lane names to move 16 tokens of the warp's columns of v or o, transposed.
template <class T>
__device__ __forceinline__ uint32_t values_of(SmemTile smem, int block) {
  const int lane = kIsScaled<T> ? unhoisted(lane_index()) : lane_index();
  return SmemTile{0}.vector(lane / 16 * 8 + lane % 8, warp_index() % 4 * 2 + lane / 8 % 2) +
         smem.below(16 * block).address;
}

// The factors have the minus sign.
template <class T>
__device__ __forceinline__ void subtract(Fragments& values, const Tokens& recalled,
                                         const Factors& factors) {
#pragma unroll
  for (int block = 0; block < kBlocks; ++block) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 v = unpack<T>(values[block].pairs[i]), factor = factors[block].of_pair(i);
      const float* two = recalled.pair(block, i);
      values[block].pairs[i] = pack<T>(fmaf(two[0], factor.x, v.x), fmaf(two[1], factor.y, v.y));
    }
  }
}

// Starts acc = S^T rows^T, for the rows of k or q.
template <class T>
__device__ __forceinline__ void read_with(Tokens& acc, const Fragment (&state)[kDim / 16],
                                          SmemTile first_half) {
  warpgroup_arrive();
#pragma unroll
  for (int step = 0; step < kDim / 16; ++step) {
    wgmma<T>(acc, state[step], columns_of(first_half, step % 4).advanced(step / 4 * 2 * kTileBytes),
             step > 0);
  }
  warpgroup_commit_batch();
}

// Starts acc = left * the matrix in `right`, plus acc if `add`.
template <class T, int kWidth>
__device__ __forceinline__ void multiply(Accumulator<kWidth>& acc, const Fragments& left,
                                         SmemTile right, bool add) {
  warpgroup_arrive();
#pragma unroll
  for (int step = 0; step < kBlocks; ++step)
    wgmma<T>(acc, left[step], rows_of(right, step, 2 * kChunk), add || step > 0);
  warpgroup_commit_batch();
}

}  // namespace tilewright::gated_delta_rule::prefill
