// y += hidden B^T for one tile.
//
// The columns of all slices are cut into spans. Each of the tile's blocks takes a run of them, and
// its warps take turns. B and y go straight to registers: columns are dealt to the MMAs so that a
// lane ends up with eight consecutive ones, which is a 16-byte vector of y.
#pragma once

#include "csrc/lora/cuda/decode/tile.cuh"

namespace tilewright::lora::decode {

// A slice of rank 0 has nothing to add, so it has spans only when it is to be overwritten.
template <class C>
__device__ int count_spans(const Work<C>& tile, int slice) {
  const bool needed = tile.ranks[slice] > 0 || !tile.accumulates();
  return needed ? tile.p.spans[slice] : 0;
}

template <class C>
__device__ Range span_range(const Work<C>& tile) {
  int spans = 0;
#pragma unroll
  for (int s = 0; s < kMaxSlices; ++s) spans += count_spans(tile, s);
  const int length = share_of(spans, tile.blocks());
  return {tile.block * length, min((tile.block + 1) * length, spans)};
}

// One warp's span: `load` starts its reads, and `finish` multiplies and writes.
template <class C>
class Span {
  using T = typename C::T;
  static constexpr int kVector = C::kGroup / 4;
  static constexpr int kGroups = C::kRankStep / C::kGroup;
  // With no registers for its addresses between `load` and `finish`, it works them out again.
  static constexpr bool kIsCrowded = kExpandsInTf32<T> && C::kRankStep == 64 && !C::kFastPath;
  using Vector = Packed<kVector>;
  using Weights = Vector[kGroups][4];
  using Accs = float[4][4];

 public:
  __device__ explicit Span(const Work<C>& tile) : tile_(tile) {}

  __device__ void load(int index) {
    aim(index);
    const int end = tile_.accumulates() ? left_ - lane_part() * 8 : 0;
#pragma unroll
    for (int i = 0; i < C::kExpandBatch; ++i) {
      load_weights(b_[i], i, 0);
#pragma unroll
      for (int j = 0; j < 2; ++j)
        y_[i][j] = load_part<C, 8>(y_rows_[j], y_stride(), i * kStep, end);
    }
  }

  __device__ void finish() {
    const int true_rank = tile_.ranks[slice_];
    if (true_rank % kVector) {
#pragma unroll
      for (Weights& b : b_) keep_true_ranks(b, 0);
    }
#pragma unroll
    for (int i = 0; i < C::kExpandBatch; ++i) {
      Accs acc;
      start_from_y(acc, i);
      multiply(acc, b_[i], 0);
      if constexpr (C::kRankStep == 64 && !C::kFastPath) {
#pragma unroll 1
        for (int rank = C::kRankStep; rank < true_rank; rank += C::kRankStep) {
          if constexpr (kIsCrowded) b_row_ = b_row(column());
          load_weights(b_[i], i, rank);
          keep_true_ranks(b_[i], rank);
          multiply(acc, b_[i], rank);
        }
      }
      store(acc, i);
      if constexpr (kExpandsInTf32<T>) __syncwarp();  // or ptxas interleaves the steps, and spills
    }
  }

 private:
  // The lane's first row of B in a step. Its other three follow at every second row.
  __device__ static int b_column() { return lane_row() / 2 * 8 + lane_row() % 2; }
  __device__ static int rank_of(int first_rank, int group) {
    return first_rank + group * C::kGroup + lane_part() * kVector;
  }
  __device__ int64_t y_stride() const { return C::kVectorised ? 1 : tile_.p.y_strides.column; }

  __device__ void aim(int index) {
    slice_ = 0;
#pragma unroll
    for (int s = 0; s < kMaxSlices - 1; ++s) {
      const int spans = count_spans(tile_, s);
      if (slice_ == s && index >= spans) ++slice_, index -= spans;
    }
    const int column = index * C::kSpan;
    left_ = tile_.p.slices[slice_].columns - column;
    b_row_ = b_row(column);
#pragma unroll
    for (int j = 0; j < 2; ++j) y_rows_[j] = y_row(j, column);
  }

  // The span's first.
  __device__ int column() const { return tile_.p.slices[slice_].columns - unhoisted(left_); }
  __device__ const uint16_t* b_row(int column) const {
    return tile_.b_row(slice_, column + b_column());
  }
  __device__ uint16_t* y_row(int j, int column) const {
    const int64_t offset =
        tile_.p.slices[slice_].y_offset + (column + lane_part() * 8) * y_stride();
    return tile_.y_row(j * 8 + lane_row()) + offset;
  }

  __device__ void load_weights(Weights& b, int step, int first_rank) const {
    const Strides& strides = tile_.p.slices[slice_].b_strides;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const int row = step * kStep + 2 * j;
      const bool exists = (C::kVectorised ? step * kStep : row) < left_ - b_column();
      const int end = exists ? tile_.ranks[slice_] : 0;
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        b[group][j] = load_part<C, kVector>(b_row_ + row * strides.row, strides.column,
                                            rank_of(first_rank, group), end);
      }
    }
  }

  __device__ void keep_true_ranks(Weights& b, int first_rank) const {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const int count = tile_.ranks[slice_] - rank_of(first_rank, group);
#pragma unroll
      for (Vector& vector : b[group]) keep_first(vector, count);
    }
  }

  __device__ void start_from_y(Accs& acc, int step) const {
#pragma unroll
    for (int j = 0; j < 2; ++j) {
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        const float2 y = unpack<T>(y_[step][j].pairs[pair]);
        acc[pair][2 * j] = y.x;
        acc[pair][2 * j + 1] = y.y;
      }
    }
  }

  __device__ void multiply(Accs& acc, const Weights& b, int first_rank) const {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      if ((group > 0 || C::kLeads) && first_rank + group * C::kGroup >= tile_.ranks[slice_]) break;
      const int rank = rank_of(first_rank, group);
      const int row = kIsCrowded ? unhoisted(lane_row()) : lane_row();
      multiply_group(acc, tile_.hidden_at(row, slice_, rank),
                     tile_.hidden_at(row + 8, slice_, rank), b[group]);
    }
  }

  __device__ static void multiply_group(Accs& acc, const bf16* upper_row, const bf16* lower_row,
                                        const Vector (&b)[4]) {
    const Vector upper = *reinterpret_cast<const Vector*>(upper_row);
    const Vector lower = *reinterpret_cast<const Vector*>(lower_row);
#pragma unroll
    for (int pair = 0; pair < kVector / 2; pair += 2) {
#pragma unroll
      for (int j = 0; j < 4; ++j)
        mma<T>(acc[j], upper.pairs + pair, lower.pairs + pair, b[j].pairs + pair);
    }
  }

  __device__ static void multiply_group(Accs& acc, const float* upper_row, const float* lower_row,
                                        const Vector (&b)[4]) {
#pragma unroll
    for (int i = 0; i < kVector / 4; ++i) {
      const float4 upper = reinterpret_cast<const float4*>(upper_row)[i];
      const float4 lower = reinterpret_cast<const float4*>(lower_row)[i];
#pragma unroll
      for (int j = 0; j < 4; ++j) expand_in_tf32(acc[j], upper, lower, b[j].pairs + 2 * i);
    }
  }

  __device__ void store(const Accs& acc, int step) const {
    const int left = left_ - lane_part() * 8 - step * kStep;
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      Packed<8> y;
#pragma unroll
      for (int pair = 0; pair < 4; ++pair)
        y.pairs[pair] = pack<T>(acc[pair][2 * j], acc[pair][2 * j + 1]);
      const bool wanted = j * 8 + lane_row() < tile_.count && left > 0;
      uint16_t* target = (kIsCrowded ? y_row(j, column()) : y_rows_[j]) + step * kStep * y_stride();
      if constexpr (C::kVectorised) {
        store_vector(target, y, wanted);
      } else {
        store_strided(target, y_stride(), wanted ? left : 0, y);
      }
    }
  }

  const Work<C>& tile_;
  int slice_;
  int left_;  // columns from the span's start to the slice's end
  const uint16_t* b_row_;
  uint16_t* y_rows_[2];
  Packed<8> y_[C::kExpandBatch][2];
  Weights b_[C::kExpandBatch];
};

}  // namespace tilewright::lora::decode
