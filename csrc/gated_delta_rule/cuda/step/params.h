// What the fused step is told.
#pragma once

#include "csrc/gated_delta_rule/cuda/params.h"

namespace tilewright::gated_delta_rule {

constexpr int kMaxDrafts = 8;

// Its `o`, `g` and `beta` have no batch axis, and `state_indices` is [N, drafts].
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

Kernel<StepParams> step_kernel(const StepParams& params, bool is_bf16);

}  // namespace tilewright::gated_delta_rule
