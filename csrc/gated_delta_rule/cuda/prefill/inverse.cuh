// W = (I - N)^-1 for a strictly upper triangular N of 64 x 64, by one warpgroup, in fp16.
//
// Blocks of 8 x 8 on the diagonal are found by substitution. Two neighbouring diagonal blocks of
// the inverse, W1 and W2, have W1 N12 W2 between them. Growing blocks that way is as stable, where
// a series in the powers of N would cancel badly on correlated keys. Warp w inverts diagonal block
// w of 16 x 16, and then finds its row of blocks.
#pragma once

#include "csrc/gated_delta_rule/cuda/prefill/stages.cuh"

namespace tilewright::gated_delta_rule::prefill {

// What a lane names to move block (row, column) of an smem tile as a `Fragment`.
__device__ __forceinline__ uint32_t block_of(SmemTile smem, int row, int column,
                                             uint32_t thread = threadIdx.x) {
  return smem.vector(16 * row + lane_index(thread) % 16, 2 * column + lane_index(thread) / 16);
}

// Of 8 x 8 matrices. The right one comes transposed.
__device__ __forceinline__ uint32_t multiply(uint32_t left, uint32_t right) {
  float acc[4] = {};
  mma<fp16>(acc, {left, 0, 0, 0}, right, 0);
  return pack<fp16>(acc[0], acc[1]);
}

// The lane's pairs of the inverses of a block's two diagonal quarters. Two lanes substitute along
// each of their 16 rows: an MMA would have to wait for the state's, which fill the tensor cores.
__device__ __forceinline__ uint2 invert_quarters(SmemTile n, int block, uint32_t thread) {
  const int part = lane_part(thread), quarter = 2 * block + part / 2;
  Packed<8> rows[7];
#pragma unroll
  for (int j = 0; j < 7; ++j) rows[j] = load_shared(n.below(8 * quarter).vector(j, quarter));
  float w[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    w[i] = i == lane_row(thread);
#pragma unroll
    for (int j = 0; j < i; ++j) {
      const float2 pair = unpack<fp16>(rows[j].pairs[i / 2]);
      w[i] = fmaf(w[j], i % 2 ? pair.y : pair.x, w[i]);
    }
  }
  const uint32_t left = part % 2 ? pack<fp16>(w[2], w[3]) : pack<fp16>(w[0], w[1]);
  const uint32_t right = part % 2 ? pack<fp16>(w[6], w[7]) : pack<fp16>(w[4], w[5]);
  const uint32_t other = __shfl_xor_sync(kAllLanes, part < 2 ? right : left, 2);
  return part < 2 ? uint2{left, other} : uint2{other, right};
}

// Only what lies above the diagonal of the block counts.
__device__ __forceinline__ Fragment invert_block(SmemTile smem, int block, uint32_t thread) {
  const uint32_t corner = ldmatrix<true>(block_of(smem, block, block, thread)).pairs[2];
  const uint2 w = invert_quarters(smem, block, thread);
  const uint32_t second = transpose(w.y);
  return {w.x, 0, multiply(multiply(w.x, corner), second), w.y};
}

class BlockSum {
 public:
  // Adds left * right, where `right` was loaded transposed.
  __device__ BlockSum& add(const Fragment& left, const Fragment& right) {
    mma<fp16>(sums_[0], left, right.pairs[0], right.pairs[1]);
    mma<fp16>(sums_[1], left, right.pairs[2], right.pairs[3]);
    return *this;
  }

  // With the lane's upper and lower row scaled.
  template <class T = fp16>
  __device__ Fragment rounded(float upper = 1.0f, float lower = 1.0f) const {
    Fragment fragment;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float *pair = sums_[i / 2] + i % 2 * 2, factor = i % 2 ? lower : upper;
      fragment.pairs[i] = pack<T>(pair[0] * factor, pair[1] * factor);
    }
    return fragment;
  }

 private:
  float sums_[2][4] = {};
};

// Each warp has just stored its row of N in `n`, which is overwritten. It gets its row of W, with
// each of the lane's two rows scaled by its beta: the diagonal block as w[0], and those right of it
// in their places.
//
// With D the inverted diagonal blocks and M = D N above them, W = (I - M)^-1 D. Every warp runs the
// same MMAs, on zeros where its row has none: their chain is what takes the time.
template <class T, class Beta>
__device__ __forceinline__ void invert(Fragment (&w)[kBlocks], SmemTile n, int warp, Beta beta_of,
                                       uint32_t thread = threadIdx.x) {
  __syncwarp();
  Fragment right[kBlocks];
#pragma unroll
  for (int column = 1; column < kBlocks; ++column)
    right[column] = column > warp ? ldmatrix<true>(block_of(n, warp, column, thread)) : Fragment{};
  const Fragment diagonal = invert_block(n, warp, thread);
  stmatrix(block_of(n, warp, warp, thread), diagonal);
  BlockSum sums[kBlocks];
#pragma unroll
  for (int column = 1; column < kBlocks; ++column) sums[column].add(diagonal, right[column]);
#pragma unroll
  for (int column = 2; column < kBlocks; ++column) {
    stmatrix(block_of(n, warp, column, thread), sums[column].rounded(), column > warp);
  }
  warpgroup_sync();

#pragma unroll
  for (int column = 1; column < kBlocks; ++column) {
    if (column > warp) right[column] = ldmatrix<true>(block_of(n, column, column, thread));
  }
  const auto m = [&](int row, int column) {
    return row > warp ? ldmatrix<true>(block_of(n, row, column, thread)) : Fragment{};
  };
  const Fragment m12 = m(1, 2), m13 = m(1, 3), m23 = m(2, 3);
  const int token = 16 * warp + lane_row(thread);
  const float betas[2] = {beta_of(token), beta_of(token + 8)};  // read sooner, they would spill
  Fragment rows[kBlocks];
  rows[1] = sums[1].rounded();
  sums[2].add(rows[1], m12), sums[3].add(rows[1], m13);
  rows[2] = sums[2].rounded();
  rows[3] = sums[3].add(rows[2], m23).rounded();

#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 pair = unpack<fp16>(diagonal.pairs[i]);
    w[0].pairs[i] = pack<T>(pair.x * betas[i % 2], pair.y * betas[i % 2]);
  }
#pragma unroll
  for (int column = 1; column < kBlocks; ++column)
    w[column] = BlockSum().add(rows[column], right[column]).rounded<T>(betas[0], betas[1]);
}

}  // namespace tilewright::gated_delta_rule::prefill
