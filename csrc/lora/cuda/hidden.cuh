// The caller's `hidden`, which only a shrink or an expand on its own touches.
#pragma once

#include "csrc/lora/cuda/tile.cuh"

namespace tilewright::lora {

template <class C>
__device__ void write_hidden(const Tile<C>& tile, int token, int slice, int rank, float value) {
  const int64_t offset = tile.hidden_offset(token, slice, rank);
  if (tile.p.hidden_is_fp32) {
    static_cast<float*>(tile.p.hidden)[offset] = value;
  } else {
    static_cast<typename C::T*>(tile.p.hidden)[offset] = value;
  }
}

// Zeros from each slice's true rank on, which is 0 for the base model.
template <class C>
__device__ void clear_unused_hidden(const Tile<C>& tile) {
  const Params& p = tile.p;
  for (int slice = 0; slice < p.slice_count; ++slice) {
    const int used = tile.ranks[slice], unused = p.rank - used;
    for (int i = tile.block * kThreads + threadIdx.x; i < tile.count * unused;
         i += p.blocks_per_tile * kThreads) {
      write_hidden(tile, i / unused, slice, used + i % unused, 0.0f);
    }
  }
}

// Brings the tile's rows into shared memory as a shrink would leave them there.
template <class C>
__device__ void read_hidden(const Tile<C>& tile) {
  const Params& p = tile.p;
  for (int slice = 0; slice < p.slice_count; ++slice) {
    const int width = round_up(tile.ranks[slice], C::kGroup);
#pragma unroll 4
    for (int i = threadIdx.x; i < tile.count * width; i += kThreads) {
      const int token = i / width, rank = i % width;
      const int64_t offset = tile.hidden_offset(token, slice, rank);
      uint16_t bits = 0;
      if (rank < tile.ranks[slice]) {
        bits = p.hidden_is_fp32 ? pack<typename C::T>(static_cast<float*>(p.hidden)[offset], 0.0f)
                                : static_cast<uint16_t*>(p.hidden)[offset];
      }
      *tile.hidden_at(token, slice, rank) = bits;
    }
  }
  __syncthreads();
}

}  // namespace tilewright::lora
