// What a block asks of the L2 while it waits for the kernel ahead: the start of its own work, up to
// `prefetch_bytes`. Decode then streams weights during the gaps between kernels.
#pragma once

#include "csrc/lora/cuda/decode/expand.cuh"
#include "csrc/lora/cuda/decode/shrink.cuh"

namespace tilewright::lora::decode {

// Deals requests out to the warps in turn: a warp issues its lanes' requests one at a time.
__device__ __forceinline__ int request_index() {
  return threadIdx.x % kWarpSize * kWarps + warp_index();
}

// Returns the bytes asked for.
template <class C>
__device__ int prefetch_shrink(const Work<C>& tile, int budget) {
  int rows = tile.count;
#pragma unroll
  for (int s = 0; s < kMaxSlices; ++s) rows += tile.ranks[s];
  const Range range = depth_range(tile);
  const int bytes = min(range.end - range.begin, budget / rows / 128 * 64) * 2;
  if (bytes == 0) return 0;
  for (int index = request_index(); index < rows; index += kThreads) {
    int slice = 0, row = index;
    for (; slice < kMaxSlices && row >= tile.ranks[slice]; ++slice) row -= tile.ranks[slice];
    prefetch((slice < kMaxSlices ? tile.a_row(slice, row) : tile.x_row(row)) + range.begin, bytes);
  }
  return rows * bytes;
}

template <class C>
__device__ void prefetch_expand(const Work<C>& tile, int budget) {
  const Params& p = tile.p;
  Range spans = span_range(tile);
  spans.end = min(spans.end, spans.begin + budget / (C::kSpan * 2 * (p.rank + tile.count)));
  for (int s = 0; s < p.slice_count; ++s) {
    const Slice& slice = p.slices[s];
    const int count = count_spans(tile, s);
    const int begin = max(spans.begin, 0) * C::kSpan;
    const int end = min(min(spans.end, count) * C::kSpan, slice.columns);
    spans = {spans.begin - count, spans.end - count};
    if (begin >= end) continue;

    if (p.accumulate && request_index() < tile.count) {
      prefetch(tile.y_row(request_index()) + slice.y_offset + begin, (end - begin) * 2);
    }
    // Whole rows of B are worth asking for only if they adjoin, and most of each will be used.
    if (slice.b_strides.row != p.rank || 2 * tile.ranks[s] < p.rank) continue;
    for (int column = begin + request_index() * C::kSpan; column < end;
         column += kThreads * C::kSpan) {
      prefetch(tile.b_row(s, column), min(C::kSpan, end - column) * p.rank * 2);
    }
  }
}

template <class C>
__device__ void prefetch_tile(const Work<C>& tile) {
  int budget = tile.p.prefetch_bytes;
  if (tile.p.stages != Stages::kExpand) budget -= prefetch_shrink(tile, budget);
  if (tile.p.stages != Stages::kShrink) prefetch_expand(tile, budget);
}

}  // namespace tilewright::lora::decode
