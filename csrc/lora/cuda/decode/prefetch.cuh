// What a block asks of the L2 while the kernel ahead still runs: the start of its rows of A.
#pragma once

#include "csrc/lora/cuda/decode/shrink.cuh"

namespace tilewright::lora::decode {

template <class C>
__device__ void prefetch_a(const Work<C>& tile) {
  int rows = 0;
#pragma unroll
  for (int s = 0; s < kMaxSlices; ++s) rows += tile.ranks[s];
  if (!rows) return;
  const Range range = depth_range(tile);
  const int bytes = min(range.end - range.begin, tile.p.prefetch_bytes / rows / 128 * 64) * 2;
  if (bytes == 0) return;
  // A warp issues its lanes' requests one at a time, so they are dealt to the warps in turn.
  for (int index = lane_index() * kWarps + warp_index(); index < rows; index += kThreads) {
    int slice = 0, row = index;
    for (; row >= tile.ranks[slice]; ++slice) row -= tile.ranks[slice];
    prefetch(tile.a_row(slice, row) + range.begin, bytes);
  }
}

}  // namespace tilewright::lora::decode
