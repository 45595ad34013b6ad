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
  int index, batch, row;  // of the sequence
  int begin, end;
  int cut_before = kNoCut, cut_after = kNoCut;
  bool exists, starts_from_row = true;
  Checkpoint checkpoint;

  // How many of the pieces are those of cuts.
  __device__ static int count_cuts(const PrefillParams& p) {
    return p.is_before_join || !p.most_cuts ? p.most_cuts : __ldcg(p.cut_count);
  }

  __device__ static int count(const PrefillParams& p, int cuts) {
    return (cuts + (p.is_before_join && cuts ? 0 : p.sequences)) * p.heads;
  }

  template <class P>
  __device__ Unit(const P& p, int number, int cuts)
      : head(number % p.heads), key_head(head / (p.heads / p.key_heads)) {
    const int piece = number / p.heads;
    // Where a `?:` initialises a constant, nvcc 13.0 loses the zeros that braces only imply.
    const Cut cut = piece < cuts ? read_cut(p, piece) : Cut{sequence_at(p, piece - cuts), 0, 0, 0};
    const SequenceOf<P> sequence(p, cut.sequence);
    index = sequence.index, batch = sequence.batch, row = sequence.row;
    begin = sequence.begin, end = sequence.end;
    if constexpr (kIsNet<P>) starts_from_row = sequence.resumes, checkpoint = sequence.checkpoint;
    exists = cut.count || !sequence.is_cut(p);
    if (!cut.count) return;

    const int first_cut = piece - cut.place, pieces_before = cut.place + !p.is_before_join;
    begin += pieces_before * cut.piece_tokens;
    if (pieces_before) cut_before = first_cut + pieces_before - 1;
    if (pieces_before < cut.count)
      cut_after = first_cut + pieces_before, end = begin + cut.piece_tokens;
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
};

}  // namespace tilewright::gated_delta_rule::prefill
