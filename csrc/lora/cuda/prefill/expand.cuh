// y += hidden B^T for a tile of up to 128 tokens.
//
// The columns of all slices are cut into spans of 128, and a block takes a short run of them. It
// copies a span of y and B into shared memory, multiplies, adds in place and writes y back in whole
// lines. Nothing is double-buffered: three blocks share an SM, and cover each other's waits. The
// grid is capped, so that tiles which do not exist cost little, and a block may take several turns.
#pragma once

#include "csrc/lora/cuda/prefill/tile.cuh"

namespace tilewright::lora::prefill {

constexpr int kSpan = 128;

// `kArranged` gives each product the ranks that it has in decode, where they go in groups of 32.
template <class T, bool kArranged>
class Expand {
 public:
  static constexpr int kSharedBytes = (3 * kTokens + kSpan) * Panel::kRowBytes + Panel::kAlignment;

  __device__ Expand(const Params& p, const Tile& tile, const int* tokens)
      : p_(p), tile_(tile), tokens_(tokens) {}

  __device__ void run(const Ranks& ranks) {
    const int first = tile_.block * p_.spans_per_block;
#pragma unroll 1
    for (int span = first; span < first + p_.spans_per_block && locate(span); ++span) {
      const int rank = ranks[slice_];
      if (rank == 0 && p_.accumulate) continue;
      const bool whole = rank <= Panel::kColumns;
      load_y();
#pragma unroll 1
      for (int half = 0; half < 2; ++half) {
        if (rank > 0 && (half == 0 || !whole)) load_operands(0, rank, half);
        Accumulator<64> sum;
        start_from_y(sum, half);
#pragma unroll 1
        for (int first_rank = 0; first_rank < rank; first_rank += Panel::kColumns) {
          if (first_rank > 0) load_operands(first_rank, rank, half);
          multiply(sum, half, min(rank - first_rank, Panel::kColumns));
        }
        replace_y(sum, half);
      }
      store_y();
    }
  }

 private:
  __device__ static Panel hidden_panel() { return first_panel(); }
  __device__ static Panel b_panel() { return first_panel().below(kTokens); }
  __device__ static uint32_t y_vector(int row, int index) {
    return first_panel().below(kTokens + kSpan + index / 8 * kTokens).vector(row, index % 8);
  }

  __device__ static int padded(int ranks) { return kArranged ? round_up(ranks, 32) : ranks; }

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
    const int index = threadIdx.x % 16, column = column_ + index * 8;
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
    for_each_y_vector([&](uint16_t* y, uint32_t shared) { copy_async(shared, y, bytes); });
    commit_copies();
  }

  __device__ void store_y() const {
    for_each_y_vector([](uint16_t* y, uint32_t shared) { store_vector(y, load_shared(shared)); });
    __syncwarp();
  }

  // Calls `load(row, vector, first rank, ranks)` for the vectors of `rows` rows that `ranks` need.
  template <class Load>
  __device__ static void for_each_vector(int rows, int ranks, Load load) {
    const int bits = ranks > 32           ? 3
                     : padded(ranks) > 16 ? 2
                                          : 1,
              index = threadIdx.x & ((1 << bits) - 1);
    const int count = min(max(ranks - 8 * index, 0), 8);
#pragma unroll 1
    for (int row = threadIdx.x >> bits; row < rows; row += kThreads >> bits) {
      load(row, index, count ? 8 * index : 0, count);
    }
  }

  // Whatever lies past the true rank arrives as zeros.
  __device__ void load_b(int first_rank, int ranks, int first_row, int rows) const {
    const uint16_t* b = b_row(p_, tile_.adapter, slice_, column_ + first_row) + first_rank;
    const Panel panel = b_panel().below(first_row);
    rows = min(rows, slice().columns - column_ - first_row);
    for_each_vector(rows, ranks, [&](int row, int index, int rank, int count) {
      copy_async(panel.vector(row, index), b + row * slice().b_strides.row + rank, 2 * count);
    });
  }

  __device__ void load_hidden(int first_rank, int ranks) const {
    for_each_vector(tile_.count, ranks, [&](int row, int index, int rank, int count) {
      const uint32_t target = hidden_panel().vector(row, index);
      const int64_t offset = hidden_offset(p_, tokens_[row], slice_, first_rank + rank);
      if (p_.hidden_in_vectors) {
        copy_async(target, static_cast<const uint16_t*>(p_.hidden) + offset, 2 * count);
      } else {
        store_shared(target, read_hidden<T>(p_, offset, count));
      }
    });
  }

  // Operands that hold the `whole` rank serve both halves of the span, and `hidden` later spans
  // too.
  __device__ void load_operands(int first_rank, int rank, int half) {
    const int ranks = min(rank - first_rank, Panel::kColumns);
    const bool whole = first_rank == 0 && ranks == rank;
    __syncthreads();  // the last product has read its operands
    load_b(first_rank, ranks, 64 * half, whole ? kSpan : 64);
    wait_for_predecessor();
    const bool new_hidden = !whole || slice_ != hidden_slice_;
    if (new_hidden) load_hidden(first_rank, ranks);
    hidden_slice_ = slice_;
    commit_copies();
    await_copies<0>();
    if constexpr (kArranged) {
      __syncthreads();
      arrange_as_in_decode<32>(new_hidden ? hidden_panel() : b_panel(),
                               new_hidden ? kTokens + kSpan : kSpan);
    }
    fence_async_proxy();
    __syncthreads();
  }

  __device__ static void multiply(Accumulator<64>& sum, int half, int ranks) {
    const Panel hidden = hidden_panel().below(warpgroup_index() * 64),
                b = b_panel().below(64 * half);
#pragma unroll 1
    for (int k = 0; k * 16 < padded(ranks); ++k) {
      sum.pin();
      begin_products();
      wgmma<T>(sum, columns_of(hidden, k), columns_of(b, k));
      commit_products();
      await_products();
      sum.pin();
    }
  }

  // The row that this lane names, of the warp's 16 x 16 block `block` of a half of y.
  __device__ static uint32_t y_block(int half, int block) {
    return y_vector(warp_index() * 16 + threadIdx.x % 16,
                    8 * half + 2 * block + threadIdx.x / 16 % 2);
  }

  __device__ static void start_from_y(Accumulator<64>& sum, int half) {
    await_copies<0>();
    __syncwarp();
#pragma unroll
    for (int block = 0; block < 4; ++block) {
      const Fragment y = load_matrices(y_block(half, block));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 two = unpack<T>(y.pairs[i]);
        sum.pair(block, i)[0] = two.x, sum.pair(block, i)[1] = two.y;
      }
    }
  }

  __device__ static void replace_y(const Accumulator<64>& sum, int half) {
#pragma unroll
    for (int block = 0; block < 4; ++block)
      store_matrices(y_block(half, block), rounded<T>(sum, block));
    __syncwarp();
  }

  const Params& p_;
  const Tile& tile_;
  const int* const tokens_;
  int slice_, column_;
  int hidden_slice_ = -1;  // the slice whose intermediate is in shared memory
};

template <class E>
__global__ void __launch_bounds__(kThreads, 3) expand_kernel(const __grid_constant__ Params p) {
  __shared__ int tokens[kTokens];
  const uint32_t turns = Plan(p).count_tiles(kLargeTile) * p.blocks_per_tile;
  uint32_t turn = blockIdx.x;
#pragma unroll 1
  do {
    Tile tile = Plan(p).tile(kLargeTile, turn, p.blocks_per_tile);
    // With no work, the kernel holds its successor back until the decode kernel ahead has ended.
    // Otherwise that successor's blocks would crowd onto the first SMs to come free.
    if (turn >= turns) break;
    release_successor();
    __syncthreads();  // the last turn has read its tokens
    tile.share_tokens(p, tokens);
    // After its own shrink, everything but the intermediate is ready at the start.
    if (p.stages == Stages::kExpand) wait_for_predecessor();
    E(p, tile, tokens).run(Ranks(p, tile.adapter));
    turn += gridDim.x;
  } while (turn < turns);
  outlast_predecessor();
}

template <class T>
Kernel<Params> select_expand(Params& p, int64_t tiles, int device) {
  int spans = 0;
  for (const Slice& slice : p.slices) spans += ceil_div(slice.columns, kSpan);
  p.blocks_per_tile = std::max(ceil_div(spans, p.spans_per_block), 1);
  const int64_t turns = tiles * p.blocks_per_tile;
  if (turns > INT32_MAX) throw std::length_error("tilewright: the grid is too large");
  const bool arranged = p.sum_order.chains && p.rank > 16;
  return {arranged ? expand_kernel<Expand<T, true>> : expand_kernel<Expand<T, false>>,
          {std::min<int64_t>(turns, p.blocks), kThreads, Expand<T, false>::kSharedBytes},
          device};
}

}  // namespace tilewright::lora::prefill
