// What the fused step is told.
#pragma once

#include "csrc/gated_delta_rule/cuda/params.h"

namespace tilewright::gated_delta_rule {

constexpr int kMaxDrafts = 8, kMaxCluster = 8;
constexpr int kTileColumns = 8;  // of a state, for a warp

// Its `o`, `g` and `beta` have no batch axis, and `state_indices` is [N, index_columns]. In its
// `Layer`, strides count bytes.
struct StepParams : Params, Layer {
  TensorView<float> records;  // [row, drafts - 1, entry]
  TensorView<> accepted;
  int drafts, index_columns;
  int group;                               // the value heads of a key head
  int cluster;                             // the blocks that share a key head's columns
  int16_t first_columns[kMaxCluster + 1];  // of each of them
};

Kernel<StepParams> step_kernel(const StepParams& params, bool is_bf16);

}  // namespace tilewright::gated_delta_rule
