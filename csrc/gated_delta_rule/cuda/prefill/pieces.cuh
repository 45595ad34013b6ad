// Sequences, and the pieces that long ones are cut into so that they fill the GPU.
//
// A piece acts on the state as S -> Phi S + P. A first launch finds these maps for all pieces but a
// sequence's last, a second joins them into each piece's incoming state, and then all pieces run
// side by side. Nothing is approximated.
//
// Cuts are at least `piece_tokens` apart, so cut number c can be the one that lies in window c + 1
// of the token axis, with windows of that length. This numbers them with no table, and some numbers
// stand for no cut. `maps` holds for each cut and head, with K contiguous:
//
//   rows 0 to 127      P^T of the piece that ends there, and after the join the state there
//   rows 128 to 255    Phi^T of that piece, or at a sequence's first cut its initial state, which a
//                      pool may lose before the first piece has read it
#pragma once

#include "csrc/gated_delta_rule/cuda/inputs.cuh"

namespace tilewright::gated_delta_rule::prefill {

constexpr int kNoCut = -1;

__device__ __forceinline__ int bound(const Params& p, int index) {
  return min(max(read_index(p.bounds, index), int64_t{0}), int64_t{p.tokens});
}

struct Sequence {
  int index, batch = 0, begin = 0, end, row;

  __device__ Sequence(const Params& p, int n) : index(n), end(p.tokens) {
    if (p.bounds.data) {
      begin = bound(p, n), end = max(bound(p, n + 1), begin);
    } else {
      batch = n;
    }
    row = state_row(p, n);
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

__device__ __forceinline__ float* map_row(const PrefillParams& p, int cut, int head, int row) {
  return p.maps + ((int64_t{cut} * p.heads + head) * 2 * kDim + row) * kDim;
}

}  // namespace tilewright::gated_delta_rule::prefill
