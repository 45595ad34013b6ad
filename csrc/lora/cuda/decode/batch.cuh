// How one warp of a shrink goes through its part of K.
#pragma once

#include "csrc/lora/cuda/decode/tile.cuh"

namespace tilewright::lora::decode {

// The run of K that this block multiplies.
template <class C>
__device__ Range k_range(const Work<C>& tile) {
  const SumOrder& order = tile.p.sum_order;
  const int length = tile.is_ordered() ? share_of(order.chains, tile.team()) * order.chain_k
                                       : round_up(share_of(tile.p.k, tile.team()), kStep);
  const int begin = min(tile.block_in_team() * length, tile.p.k);
  return {begin, min(begin + length, tile.p.k)};
}

// Each way has a chain of that run. Where the order is free, the ways of a wide group take turns
// along a long run instead, so that the block reads longer stretches of each row at a time.
template <class C>
struct Walk {
  static constexpr int kTurn = 3 * kStep, kBatch = C::kShrinkBatch * kStep;

  Range range;
  int gap = 0;  // between the way's turns

  __device__ Walk(const Work<C>& tile, int way, int ways) : range(k_range(tile)) {
    const int steps = share_of(ceil_div(range.end - range.begin, kStep), ways);
    const int chain = tile.is_ordered() ? tile.p.sum_order.chain_k : steps * kStep;
    if (C::kGroup > 16 && !C::kLeads && !tile.is_ordered() && chain > kTurn) {
      range.begin += way * kTurn, gap = (ways - 1) * kTurn;
    } else {
      range.begin += way * chain, range.end = min(range.begin + chain, range.end);
    }
  }

  // From the batch at `k` to the next.
  __device__ int jump(int k) const {
    const bool ends_turn = kBatch == kTurn || (k + kBatch - range.begin) % kTurn == 0;
    return kBatch + (ends_turn ? gap : 0);
  }
};

// The steps whose loads the warp has in flight together. Their loop is written so that all of a
// batch's loads go out before any is used: ptxas would otherwise trade that for registers.
template <class C>
class Batch {
  static constexpr int kMmas = C::kGroup / 8;

 public:
  using Accs = float[kMmas][4];

  // The first of `range`, for one group of ranks.
  __device__ Batch(const Work<C>& tile, int slice, int first_rank, Range range)
      : a_stride_(C::kVectorised ? 1 : tile.p.slices[slice].a_strides.column),
        x_stride_(C::kVectorised ? 1 : tile.p.x_strides.column) {
    const int first = range.begin + lane_part() * 8;
    left_ = range.end - first;
#pragma unroll
    for (int j = 0; j < kMmas; ++j) {
      // Ranks are dealt to the MMAs so that a lane ends up with four consecutive ones.
      const int rank = first_rank + j / 2 * 16 + lane_row() / 2 * 4 + j % 2 * 2 + lane_row() % 2;
      a_rows_[j] = tile.a_row(slice, min(rank, tile.ranks[slice] - 1)) + first * a_stride_;
    }
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      x_rows_[j] = tile.x_row(8 * j + lane_row()) + first * x_stride_;
    }
  }

  // Asks the L2 for it. The lanes of a row take a step each.
  __device__ void prefetch() const {
    const int ahead = lane_part() * (kStep - 8);
    if (lane_part() < C::kShrinkBatch && ahead < left_) prefetch_rows(ahead);
  }

  // And for what follows it, as far as `kMaxAhead`. The lanes of a row take a line each.
  __device__ void prefetch_chain() const {
    constexpr int kLine = 64, kMaxAhead = 1024;
    const int first = C::kShrinkBatch * kStep + lane_part() * (kLine - 8);
#pragma unroll 1
    for (int ahead = first; ahead < min(left_, kMaxAhead); ahead += 4 * kLine) prefetch_rows(ahead);
  }

  __device__ void load() {
#pragma unroll
    for (int i = 0; i < C::kShrinkBatch; ++i) {
#pragma unroll
      for (int j = 0; j < kMmas; ++j)
        a_[i][j] = load_part<C, 8>(a_rows_[j], a_stride_, i * kStep, left_);
#pragma unroll
      for (int j = 0; j < 2; ++j)
        x_[i][j] = load_part<C, 8, Reuse::kByBlock>(x_rows_[j], x_stride_, i * kStep, left_);
    }
  }

  __device__ void add_to(Accs& acc) const {
#pragma unroll
    for (int i = 0; i < C::kShrinkBatch; ++i) {
#pragma unroll
      for (int pair = 0; pair < 4; pair += 2) {
#pragma unroll
        for (int j = 0; j < kMmas; ++j) {
          mma<typename C::T>(acc[j], x_[i][0].pairs + pair, x_[i][1].pairs + pair,
                             a_[i][j].pairs + pair);
        }
      }
    }
  }

  __device__ void advance(int values) {
    left_ -= values;
#pragma unroll
    for (int j = 0; j < kMmas; ++j) a_rows_[j] += values * a_stride_;
#pragma unroll
    for (int j = 0; j < 2; ++j) x_rows_[j] += values * x_stride_;
  }

 private:
  __device__ void prefetch_rows(int ahead) const {
#pragma unroll
    for (const uint16_t* row : a_rows_) prefetch_line(row + ahead);
#pragma unroll
    for (const uint16_t* row : x_rows_) prefetch_line(row + ahead);
  }

  const int64_t a_stride_, x_stride_;
  const uint16_t *a_rows_[kMmas], *x_rows_[2];
  int left_;  // values from the lane's first to the end of the range
  Packed<8> a_[C::kShrinkBatch][kMmas], x_[C::kShrinkBatch][2];
};

}  // namespace tilewright::lora::decode
