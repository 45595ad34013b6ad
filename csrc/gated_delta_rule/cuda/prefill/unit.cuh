// The work of one block at a time: a piece of a sequence, one head, and 64 columns of its state.
#pragma once

#include "csrc/gated_delta_rule/cuda/prefill/pieces.cuh"

namespace tilewright::gated_delta_rule::prefill {

constexpr int kColumns = 64;

// 128 x 64 values of a state in memory, or none if `data` is null.
struct StateSlab {
  void* data;
  int64_t k_stride, v_stride;
  bool is_fp32;
};

// Where a unit's state comes from and goes to.
struct StateRoute {
  StateSlab source;  // none means zeros
  int identity;      // if not negative, it starts as the identity's columns from this one on
  StateSlab targets[2];
};

__device__ __forceinline__ StateSlab slab_of(const View& view, int row, int head, int column) {
  if (!view.data || row < 0) return {};
  const int64_t at = row * view.strides[0] + head * view.strides[1] + column * view.strides[3];
  return {static_cast<char*>(view.data) + at * (view.is_wide ? 4 : 2), view.strides[2],
          view.strides[3], view.is_wide};
}

__device__ __forceinline__ StateSlab slab_of_maps(const PrefillParams& p, int cut, int head,
                                                  int row) {
  return {map_row(p, cut, head, row), 1, kDim, true};
}

// With `kOutputs`, units are numbered by piece (later pieces, then each sequence's first), head and
// half of V. Without, they are numbered by cut, head and quarter of its map.
template <bool kOutputs>
struct Unit {
  static constexpr int kPerHead = kOutputs ? 2 : 4;

  int head, key_head, column;
  int index = 0, batch = 0, row = 0;  // of the sequence
  int begin = 0, end = 0;
  int cut_before = kNoCut, cut_after = kNoCut;
  bool exists = true;

  __host__ __device__ static int count(const PrefillParams& p) {
    return (p.cuts + (kOutputs ? p.sequences : 0)) * p.heads * kPerHead;
  }

  __device__ Unit(const PrefillParams& p, int number)
      : head(number / kPerHead % p.heads),
        key_head(head / (p.heads / p.key_heads)),
        column(number % kPerHead * kColumns) {
    const int piece = number / kPerHead / p.heads;
    if (piece < p.cuts) {
      const Cut cut(p, piece);
      exists = cut.token != kNoCut;
      if (exists) start_at(p, cut.sequence, cut.token - (kOutputs ? 0 : p.piece_tokens));
    } else {
      const Sequence sequence(p,
                              p.order.data ? read_index(p.order, piece - p.cuts) : piece - p.cuts);
      start_at(p, sequence, sequence.begin);
    }
  }

  __device__ bool has_values() const { return kOutputs || column < kDim; }

  // The tokens to run. Padding has none, and neither has the copy of an initial state.
  __device__ int length() const {
    return row >= 0 && (has_values() || cut_before != kNoCut) ? end - begin : 0;
  }

  __device__ StateSlab source(const PrefillParams& p) const {
    if (kOutputs && cut_before != kNoCut) return slab_of_maps(p, cut_before, head, column);
    if (kOutputs && cut_after != kNoCut) return slab_of_maps(p, cut_after, head, kDim + column);
    return cut_before == kNoCut ? slab_of(p.state, row, head, column % kDim) : StateSlab{};
  }

  __device__ int identity() const {
    return !has_values() && cut_before != kNoCut ? column - kDim : -1;
  }

  __device__ StateSlab target(const PrefillParams& p, int which) const {
    if (!kOutputs) return which == 0 ? slab_of_maps(p, cut_after, head, column) : StateSlab{};
    if (cut_after != kNoCut) return {};
    if (which == 0) return slab_of(p.final_state, index, head, column);
    return p.state_indices.data ? slab_of(p.state, row, head, column) : StateSlab{};
  }

 private:
  __device__ void start_at(const PrefillParams& p, const Sequence& sequence, int token) {
    index = sequence.index, batch = sequence.batch, row = sequence.row;
    begin = token, end = sequence.end;
    if (begin > sequence.begin) cut_before = sequence.cut_at(p, begin);
    if (sequence.is_cut(p) && end - begin > p.piece_tokens) {
      end = begin + p.piece_tokens;
      cut_after = sequence.cut_at(p, end);
    }
  }
};

}  // namespace tilewright::gated_delta_rule::prefill
