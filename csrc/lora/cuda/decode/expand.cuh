// y += hidden B^T for one tile.
//
// The columns of all slices are cut into spans. Each of the tile's blocks takes a run of them, and
// its warps take turns. B and y go straight to registers: columns are dealt to the products so that
// a lane ends up with eight consecutive ones, which is a 16-byte vector of y.
#pragma once

#include "csrc/lora/cuda/decode/tile.cuh"

namespace tilewright::lora::decode {

// A slice of rank 0 has nothing to add, so it has spans only when it is to be overwritten.
template <class C>
__device__ int count_spans(const Work<C>& tile, int slice) {
  const bool needed = tile.ranks[slice] > 0 || !tile.p.accumulate;
  return needed ? ceil_div(tile.p.slices[slice].columns, C::kSpan) : 0;
}

template <class C>
__device__ Range span_range(const Work<C>& tile) {
  int spans = 0;
#pragma unroll
  for (int s = 0; s < kMaxSlices; ++s) spans += count_spans(tile, s);
  const int length = ceil_div(spans, tile.p.blocks_per_tile);
  return {tile.block * length, min((tile.block + 1) * length, spans)};
}

// One warp's span: `load` starts its reads, and `finish` multiplies and writes.
template <class C>
class Span {
  using T = typename C::T;
  static constexpr int kVector = C::kGroup / 4;
  static constexpr int kGroups = C::kRankStep / C::kGroup;
  using Weights = Packed<kVector>[kGroups][4];
  using Sums = float[4][4];

 public:
  __device__ explicit Span(const Work<C>& tile) : tile_(tile) {}

  __device__ void load(int index) {
    slice_ = 0;
#pragma unroll
    for (int s = 0; s < kMaxSlices - 1; ++s) {
      const int spans = count_spans(tile_, s);
      if (slice_ == s && index >= spans) ++slice_, index -= spans;
    }
    column_ = index * C::kSpan;

    const Params& p = tile_.p;
    const int end = p.accumulate ? slice().columns : 0;
#pragma unroll
    for (int i = 0; i < C::kExpandBatch; ++i) {
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        y_[i][j] = load_part<C, 8>(y_row(j), p.y_strides.column, y_column(i), end);
      }
      load_weights(b_[i], i, 0);
    }
  }

  __device__ void finish() {
#pragma unroll
    for (int i = 0; i < C::kExpandBatch; ++i) {
      Sums sums;
      start_from_y(sums, i);
      multiply(sums, b_[i], 0);
      if constexpr (C::kRankStep == 64) {
#pragma unroll 1
        for (int rank = C::kRankStep; rank < tile_.ranks[slice_]; rank += C::kRankStep) {
          load_weights(b_[i], i, rank);
          multiply(sums, b_[i], rank);
        }
      }
      store(sums, i);
    }
  }

 private:
  __device__ const Slice& slice() const { return tile_.p.slices[slice_]; }
  __device__ int y_column(int step) const { return column_ + step * kStep + lane_part() * 8; }
  __device__ uint16_t* y_row(int j) const {
    return tile_.y_row(j * 8 + lane_row()) + slice().y_offset;
  }

  __device__ void load_weights(Weights& b, int step, int first_rank) const {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const int column = column_ + step * kStep + lane_row() / 2 * 8 + j * 2 + lane_row() % 2;
      const uint16_t* row = tile_.b_row(slice_, min(column, slice().columns - 1));
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        const int rank = first_rank + group * C::kGroup + lane_part() * kVector;
        b[group][j] =
            load_part<C, kVector>(row, slice().b_strides.column, rank, tile_.ranks[slice_]);
      }
    }
  }

  // A vector that straddles the true rank may end in NaNs, which zeros in `hidden` would not cancel.
  __device__ static void keep_first(int count, Packed<kVector> (&vectors)[4]) {
#pragma unroll
    for (int pair = 0; pair < kVector / 2; ++pair) {
      const uint32_t mask = count > 2 * pair + 1 ? ~0u : count > 2 * pair ? 0xffffu : 0u;
#pragma unroll
      for (auto& vector : vectors) vector.pairs[pair] &= mask;
    }
  }

  __device__ void start_from_y(Sums& sums, int step) const {
#pragma unroll
    for (int j = 0; j < 2; ++j) {
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        const float2 y = unpack<T>(y_[step][j].pairs[pair]);
        sums[pair][2 * j] = y.x;
        sums[pair][2 * j + 1] = y.y;
      }
    }
  }

  __device__ void multiply(Sums& sums, Weights& b, int first_rank) const {
    const int true_rank = tile_.ranks[slice_];
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      if (first_rank + group * C::kGroup >= true_rank) break;
      const int rank = first_rank + group * C::kGroup + lane_part() * kVector;
      if (true_rank % kVector) keep_first(true_rank - rank, b[group]);
      using Vector = Packed<kVector>;
      const Vector upper = *reinterpret_cast<Vector*>(tile_.hidden_at(lane_row(), slice_, rank));
      const Vector lower = *reinterpret_cast<Vector*>(tile_.hidden_at(lane_row() + 8, slice_, rank));
#pragma unroll
      for (int pair = 0; pair < kVector / 2; pair += 2) {
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          mma<T>(sums[j], upper.pairs + pair, lower.pairs + pair, b[group][j].pairs + pair);
        }
      }
    }
  }

  __device__ void store(const Sums& sums, int step) const {
    const int column = y_column(step), left = slice().columns - column;
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      Packed<8> y;
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        y.pairs[pair] = pack<T>(sums[pair][2 * j], sums[pair][2 * j + 1]);
      }
      if (j * 8 + lane_row() >= tile_.count || left <= 0) continue;
      if constexpr (C::kVectorised) {
        store_vector(y_row(j) + column, y);
      } else {
        const int64_t stride = tile_.p.y_strides.column;
        store_strided(y_row(j) + column * stride, stride, left, y);
      }
    }
  }

  const Work<C>& tile_;
  int slice_, column_;
  Packed<8> y_[C::kExpandBatch][2];
  Weights b_[C::kExpandBatch];
};

}  // namespace tilewright::lora::decode
