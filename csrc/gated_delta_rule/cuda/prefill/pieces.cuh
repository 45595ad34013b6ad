// Sequences, and the pieces that long ones are cut into so that they fill the GPU.
//
// A piece acts on the state as S -> Phi S + P. One launch runs the pieces that end at a cut: a
// sequence's first in full, and the others only for their maps. A second joins the maps into the
// state at each cut, and a third runs the pieces that start at one. Nothing is approximated.
//
// Cuts are at least `piece_tokens` apart, so cut number c can be the one that lies in window c + 1
// of the token axis, with windows of that length. This numbers them with no table, and some numbers
// stand for no cut. The scratch is [cut, head, 256, K]: the columns of P and then of Phi, for the
// piece that ends at the cut. The join replaces P with the state there.
//
// Context parallel asks for the maps of whole sequences, in the same layout.
#pragma once

#include "csrc/gated_delta_rule/cuda/inputs.cuh"
#include "csrc/gated_delta_rule/cuda/prefill/params.h"

namespace tilewright::gated_delta_rule::prefill {

constexpr int kNoCut = -1;

__device__ __forceinline__ int clamped(const Params& p, Index bound) {
  return min(max(bound.value(), int64_t{0}), int64_t{p.tokens});
}

__device__ __forceinline__ int bound(const Params& p, int index) {
  return clamped(p, {p.bounds, index});
}

__device__ __forceinline__ int planned_sequences(const PrefillParams& p) {
  return p.sequence_count ? __ldcg(p.sequence_count) : p.sequences;
}

// Longest first, unless the plan's order is among more sequences than the call has.
__device__ __forceinline__ int sequence_at(const PrefillParams& p, int place) {
  if (!p.order || p.sequences == 1) return place;
  const int ordered = __ldcg(p.order + place);
  return planned_sequences(p) <= p.sequences ? ordered : place;
}

struct Sequence {
  int index, batch = 0, begin = 0, end, row;

  __device__ Sequence(const PrefillParams& p, int n) : index(n), end(p.tokens) {
    const Index lower(p.bounds, n), upper(p.bounds, n + 1), named(p.state_indices, n);
    const int planned = planned_sequences(p);
    if (p.bounds.data) {
      begin = clamped(p, lower), end = max(clamped(p, upper), begin);
    } else {
      batch = n;
    }
    row = p.state_indices.data ? row_named(p, named.value()) : n;
    if (n >= planned) row = -1;
  }

  __device__ bool is_cut(const PrefillParams& p) const {
    return row >= 0 && end - begin > p.cut_above;
  }

  // The number of the cut at one of its tokens.
  __device__ int cut_at(const PrefillParams& p, int token) const {
    return (batch * p.tokens + token) / p.piece_tokens - 1;
  }
};

// The sequence that a cut would lie in, and the token there, or `kNoCut`.
struct Cut {
  Sequence sequence;
  int token;

  __device__ Cut(const PrefillParams& p, int number)
      : sequence(p, holding(p, (number + 1) * p.piece_tokens)) {
    const int window = (number + 1) * p.piece_tokens - sequence.batch * p.tokens;
    token = sequence.begin + round_up(max(window - sequence.begin, 0), p.piece_tokens);
    const bool exists = sequence.is_cut(p) && sequence.begin < window && token < sequence.end;
    if (!exists) token = kNoCut;
  }

  __device__ bool is_first(const PrefillParams& p) const {
    return token == sequence.begin + p.piece_tokens;
  }

 private:
  __device__ static int holding(const Params& p, int token) {
    if (!p.bounds.data) return token / p.tokens;
    int low = 0;
    for (int high = p.sequences; high - low > 1;) {
      const int middle = low + (high - low) / 2;
      (bound(p, middle) <= token ? low : high) = middle;
    }
    return low;
  }
};

// One of the 256 columns of a head's [P, Phi] at a cut.
__device__ __forceinline__ float* map_column(const PrefillParams& p, int cut, int head,
                                             int column) {
  return static_cast<float*>(p.states[kMaps].view.data) +
         offset_of(p.states[kMaps].view, cut, head, 0) + column * kDim;
}

}  // namespace tilewright::gated_delta_rule::prefill
