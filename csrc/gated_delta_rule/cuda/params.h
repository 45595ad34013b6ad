// What the delta rule's kernels are told. They serve K = V = 128.
#pragma once

#include <cstdint>

#include "csrc/common/cuda/host/launch.h"
#include "csrc/common/cuda/host/tensor_map.h"
#include "csrc/common/cuda/tensor_view.h"

namespace tilewright::gated_delta_rule {

constexpr int kDim = 128;
constexpr int kChunk = 64;
constexpr int kPair = 2;  // in prefill, the blocks of a cluster that take the two halves of V

struct Params {
  TensorView<> q, k, v, o;          // [batch, token, head, 128]
  TensorView<> g, beta;             // [batch, token, head]
  TensorView<> a_log, dt_bias;      // [head]
  TensorView<> state, final_state;  // [row, head, K, V]
  TensorView<> state_indices, bounds;
  float scale;
  int batches, tokens, key_heads, heads, sequences, state_rows, null_index;
  bool normalises, beta_is_logit, state_is_fp16;
};

constexpr int kTaps = 4, kMaxDrafts = 8;

// The fused step. Its `o`, `g` and `beta` have no batch axis, and `state_indices` is [N, drafts].
struct StepParams : Params {
  TensorView<> qkv, z;                  // [token, channel] and [token, head, 128]
  TensorView<> conv_weight, conv_bias;  // [channel, tap] and [channel]
  TensorView<> conv_state;              // [row, channel, column]
  TensorView<> norm_weight, accepted;
  float eps;
  bool gate_is_sigmoid;
  int drafts;
  int group;         // the value heads of a key head
  int cluster_bits;  // 2^cluster_bits blocks share a key head's columns
};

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
Kernel<Params> decode_kernel(const Params& params, bool is_bf16);
Kernel<StepParams> step_kernel(const StepParams& params, bool is_bf16);

}  // namespace tilewright::gated_delta_rule
