// Multi-LoRA for small batches, where the time is latency: one kernel, and no scratch memory.
//
// The plan cuts the batch into tiles of up to 16 tokens that share an adapter. A team of blocks
// takes a tile: they split K to shrink it (shrink.cuh), exchange the intermediate through shared
// memory, and split the columns to expand it (expand.cuh). A team is a cluster, or with many tiles
// a part of one. With few, several teams repeat a tile's shrink and share out its columns. The host
// gives each tile a least number of blocks, and the blocks that this leaves idle join in.
//
// No operand is staged in shared memory. With ranks this small the work is moving bytes, and loads
// that go straight into tensor-core fragments need no barrier between warps. The order of a token's
// sums is the `SumOrder`, or with none depends only on the team's size and its adapter's ranks.
#pragma once

#include <algorithm>

#include "csrc/common/cuda/ptx/pdl.cuh"
#include "csrc/lora/cuda/decode/expand.cuh"
#include "csrc/lora/cuda/decode/hidden.cuh"
#include "csrc/lora/cuda/decode/shrink.cuh"

namespace tilewright::lora::decode {

template <class C>
__device__ void shrink_and_expand(const Work<C>& tile, float4* inbox) {
  const Stages stages = tile.stages();
  const int groups = stages == Stages::kExpand ? 0 : count_groups(tile);
  const int passes = C::kFastPath ? groups > 0 : ceil_div(groups, kWarps);
  ShrinkPass<C> shrink(tile, inbox);
  for (int pass = 0; pass < passes; ++pass) {
    shrink.multiply_and_scatter(pass);
    if (pass == passes - 1) break;
    shrink.reduce();
    cluster_sync();  // the inbox and its barriers are free again
  }

  const Range spans = stages == Stages::kShrink ? Range{0, 0} : span_range(tile);
  // The first span's loads fly during the last reduction.
  pdl_wait();
  int index = spans.begin + warp_index();
  Span<C> span(tile);
  if (index < spans.end) span.load(index);
  if (passes) shrink.reduce();
  if (stages == Stages::kShrink) clear_unused_hidden(tile);
  if (stages == Stages::kExpand) load_hidden(tile);

  while (index < spans.end) {
    span.finish();
    index += kWarps;
    if (index >= spans.end) break;
    span.load(index);
  }
}

// Each tile's share of `p.blocks`, rounded down to a power of two so that nothing is divided. It
// lies between `blocks_per_tile` and `useful_blocks`, which are powers of two as well.
__device__ __forceinline__ int deal_blocks(const Params& p, int tiles) {
  const int rough = max(__clz(max(tiles, 1)) - __clz(p.blocks), 0);
  const int bits = rough - (tiles << rough > p.blocks);
  return 1 << max(min(bits, 31 - __clz(p.useful_blocks)), 31 - __clz(p.blocks_per_tile));
}

// The last block has no tile, and holds the GEMM back until x is ready. The others give memory
// something to do while the GEMM starts.
__device__ __forceinline__ void lead(const WeightRuns& w) {
  constexpr int kLines = 2;  // of each run: more only hold up this kernel's own loads
  if (blockIdx.x == gridDim.x - 1) return pdl_wait();
  const uint32_t lines = w.rows * w.runs * kLines, threads = (gridDim.x - 1) * kThreads;
#pragma unroll 1
  for (uint32_t i = blockIdx.x * kThreads + threadIdx.x; i < lines; i += threads) {
    const uint32_t row = i / kLines / w.runs, run = i / kLines % w.runs;
    prefetch_line(w.data + row * w.row_stride + min(run * w.run_k + i % kLines * 64, w.last));
  }
}

template <class C>
__global__ void __launch_bounds__(kThreads, 2) decode_kernel(const __grid_constant__ Params p) {
  __shared__ SharedState shared;
  extern __shared__ float4 dynamic_shared[];
  auto* hidden = reinterpret_cast<typename C::Hidden*>(dynamic_shared);
  float4* inbox =
      dynamic_shared + kTokens * uint32_t(p.hidden_pitch) / kRanksPerVector<typename C::T>;

  if constexpr (C::kLeads) lead(p.weight_runs);
  pdl_launch_dependents();
  // A short call cannot hide its start behind the kernel ahead, so every instruction here shows.
  const Plan plan(p);
  const int tiles = C::kFastPath ? 0 : plan.count_tiles(kSmallTile);
  const int blocks = C::kFastPath ? p.blocks_per_tile : deal_blocks(p, tiles);
  if (!C::kFastPath && blockIdx.x >= tiles * blocks) return outlast_predecessor();
  Tile record = plan.tile(kSmallTile, blockIdx.x, blocks);
  if (C::kFastPath && record.count == 0) return outlast_predecessor();
  if (!C::kFastPath && threadIdx.x == 0) shared.blocks = blocks;

  const bool shrinks = C::kFastPath || p.stages != Stages::kExpand;
  if (shrinks) {
    if (threadIdx.x == 0) {
      shared.partials_in.init(1);
      shared.hidden_in.init(1);
    }
    cluster_arrive_after_init();
  }
  record.share_tokens(p, shared.tokens);
  if (shrinks) cluster_wait();

  // Each stage waits just before its first load, so that its addresses are ready by then.
  if (p.ranks) pdl_wait();
  const Work<C> tile = {record, p, shared, hidden, Ranks(p, record.adapter)};
  shrink_and_expand(tile, inbox);
}

// The L1 holds the loads in flight. Without a preference, blocks that start beside a prefill
// kernel's would keep its split of the SM's memory, which leaves almost no L1.
template <class C>
void prefer_l1() {
  check(cudaFuncSetAttribute(decode_kernel<C>, cudaFuncAttributePreferredSharedMemoryCarveout,
                             C::kSharedPercent),
        "preferring the L1");
}

template <class C>
Kernel<Params> configure(Params& p, int64_t tiles) {
  const int64_t wanted = std::min<int64_t>(p.blocks, tiles * p.cluster);
  const int64_t blocks = (std::max(tiles * p.blocks_per_tile, wanted) + p.cluster - 1) & -p.cluster;
  p.blocks = std::min<int64_t>(p.blocks, blocks);
  p.hidden_pitch = C::hidden_pitch(p);
  for (int s = 0; s < kMaxSlices; ++s) p.spans[s] = ceil_div(p.slices[s].columns, C::kSpan);
  prefer_l1<C>();
  return {decode_kernel<C>,
          {blocks + C::kLeads * p.cluster, kThreads, C::shared_bytes(p), p.cluster, 1, p.balances}};
}

template <class T, Variant kVariant>
Kernel<Params> select(Params& p, int64_t tiles) {
  if (p.rank <= 16) return configure<Config<T, 16, kVariant>>(p, tiles);
  if (p.rank <= 32) return configure<Config<T, 32, kVariant>>(p, tiles);
  return configure<Config<T, 64, kVariant>>(p, tiles);
}

}  // namespace tilewright::lora::decode
