// Requests to the L2 that keep memory busy while a block waits.
#pragma once

#include "csrc/lora/cuda/decode/expand.cuh"
#include "csrc/lora/cuda/decode/shrink.cuh"

namespace tilewright::lora::decode {

// The start of the block's rows of A, while the kernel ahead still runs.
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

// The rows of B for a warp's next spans, one to a lane, while the cluster reduces.
class PrefetchOfB {
 public:
  template <class C>
  __device__ PrefetchOfB(const Work<C>& tile, int first_span, int end) {
    const int index = first_span + (lane_index() + 1) * kWarps;
    if (!C::kVectorised || lane_index() >= tile.p.prefetch_spans || index >= end) return;
    const SpanPlace place = locate_span(tile, index);
    const Slice& slice = tile.p.slices[place.slice];
    // Whole rows are worth asking for only if they adjoin, and most of each will be used.
    if (slice.b_strides.row != tile.p.rank || 2 * tile.ranks[place.slice] < tile.p.rank || tile.p.rank % 8) return;
    rows_ = tile.b_row(place.slice, place.column);
    bytes_ = min(C::kSpan, slice.columns - place.column) * tile.p.rank * 2;
  }

  __device__ void issue() const {
    if (bytes_) prefetch(rows_, bytes_);
  }

 private:
  const uint16_t* rows_ = nullptr;
  int bytes_ = 0;
};

}  // namespace tilewright::lora::decode
