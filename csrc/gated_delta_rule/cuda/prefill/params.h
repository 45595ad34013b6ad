// What the prefill is told.
#pragma once

#include <type_traits>

#include "csrc/common/cuda/host/tensor_map.h"
#include "csrc/gated_delta_rule/cuda/params.h"

namespace tilewright::gated_delta_rule {

constexpr int kPair = 2;  // the blocks of a cluster that take the two halves of V
constexpr int kColumns = kDim / kPair;

// States [row, head, K, V]. If `is_mapped`, they are fp32 with one contiguous axis, and `map` shows
// that axis to TMA as 256 16-bit values.
struct StateTensor {
  CUtensorMap map;
  TensorView<> view;
  bool is_mapped;
};

// The caller's `state` and `final_state`, and the scratch of pieces.cuh. A state that goes on past
// a checkpoint is kept where it is.
enum StateKind { kGiven, kFinal, kMaps, kNoState, kKept };

// Where a piece of a sequence ends and another starts.
struct alignas(16) Cut {
  int sequence;
  int place, count;  // among the sequence's cuts; the count is 0 if there is no such cut
  int piece_tokens;
};

struct PrefillParams : Params {
  CUtensorMap q_map, k_map, v_map, o_map;
  StateTensor states[kNoState];

  // The plan's, or null. In a replay, its last update may have had more sequences than the call, or
  // fewer.
  const int *order, *sequence_count;

  // A sequence of more than `cut_above` tokens is cut into as many pieces as the next two allow:
  // see pieces.cuh.
  int cut_above, shortest_piece, most_pieces;
  int most_cuts;
  Cut* cuts;  // scratch, and so is their count
  int* cut_count;
  bool is_before_join;
  bool maps_sequences;  // and does nothing else
};

// The delta net's. Its convolution writes q and k, normalised, to scratch, and v to `o`.
struct NetParams : PrefillParams, Layer {
  CUtensorMap z_map;
  TensorView<const uint8_t> has_initial_state;
  TensorView<> checkpoint_offsets, checkpoint_indices;
  const int* chunk_indices;  // the plan's
  int chunks;
};

template <class P>
constexpr bool kIsNet = std::is_same_v<P, NetParams>;

// Takes states through maps, one after another. The last two axes are contiguous: [column, K].
struct ChainParams {
  TensorView<float> maps, states;  // [sequence, step, head]; `states` gets what each step leaves
  TensorView<float> start;         // [sequence, head]
  int sequences, steps, heads;
  int columns;  // 128, or 256 if the states are maps themselves
};

template <class P>
struct KernelEntry {
  typename Kernel<P>::Function function;
  int threads, shared_bytes;
};

template <class P>
struct PrefillKernels {
  KernelEntry<P> pairs, helped_pairs;
};

PrefillKernels<PrefillParams> bf16_prefill_kernels();
PrefillKernels<PrefillParams> fp16_prefill_kernels();
PrefillKernels<NetParams> net_prefill_kernels();
Kernel<NetParams> convolve_kernel(const NetParams& params);
Kernel<NetParams> gated_norm_kernel(const NetParams& params);
Kernel<PrefillParams> join_kernel(const PrefillParams& params);
Kernel<ChainParams> chain_kernel(const ChainParams& params);

}  // namespace tilewright::gated_delta_rule
