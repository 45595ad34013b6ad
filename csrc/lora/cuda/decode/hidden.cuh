// The caller's `hidden`, which only a shrink or an expand on its own touches.
#pragma once

#include "csrc/lora/cuda/decode/tile.cuh"

namespace tilewright::lora::decode {

// Zeros from each slice's true rank on.
template <class C>
__device__ void clear_unused_hidden(const Work<C>& tile) {
  const Params& p = tile.p;
  for (int slice = 0; slice < p.slice_count; ++slice) {
    const int used = tile.ranks[slice], unused = p.rank - used;
    for (int i = tile.block * kThreads + threadIdx.x; i < tile.count * unused;
         i += tile.blocks() * kThreads) {
      write_hidden<typename C::T>(p, tile.shared.tokens[i / unused], slice, used + i % unused,
                                  0.0f);
    }
  }
}

// Brings the tile's rows into shared memory as a shrink would leave them there.
template <class C>
__device__ void load_hidden(const Work<C>& tile) {
  const Params& p = tile.p;
  constexpr int kRanks = kRanksPerVector<typename C::T>;
  const int vectors = round_up(max(p.rank, 1), C::kGroup) / kRanks;
  for (int i = threadIdx.x; i < p.slice_count * tile.count * vectors; i += kThreads) {
    const int rank = i % vectors * kRanks, row = i / vectors % tile.count,
              slice = i / vectors / tile.count;
    const int64_t offset = hidden_offset(p, tile.shared.tokens[row], slice, rank);
    auto vector = read_hidden<typename C::T>(p, offset, tile.ranks[slice] - rank);
    *reinterpret_cast<decltype(vector)*>(tile.hidden_at(row, slice, rank)) = vector;
  }
  __syncthreads();
}

}  // namespace tilewright::lora::decode
