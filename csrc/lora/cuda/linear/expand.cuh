// For many tokens: the expand as the tail of the GEMM's tiles, so that y is written once and never
// read.
//
// Tokens stay in their own order. A step is up to 64 ranks of one adapter and slice: `hidden` in
// the place of a, and B in that of b. The tensor cores multiply them for all rows, and only that
// adapter's rows add the product. Zeros in the other rows of `hidden` would cancel no NaN in B.
//
// A step takes about as long as two of K, so a plan that scatters its adapters over the tokens gets
// none, and a separate expand.
#pragma once

#include "csrc/common/cuda/gemm/persistent/tile.cuh"
#include "csrc/lora/cuda/linear/problem.h"
#include "csrc/lora/cuda/operands.cuh"

namespace tilewright::lora::linear {

constexpr int kRowWords = 4;  // of 32 rows each

// What the loader tells the consumers with a step.
struct StepHeader {
  uint32_t rows[kRowWords];  // a bit for each of the tile's that takes it
  uint32_t outside;          // a bit for each 8 columns that lie in another slice
  int ranks;                 // that are true
  int is_last;

  __device__ static StepHeader& of(int stage) {
    __shared__ StepHeader headers[gemm::persistent::kMaxStages];
    return headers[stage];
  }
};

class ExpandLoader {
 public:
  static constexpr int kArrivals = gemm::NoTail::kArrivals;

  __device__ ExpandLoader(const ExpandProblem& p, const gemm::TailTile& tile) : p_(p), tile_(tile) {
    const Plan plan(p.lora);
    const bool is_fused = plan.spread() < p.unfused_spread;
    const auto adapter_in = [&](const gemm::Region& region, int word) {
      const int row = 32 * word + lane_index();
      const int adapter = row < region.rows ? plan.adapter_of(region.row + row) : -1;
      return is_fused ? adapter : -1;
    };
    unrolled<kRowWords>([&](int word) { ids_[word] = adapter_in(tile.own, word); });
    uint64_t seen = 0;
#pragma unroll 2
    for (int word = 0; 32 * word < tile.shared.rows; ++word) {
      if (const int adapter = adapter_in(tile.shared, word); adapter >= 0)
        seen |= uint64_t{1} << adapter;
    }
    adapters_ = uint64_t{__reduce_or_sync(kAllLanes, uint32_t(seen >> 32))} << 32 |
                __reduce_or_sync(kAllLanes, uint32_t(seen));
  }

  // With no adapter, there is still a step for each slice, which no row takes.
  template <class Acquire>
  __device__ __forceinline__ void load(Acquire acquire) const {
    const int last_slice = slice_of(tile_.shared.column + tile_.shared.columns - 1);
#pragma unroll 1
    for (int slice = slice_of(tile_.shared.column); slice <= last_slice; ++slice) {
      uint64_t left = adapters_;
#pragma unroll 1
      do {
        const int adapter = max(__ffsll(left) - 1, 0);
        const int rank = true_rank(p_.lora, adapter, slice);
        left &= left - 1;
        int first = 0;
#pragma unroll 1
        do {
          const bool is_last = !left && slice == last_slice && first + SmemTile::kColumns >= rank;
          load_step(acquire(), adapter, slice, first, min(rank - first, +SmemTile::kColumns),
                    is_last);
        } while ((first += SmemTile::kColumns) < rank);
      } while (left);
    }
  }

 private:
  __device__ int slice_of(int column) const {
    int slice = 0;
#pragma unroll
    for (int s = 1; s < kMaxSlices; ++s)
      slice += s < p_.lora.slice_count && p_.lora.slices[s].y_offset <= column;
    return slice;
  }

  __device__ __forceinline__ void load_step(const gemm::TailStage& stage, int adapter, int slice,
                                            int first_rank, int ranks, bool is_last) const {
    const gemm::Region& own = tile_.own;
    const int column = own.column - p_.lora.slices[slice].y_offset;
    const bool meets = ranks > 0 && -own.columns < column && column < p_.lora.slices[slice].columns;
    const int lanes_column = column + 8 * lane_index();
    const bool is_outside = 8 * lane_index() < own.columns &&
                            (lanes_column < 0 || lanes_column >= p_.lora.slices[slice].columns);
    StepHeader header = {{}, __ballot_sync(kAllLanes, is_outside), 0, is_last};
    unrolled<kRowWords>([&](int word) {
      header.rows[word] = __ballot_sync(kAllLanes, meets && ids_[word] == adapter);
      if (header.rows[word]) header.ranks = ranks;
    });
    if (!elect_one()) return;
    StepHeader::of(stage.index) = header;
    if (!header.ranks) return stage.full.arrive(kArrivals);
    stage.full.arrive_and_expect_tx<kArrivals>((own.rows + own.columns) * p_.box_ranks *
                                               sizeof(bf16));
    tma_load(stage.smem, p_.hidden_map, Coord3{slice, own.row, first_rank}, stage.full);
    tma_load(stage.smem.below(own.rows), p_.b_maps[slice], Coord3{adapter, column, first_rank},
             stage.full);
  }

  const ExpandProblem& p_;
  const gemm::TailTile tile_;
  int ids_[kRowWords];  // of the tile's own rows
  uint64_t adapters_;   // a bit for each among the shared rows
};

class Expand {
 public:
  using Problem = ExpandProblem;
  using Loader = ExpandLoader;
  static constexpr int kArrivals = Loader::kArrivals;
  static constexpr bool kRunsBeside = false;
  static constexpr int kReservedBytes = 1024;  // for the headers

  // An MMA may be up to 56 columns wider than the tile, and read so far into the store buffers.
  __device__ __forceinline__ static bool add(const Problem& p, Accumulator<256>& acc,
                                             const gemm::TailStep& step) {
    const StepHeader& header = StepHeader::of(step.index);
    const uint32_t upper = uniform(header.rows[2 * step.m_block]),
                   lower = uniform(header.rows[2 * step.m_block + 1]);
    const uint32_t outside = uniform(header.outside);
    const int ranks = uniform(header.ranks);
    const SmemTile hidden = step.smem.below(64 * step.m_block), b = step.smem.below(p.tile_m);
    if (ranks % 16) clear_false_ranks(b, p.tile_n, ranks, step.consumers);

    if ((upper & lower) == kAllLanes && !outside && p.tile_n >= 200) {
      multiply(acc, hidden, b, ranks);
    } else if (upper | lower) {
      const int warp = warp_index() % 4;
      const uint32_t own = (warp < 2 ? upper : lower) >> (warp % 2 * 16 + lane_row());
      unrolled<4>([&](int part) {
        if (64 * part >= p.tile_n) return;
        Accumulator<64> product = {};
        multiply(product, hidden, b.below(64 * part), ranks);
        if (outside) clear_columns(product, outside >> 8 * part);
        unrolled<32>([&](int i) {
          if (own >> i / 2 % 2 * 8 & 1) acc[32 * part + i] += product[i];
        });
      });
    }
    return uniform(header.is_last);
  }

 private:
  // B has zeros there, but they cancel no NaN in `hidden`.
  __device__ __forceinline__ static void clear_columns(Accumulator<64>& product, uint32_t octets) {
    unrolled<32>([&](int i) { product[i] = octets >> i / 4 & 1 ? 0 : product[i]; });
    product.fence_operand();  // which keeps this out of the usual path
  }

  // From the true rank to the end of its MMA. All consumers take part.
  __device__ __forceinline__ static void clear_false_ranks(SmemTile b, int rows, int ranks,
                                                           int consumers) {
#pragma unroll 1
    for (int i = threadIdx.x - kWarpgroupSize; i < 2 * rows; i += consumers * kWarpgroupSize) {
      const int vector = ranks / 16 * 2 + i % 2;
      Packed<8> values = load_shared(b.vector(i / 2, vector));
      keep_first(values, ranks - 8 * vector);
      store_shared(b.vector(i / 2, vector), values);
    }
    fence_async_proxy();
    named_barrier_sync(gemm::persistent::kTailConsumers, consumers * kWarpgroupSize);
  }

  template <int kColumns>
  __device__ __forceinline__ static void multiply(Accumulator<kColumns>& acc, SmemTile hidden,
                                                  SmemTile b, int ranks) {
    acc.fence_operand();
    warpgroup_arrive();
    int k = 0;
#pragma unroll 1
    do {
      wgmma<bf16>(acc, columns_of(hidden, k), columns_of(b, k));
    } while (16 * ++k < ranks);
    warpgroup_commit_batch();
    warpgroup_wait();
    acc.fence_operand();
  }
};

}  // namespace tilewright::lora::linear
