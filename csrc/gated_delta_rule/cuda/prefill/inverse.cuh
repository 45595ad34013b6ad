// W = (I - N)^-1 for a strictly upper triangular N of 64 x 64, by one warpgroup, in fp16.
//
// Two neighbouring diagonal blocks of the inverse, W1 and W2, have W1 N12 W2 between them. Doubling
// blocks that way is as stable as substitution, where a series in the powers of N would cancel
// badly on correlated keys. Warp w inverts diagonal block w of 16 x 16, and then finds its row of
// blocks.
#pragma once

#include "csrc/gated_delta_rule/cuda/prefill/ring.cuh"

namespace tilewright::gated_delta_rule::prefill {

// What a lane names to move block (row, column) of a panel as a `Fragment`.
__device__ __forceinline__ uint32_t block_of(Panel panel, int row, int column) {
  return panel.vector(16 * row + lane_index() % 16, 2 * column + lane_index() / 16);
}

// Two 8 x 8 products at once. The right operands come transposed.
__device__ __forceinline__ uint2 multiply_pair(uint2 left, uint2 right) {
  float sum[4] = {};
  mma<fp16>(sum, {left.x, 0, 0, left.y}, right.x, right.y);
  return {pack<fp16>(sum[0], sum[1]), pack<fp16>(sum[2], sum[3])};
}

// Only what lies above the diagonal of the block at `address` counts.
__device__ __forceinline__ Fragment invert_block(uint32_t address) {
  constexpr uint32_t kOne = 0x3c00;
  const Fragment n = load_matrices(address), n_transposed = load_matrices<true>(address);
  const int row = lane_row(), part = lane_part();
  const auto two_by_two = [&](uint32_t pair) {
    return row / 2 != part ? 0 : row % 2 ? kOne << 16 : (pair & 0xffff0000u) | kOne;
  };
  uint2 w = {two_by_two(n.pairs[0]), two_by_two(n.pairs[3])};

#pragma unroll
  for (int size = 2; size < 8; size *= 2) {
    const bool between = row / size % 2 == 0 && 2 * part / size == row / size + 1;
    const uint2 w_transposed = {transpose(w.x), transpose(w.y)};
    const uint2 left = multiply_pair(w, {n_transposed.pairs[0], n_transposed.pairs[3]});
    const uint2 corner = multiply_pair(between ? left : uint2{}, w_transposed);
    if (between) w = corner;
  }

  const uint32_t second_transposed = transpose(w.y);
  const uint2 left = multiply_pair({w.x, 0}, {n_transposed.pairs[2], 0});
  return {w.x, 0, multiply_pair({left.x, 0}, {second_transposed, 0}).x, w.y};
}

class BlockSum {
 public:
  // Adds left * right, where `right` was loaded transposed.
  __device__ BlockSum& add(const Fragment& left, const Fragment& right) {
    mma<fp16>(sums_[0], left, right.pairs[0], right.pairs[1]);
    mma<fp16>(sums_[1], left, right.pairs[2], right.pairs[3]);
    return *this;
  }

  __device__ Fragment rounded() const {
    return {pack<fp16>(sums_[0][0], sums_[0][1]), pack<fp16>(sums_[0][2], sums_[0][3]),
            pack<fp16>(sums_[1][0], sums_[1][1]), pack<fp16>(sums_[1][2], sums_[1][3])};
  }

 private:
  float sums_[2][4] = {};
};

// Each warp has just stored its row of N in `n`, which is overwritten. It gets its row of W.
//
// With D the inverted diagonal blocks and M = D N above them, W = (I - M)^-1 D. Every warp runs the
// same products, on zeros where its row has none: their depth is what takes the time.
__device__ __forceinline__ void invert(Fragment (&w)[kBlocks], Panel n, int warp) {
  __syncwarp();
  Fragment right[kBlocks];
#pragma unroll
  for (int column = 1; column < kBlocks; ++column)
    right[column] = load_matrices<true>(block_of(n, warp, column));
  const Fragment diagonal = invert_block(block_of(n, warp, warp));
  store_matrices(block_of(n, warp, warp), diagonal);
  BlockSum sums[kBlocks];
#pragma unroll
  for (int column = 1; column < kBlocks; ++column) {
    sums[column].add(column > warp ? diagonal : Fragment{},
                     column > warp ? right[column] : Fragment{});
  }
#pragma unroll
  for (int column = 2; column < kBlocks; ++column) {
    store_matrices(block_of(n, warp, column), sums[column].rounded(), column > warp);
  }
  warpgroup_sync();

#pragma unroll
  for (int column = 1; column < kBlocks; ++column)
    right[column] = load_matrices<true>(block_of(n, column, column));
  const Fragment m12 = load_matrices<true>(block_of(n, 1, 2)),
                 m13 = load_matrices<true>(block_of(n, 1, 3));
  const Fragment m23 = load_matrices<true>(block_of(n, 2, 3));
  Fragment rows[kBlocks];
  rows[1] = sums[1].rounded();
  sums[2].add(rows[1], m12), sums[3].add(rows[1], m13);
  rows[2] = sums[2].rounded();
  rows[3] = sums[3].add(rows[2], m23).rounded();

  w[0] = diagonal;
#pragma unroll
  for (int column = 1; column < kBlocks; ++column) {
    const Fragment block = BlockSum().add(rows[column], right[column]).rounded();
    w[column] = column == warp ? diagonal : block;
  }
}

}  // namespace tilewright::gated_delta_rule::prefill
