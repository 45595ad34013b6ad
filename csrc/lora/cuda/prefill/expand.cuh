// y += hidden B^T for a tile of up to 128 tokens.
//
// The columns of all slices are cut into spans of 128, and a block takes a short run of them. It
// copies a span of y and B into shared memory, multiplies, adds in place and writes y back in whole
// lines. Nothing is double-buffered: two or three blocks share an SM, and cover each other's waits.
// The grid is capped, so that tiles which do not exist cost little, and a block may take several
// turns.
#pragma once

#include "csrc/common/cuda/ptx/pdl.cuh"
#include "csrc/lora/cuda/prefill/bf16_operands.cuh"
#include "csrc/lora/cuda/prefill/tf32_operands.cuh"

namespace tilewright::lora::prefill {

// `Operands` holds `hidden` and B, in the first `kSharedRows` of shared memory, and multiplies
// them.
template <class Operands>
class Expand {
  using T = typename Operands::T;

 public:
  static constexpr int kBlocksPerSm = Operands::kBlocksPerSm;
  static constexpr int kSharedBytes =
      (Operands::kSharedRows + 2 * kTokens) * SmemTile::kRowBytes + SmemTile::kAlignment;

  __device__ Expand(const Params& p, const Tile& tile, const int* tokens)
      : p_(p), tile_(tile), tokens_(tokens) {}

  __device__ void run(const Ranks& ranks) {
    const int first = tile_.block * p_.spans_per_block;
#pragma unroll 1
    for (int span = first; span < first + p_.spans_per_block && locate(span); ++span) {
      const int rank = ranks[slice_];
      if (rank == 0 && p_.accumulate) continue;
      const bool whole = rank <= SmemTile::kColumns;
      load_y();
#pragma unroll 1
      for (int half = 0; half < 2; ++half) {
        if (rank > 0 && (half == 0 || !whole)) load_operands(0, rank, half);
        Accumulator<64> acc;
        start_from_y(acc, half);
#pragma unroll 1
        for (int first_rank = 0; first_rank < rank; first_rank += SmemTile::kColumns) {
          if (first_rank > 0) load_operands(first_rank, rank, half);
          operands_.multiply(acc, tile_, half, min(rank - first_rank, SmemTile::kColumns));
        }
        replace_y(acc, half);
      }
      store_y();
    }
  }

 private:
  __device__ static uint32_t y_vector(int row, int index) {
    return smem_base().below(Operands::kSharedRows + index / 8 * kTokens).vector(row, index % 8);
  }

  __device__ const Slice& slice() const { return p_.slices[slice_]; }

  // False past the last span.
  __device__ bool locate(int span) {
    column_ = span * kSpan;
#pragma unroll 1
    for (slice_ = 0; slice_ < p_.slice_count; ++slice_) {
      if (column_ < slice().columns) return true;
      column_ -= round_up(slice().columns, kSpan);
    }
    return false;
  }

  // A warp moves its own 16 rows of y, two at a time, so they need no barrier between warps.
  template <class Move>
  __device__ void for_each_y_vector(Move move) const {
    const int index = unhoisted(threadIdx.x) & 15, column = column_ + index * 8;
    if (column >= slice().columns) return;
    uint16_t* const y = p_.y + slice().y_offset + column;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int row = warp_index() * 16 + 2 * i + threadIdx.x / 16 % 2;
      if (row < tile_.count) move(y + tokens_[row] * p_.y_strides.row, y_vector(row, index));
    }
  }

  __device__ void load_y() const {
    const int bytes = p_.accumulate ? 16 : 0;
    for_each_y_vector([&](uint16_t* y, uint32_t shared) { cp_async(shared, y, bytes); });
    cp_async_commit();
  }

  __device__ void store_y() const {
    for_each_y_vector([](uint16_t* y, uint32_t shared) { store_vector(y, load_shared(shared)); });
    __syncwarp();
  }

  // Whatever lies past the true rank arrives as zeros.
  __device__ void load_b(int first_rank, int ranks, int first_row, int rows) const {
    const uint16_t* b = b_row(p_, tile_.adapter, slice_, column_ + first_row) + first_rank;
    rows = min(rows, slice().columns - column_ - first_row);
    for_each_vector<Operands>(rows, ranks, [&](int row, int index, int rank, int count) {
      cp_async(Operands::b_vector(first_row, row, index), b + row * slice().b_strides.row + rank,
               2 * count);
    });
  }

  // Operands that hold the `whole` rank serve both halves of the span, and `hidden` later spans
  // too.
  __device__ void load_operands(int first_rank, int rank, int half) {
    const int ranks = min(rank - first_rank, SmemTile::kColumns);
    const bool whole = first_rank == 0 && ranks == rank;
    __syncthreads();  // the last MMA has read its operands
    load_b(first_rank, ranks, 64 * half, whole ? kSpan : 64);
    pdl_wait();
    const bool new_hidden = !whole || slice_ != hidden_slice_;
    if (new_hidden) operands_.load_hidden(p_, tile_, tokens_, slice_, first_rank, ranks);
    hidden_slice_ = slice_;
    cp_async_commit();
    cp_async_wait<0>();
    operands_.publish(new_hidden);
    __syncthreads();
  }

  // The row that this lane names, of the warp's 16 x 16 block `block` of a half of y.
  __device__ static uint32_t y_block(int half, int block) {
    const auto thread = Operands::kUnhoistsY ? unhoisted(threadIdx.x) : threadIdx.x;
    return y_vector(warp_index() * 16 + thread % 16, 8 * half + 2 * block + thread / 16 % 2);
  }

  __device__ static void start_from_y(Accumulator<64>& acc, int half) {
    cp_async_wait<0>();
    __syncwarp();
#pragma unroll
    for (int block = 0; block < 4; ++block) {
      const Fragment y = ldmatrix(y_block(half, block));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 two = unpack<T>(y.pairs[i]);
        acc.pair(block, i)[0] = two.x, acc.pair(block, i)[1] = two.y;
      }
    }
  }

  __device__ static void replace_y(const Accumulator<64>& acc, int half) {
#pragma unroll
    for (int block = 0; block < 4; ++block) stmatrix(y_block(half, block), rounded<T>(acc, block));
    __syncwarp();
  }

  const Params& p_;
  const Tile& tile_;
  const int* const tokens_;
  int slice_, column_;
  Operands operands_;
  int hidden_slice_ = -1;  // the slice whose intermediate they hold
};

template <class E>
__global__ void __launch_bounds__(kThreads, E::kBlocksPerSm)
    expand_kernel(const __grid_constant__ Params p) {
  __shared__ int tokens[kTokens];
  const uint32_t turns = Plan(p).count_tiles(kLargeTile) * p.blocks_per_tile;
  uint32_t turn = blockIdx.x;
#pragma unroll 1
  do {
    Tile tile = Plan(p).tile(kLargeTile, turn, p.blocks_per_tile);
    // With no work, the kernel holds its successor back until the decode kernel ahead has ended.
    // Otherwise that successor's blocks would crowd onto the first SMs to come free.
    if (turn >= turns) break;
    pdl_launch_dependents();
    __syncthreads();  // the last turn has read its tokens
    tile.share_tokens(p, tokens);
    // After its own shrink, everything but the intermediate is ready at the start.
    if (p.stages == Stages::kExpand) pdl_wait();
    E(p, tile, tokens).run(Ranks(p, tile.adapter));
    turn += gridDim.x;
  } while (turn < turns);
  outlast_predecessor();
}

template <class Operands>
Kernel<Params> configure_expand(int64_t blocks) {
  using E = Expand<Operands>;
  return {expand_kernel<E>, {blocks, kThreads, E::kSharedBytes}};
}

template <class T>
Kernel<Params> select_expand(Params& p, int64_t tiles) {
  int spans = 0;
  for (const Slice& slice : p.slices) spans += ceil_div(slice.columns, kSpan);
  p.blocks_per_tile = std::max(ceil_div(spans, p.spans_per_block), 1);
  const int64_t turns = tiles * p.blocks_per_tile;
  if (turns > INT32_MAX) throw DoesNotFit("it needs more blocks than a grid holds");
  const int64_t blocks = std::min<int64_t>(turns, p.blocks);
  if constexpr (kExpandsInTf32<T>) {
    if (p.rank <= 16) return configure_expand<Tf32Operands<16>>(blocks);
    if (p.rank <= 32) return configure_expand<Tf32Operands<32>>(blocks);
    return configure_expand<Tf32Operands<64>>(blocks);
  } else {
    if (p.sum_order.chains && p.rank > 16) return configure_expand<Bf16Operands<true>>(blocks);
    return configure_expand<Bf16Operands<false>>(blocks);
  }
}

}  // namespace tilewright::lora::prefill
