// Multi-LoRA in one launch, with no scratch memory.
//
// The plan cuts the batch into tiles of up to 16 or 64 tokens that share an adapter. A cluster takes
// a tile: its blocks split the depth to shrink it (shrink.cuh), exchange the intermediate through
// shared memory, and split the columns to expand it (expand.cuh). A small batch has few tiles, so
// several clusters may repeat a tile's shrink and share out its columns.
//
// No operand is staged in shared memory. With ranks this small the work is moving bytes, and loads
// that go straight into tensor-core fragments need no barrier between warps. The order of a token's
// sums depends on the cluster size and its adapter's ranks, and on nothing else.
#pragma once

#include "csrc/lora/cuda/expand.cuh"
#include "csrc/lora/cuda/hidden.cuh"
#include "csrc/lora/cuda/prefetch.cuh"
#include "csrc/lora/cuda/shrink.cuh"

namespace tilewright::lora {

template <class C>
__device__ void find_rows(const Tile<C>& tile, int start) {
  if (threadIdx.x < C::kTokens) {
    const int token = __ldcg(tile.p.order + start + min(threadIdx.x, tile.count - 1));
    tile.shared.tokens[threadIdx.x] = token;
    tile.shared.x_rows[threadIdx.x] = token * tile.p.x_strides.row;
    tile.shared.y_rows[threadIdx.x] = token * tile.p.y_strides.row;
  }
  __syncthreads();
}

template <class C>
__device__ void shrink_and_expand(const Tile<C>& tile, float4* inbox) {
  const Params& p = tile.p;
  const int passes = p.stages == Stages::kExpand ? 0 : ceil_div(count_groups(tile), kWarps);
  for (int pass = 0; pass < passes; ++pass) {
    const ShrinkPass<C> shrink(tile, inbox, pass);
    shrink.multiply_and_scatter();
    if (pass == passes - 1) break;
    shrink.reduce();
    cluster_sync();  // the inbox and its barriers are free again
  }

  // The first span's loads fly during the last reduction.
  const Range spans = p.stages == Stages::kShrink ? Range{0, 0} : span_range(tile);
  int index = spans.begin + warp_index();
  Span<C> span(tile);
  wait_for_predecessor();
  if (index < spans.end) span.load(index);

  if (passes) ShrinkPass<C>(tile, inbox, passes - 1).reduce();
  if (p.stages == Stages::kShrink) clear_unused_hidden(tile);
  if (p.stages == Stages::kExpand) read_hidden(tile);

  while (index < spans.end) {
    span.finish();
    index += kWarps;
    if (index < spans.end) span.load(index);
  }
}

template <class C>
__global__ void __launch_bounds__(kThreads, C::kBands > 1 ? TW_BLOCKS4 : 2) lora_kernel(const __grid_constant__ Params p) {
  __shared__ SharedState<C::kTokens> shared;
  extern __shared__ float4 dynamic_shared[];
  uint16_t* hidden = reinterpret_cast<uint16_t*>(dynamic_shared);
  float4* inbox = dynamic_shared + C::kTokens * C::hidden_pitch(p) / 8;

  release_successor();
  // The plan is ready before this kernel starts: whatever writes it holds its successor back.
  const int4 record = __ldcg(p.tiles + blockIdx.x / p.blocks_per_tile);
  const int adapter = record.x, start = record.y, count = record.z;
  if (count == 0 || (adapter < 0 && p.stages != Stages::kShrink)) {
    if (blockIdx.x == 0) wait_for_predecessor();  // a successor relies on this kernel ending last
    return;
  }

  const bool shrinks = p.stages != Stages::kExpand;
  if (shrinks) {
    if (threadIdx.x == 0) {
      shared.partials_in.init(1);
      shared.hidden_in.init(1);
    }
    cluster_announce_barriers();
  }
  const int block = blockIdx.x % p.blocks_per_tile;
  Tile<C> tile = {p, shared, hidden, adapter, count, block, Ranks(p, adapter)};
  find_rows(tile, start);
  if (C::kVectorised && adapter >= 0) prefetch_tile(tile);
  if (shrinks) cluster_await_barriers();

  // Each stage waits just before its first load, so that its addresses are ready by then.
  if (p.ranks) {
    wait_for_predecessor();
    tile.ranks = Ranks(p, adapter);  // the early reading only guided the prefetch
  }
  shrink_and_expand(tile, inbox);
}

template <class C>
Kernel<Params> configure(const Params& p, int64_t tiles, int device) {
  return {lora_kernel<C>, {tiles * p.blocks_per_tile, kThreads, C::shared_bytes(p), p.cluster},
          device};
}

template <class T, int kRankStep>
Kernel<Params> select_by_variant(const Params& p, Variant variant, int64_t tiles, int device) {
#ifndef TW_FAST
  if (!variant.vectorised) return configure<Config<T, 16, kRankStep, false>>(p, tiles, device);
#endif
  if (variant.tile_tokens == 16) return configure<Config<T, 16, kRankStep, true>>(p, tiles, device);
  return configure<Config<T, 64, kRankStep, true>>(p, tiles, device);
}

template <class T>
Kernel<Params> select_kernel(const Params& p, Variant variant, int64_t tiles, int device) {
  if (p.rank <= 16) return select_by_variant<T, 16>(p, variant, tiles, device);
  if (p.rank <= 32) return select_by_variant<T, 32>(p, variant, tiles, device);
  return select_by_variant<T, 64>(p, variant, tiles, device);
}

}  // namespace tilewright::lora
