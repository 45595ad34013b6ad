// Sequences, and the pieces that long ones are cut into so that they fill the GPU.
//
// A piece acts on the state as S -> Phi S + P. One launch runs the pieces that end at a cut: a
// sequence's first in full, and the others only for their maps. A second joins the maps into the
// state at each cut, and a third runs the pieces that start at one. Nothing is approximated.
//
// Cuts are numbered by sequence and then by token. The host knows only how many there can be, so
// the first launch counts them, and leaves a table for the others. The scratch of the maps is [cut,
// head, 256, K]: the columns of P and then of Phi, for the piece that ends at the cut. The join
// replaces P with the state there.
//
// Context parallel asks for the maps of whole sequences, in the same layout.
#pragma once

#include "csrc/common/cuda/warp.cuh"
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

  __device__ int piece_tokens(const PrefillParams& p) const {
    return max(round_up(ceil_div(end - begin, p.most_pieces), kChunk), p.shortest_piece);
  }

  __device__ int cuts(const PrefillParams& p) const {
    return is_cut(p) ? (end - begin - 1) / piece_tokens(p) : 0;
  }
};

// A whole block finds one cut and enters it in the table. Others may enter the same.
__device__ __forceinline__ Cut find_cut(const PrefillParams& p, int number) {
  __shared__ int cuts_of_warps[kWarpSize];
  __shared__ Cut found;
  int total = 0;
#pragma unroll 1
  for (int first = 0; first < p.sequences && total <= p.most_cuts; first += blockDim.x) {
    const int n = first + threadIdx.x;
    Cut own = {n};
    if (n < p.sequences) {
      const Sequence sequence(p, n);
      own.count = sequence.cuts(p), own.piece_tokens = sequence.piece_tokens(p);
    }
    const int through_own = running_sum(own.count);
    if (lane_index() == kWarpSize - 1) cuts_of_warps[warp_index()] = through_own;
    __syncthreads();
    const int of_warp = lane_index() < blockDim.x / kWarpSize ? cuts_of_warps[lane_index()] : 0;
    const int before_warp = __reduce_add_sync(kAllLanes, lane_index() < warp_index() ? of_warp : 0);
    own.place = number - (total + before_warp + through_own - own.count);
    if (0 <= own.place && own.place < own.count) found = own;
    total += __reduce_add_sync(kAllLanes, of_warp);
    __syncthreads();
  }
  if (total > p.most_cuts) total = 0;  // bounds decrease, so sequences overlap
  const Cut cut = number < total ? found : Cut{};
  if (threadIdx.x == 0) p.cuts[number] = cut, *p.cut_count = total;
  return cut;
}

__device__ __forceinline__ Cut read_cut(const PrefillParams& p, int number) {
  const int4 words = __ldcg(reinterpret_cast<const int4*>(p.cuts + number));
  return {words.x, words.y, words.z, words.w};
}

// One of the 256 columns of a head's [P, Phi] at a cut.
__device__ __forceinline__ float* map_column(const PrefillParams& p, int cut, int head,
                                             int column) {
  return static_cast<float*>(p.states[kMaps].view.data) +
         offset_of(p.states[kMaps].view, cut, head, 0) + column * kDim;
}

}  // namespace tilewright::gated_delta_rule::prefill
