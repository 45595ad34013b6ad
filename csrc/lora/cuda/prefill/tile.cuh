// Multi-LoRA for large batches, where the time is the bytes of x and y.
//
// Tiles hold up to 128 tokens, so that an adapter's weights cross from the L2 seldom. The shrink
// and the expand are separate launches, which lets the expand be cut into many small blocks that
// sweep y in the order of memory. Both kernels have two warpgroups, of 64 tokens each.
#pragma once

#include <algorithm>

#include "csrc/common/cuda/ptx/wgmma.cuh"
#include "csrc/lora/cuda/operands.cuh"

namespace tilewright::lora::prefill {

constexpr int kTokens = 128;
constexpr int kThreads = 2 * kWarpgroupSize;
constexpr int kSpan = 128;  // the columns of y that an expand holds at once

// Calls `load(row, vector, first rank, ranks)` for the 16-bit vectors of `rows` rows that an MMA of
// `ranks` reads.
template <class Operands, class Load>
__device__ __forceinline__ void for_each_vector(int rows, int ranks, Load load) {
  const int bits = ranks > 32 ? 3 : Operands::padded(ranks) > 16 ? 2 : 1;
  const int index = threadIdx.x & ((1 << bits) - 1);
  const int count = min(max(ranks - 8 * index, 0), 8);
#pragma unroll 1
  for (int row = threadIdx.x >> bits; row < rows; row += kThreads >> bits) {
    load(row, index, count ? 8 * index : 0, count);
  }
}

// A decode MMA takes four values from each of four vectors, where a wgmma takes two whole vectors.
// Transposing the pairs of every four vectors gives the wgmma the same values. Each thread reads
// vector `threadIdx.x % 8` of its rows, and only its own warp writes to those rows.
template <int kRowsAtOnce>
__device__ __forceinline__ void arrange_as_in_decode(SmemTile smem, int rows) {
  constexpr int kStride = kThreads / 8, kVectors = kRowsAtOnce / kStride;
  const int lane = lane_index();
#pragma unroll 1
  for (int first = 0; first < rows; first += kRowsAtOnce) {
    const int row = first + warp_index() * 4;
    const uint32_t source = smem.vector(row + lane / 8, lane % 8);
    const uint32_t target = smem.vector(row + lane % 8 / 2, lane % 2 * 4 + lane / 8);
    Packed<8> vectors[kVectors];
#pragma unroll
    for (int i = 0; i < kVectors; ++i)
      vectors[i] = load_shared(source + i * kStride * SmemTile::kRowBytes);
#pragma unroll
    for (int i = 0; i < kVectors; ++i)
      stmatrix(target + i * kStride * SmemTile::kRowBytes, vectors[i]);
  }
}

}  // namespace tilewright::lora::prefill
