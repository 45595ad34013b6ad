// What the prefill is told.
#pragma once

#include "csrc/common/cuda/host/tensor_map.h"
#include "csrc/gated_delta_rule/cuda/params.h"

namespace tilewright::gated_delta_rule {

constexpr int kPair = 2;  // the blocks of a cluster that take the two halves of V

// States [row, head, K, V]. If `is_mapped`, they are fp32 with one contiguous axis, and `map` shows
// that axis to TMA as 256 16-bit values.
struct StateTensor {
  CUtensorMap map;
  TensorView<> view;
  bool is_mapped;
};

// The caller's `state` and `final_state`, and the scratch of pieces.cuh.
enum StateKind { kGiven, kFinal, kMaps, kNoState };

struct PrefillParams : Params {
  CUtensorMap q_map, k_map, v_map, o_map;
  StateTensor states[kNoState];

  // The plan's, or null. In a replay, its last update may have had more sequences than the call, or
  // fewer.
  const int *order, *sequence_count;

  // A sequence of more than `cut_above` tokens is cut into pieces of `piece_tokens`: see
  // pieces.cuh.
  int cut_above, piece_tokens;
  int cuts;
  bool is_before_join;
};

constexpr int kJoinBlocksPerHead = 16;

struct PrefillKernels {
  struct Entry {
    Kernel<PrefillParams>::Function function;
    int threads, shared_bytes;
  };
  Entry pairs, helped_pairs, join;
};

PrefillKernels bf16_prefill_kernels();
PrefillKernels fp16_prefill_kernels();

}  // namespace tilewright::gated_delta_rule
