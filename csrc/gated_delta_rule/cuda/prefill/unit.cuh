// The work of one block at a time: a piece of a sequence, one head, and 64 columns of its state.
#pragma once

#include "csrc/gated_delta_rule/cuda/prefill/net_sequence.cuh"

namespace tilewright::gated_delta_rule::prefill {

// The first two blocks of a cluster take the two halves of V. A third, if there is one, is their
// helper.
__device__ __forceinline__ int own_block() { return __clusterRelativeBlockRank(); }
__device__ __forceinline__ int own_column() { return own_block() * kColumns; }

// A row of one of the tensors of states.
struct StateRow {
  StateKind kind;
  int row;

  __device__ bool exists() const { return kind < kNoState; }
  __device__ bool is_mapped(const PrefillParams& p) const {
    return exists() && p.states[kind].is_mapped;
  }
};

// Where a unit's state comes from and goes to.
struct StateRoute {
  int head;
  StateRow source;  // none means zeros
  StateRow targets[2];
};

// Units are numbered by piece and head. Before the join, the pieces are those that end at each cut.
// After it, they are those that start at each cut, and then the sequences that have none.
struct Unit {
  int head, key_head;
  int index = 0, batch = 0, row = 0;  // of the sequence
  int begin = 0, end = 0;
  int cut_before = kNoCut, cut_after = kNoCut;
  bool exists, starts_from_row = true;
  Checkpoint checkpoint;

  __device__ static int count(const PrefillParams& p) {
    return (p.cuts + (p.is_before_join && p.cuts ? 0 : p.sequences)) * p.heads;
  }

  template <class P>
  __device__ Unit(const P& p, int number)
      : head(number % p.heads), key_head(head / (p.heads / p.key_heads)) {
    const int piece = number / p.heads;
    if (piece < p.cuts) {
      const Cut cut(p, piece);
      exists = cut.token != kNoCut;
      if (!exists) return;
      const int token = cut.token - (p.is_before_join ? p.piece_tokens : 0);
      if constexpr (kIsNet<P>) {
        start_at(p, NetSequence(p, cut.sequence.index), token);
      } else {
        start_at(p, cut.sequence, token);
      }
    } else {
      const SequenceOf<P> sequence(p, sequence_at(p, piece - p.cuts));
      exists = !sequence.is_cut(p);
      if (exists) start_at(p, sequence, sequence.begin);
    }
  }

  // Whether the state that enters it is still unknown.
  __device__ bool finds_map(const PrefillParams& p) const {
    return p.maps_sequences || (p.is_before_join && cut_before != kNoCut);
  }

  // The tokens to run. Padding has none.
  __device__ int length() const { return row >= 0 ? end - begin : 0; }

  __device__ StateRoute route(const PrefillParams& p) const {
    constexpr StateRow kNone = {kNoState, 0};
    const StateRow given = p.state.data && row >= 0 ? StateRow{kGiven, row} : kNone;
    StateRoute route = {head, starts_from_row ? given : kNone, {kNone, kNone}};
    if (cut_before != kNoCut) route.source = finds_map(p) ? kNone : StateRow{kMaps, cut_before};
    if (p.is_before_join) route.targets[0] = {kMaps, p.maps_sequences ? index : cut_after};
    if (cut_after == kNoCut && p.final_state.data) route.targets[0] = {kFinal, index};
    if (cut_after == kNoCut && p.state_indices.data) route.targets[1] = given;
    return route;
  }

  // To the state, a checkpoint is the end of one unit and the start of another. The target that it
  // takes is one that the delta net leaves free.
  __device__ StateRoute route_of_chunk(StateRoute route, int token, int tokens) const {
    if (token == checkpoint.token && token > begin) route.source.kind = kKept;
    if (token + tokens != checkpoint.token) return route;
    if (checkpoint.token < end) route.targets[0].kind = route.targets[1].kind = kNoState;
    const StateRow saved = {kGiven, checkpoint.row};
    if (cut_after == kNoCut) {
      route.targets[0] = saved;
    } else {
      route.targets[1] = saved;
    }
    return route;
  }

 private:
  template <class P>
  __device__ void start_at(const P& p, const SequenceOf<P>& sequence, int token) {
    index = sequence.index, batch = sequence.batch, row = sequence.row;
    if constexpr (kIsNet<P>) starts_from_row = sequence.resumes, checkpoint = sequence.checkpoint;
    begin = token, end = sequence.end;
    if (begin > sequence.begin) cut_before = sequence.cut_at(p, begin);
    if (sequence.is_cut(p) && end - begin > p.piece_tokens) {
      end = begin + p.piece_tokens;
      cut_after = sequence.cut_at(p, end);
    }
  }
};

}  // namespace tilewright::gated_delta_rule::prefill
