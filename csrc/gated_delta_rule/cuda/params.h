// What the delta rule's kernels are told. They serve K = V = 128.
#pragma once

#include <cstdint>

#include "csrc/common/cuda/host/launch.h"
#include "csrc/common/cuda/tensor_view.h"

namespace tilewright::gated_delta_rule {

constexpr int kDim = 128;
constexpr int kChunk = 64;
constexpr int kTaps = 4;  // of the delta net's convolution

struct Params {
  TensorView<> q, k, v, o;          // [batch, token, head, 128]
  TensorView<> g, beta;             // [batch, token, head]
  TensorView<> a_log, dt_bias;      // [head]
  TensorView<> state, final_state;  // [row, head, K, V]
  TensorView<> state_indices, bounds;
  float scale;
  float lower_bound;  // of KDA's gates: negative, or +0 for none
  int batches, tokens, key_heads, heads, sequences, state_rows, null_index;
  bool normalises, beta_is_logit, state_is_fp16;
};

// What the delta net has around its rule.
struct Layer {
  TensorView<> qkv, z;                  // [token, channel] and [token, head, 128]
  TensorView<> conv_weight, conv_bias;  // [channel, tap] and [channel]
  TensorView<> conv_state;              // [row, channel, column]
  TensorView<> norm_weight;
  float eps;
  bool gate_is_sigmoid;
};

Kernel<Params> decode_kernel(const Params& params, bool is_bf16, bool is_kda);

}  // namespace tilewright::gated_delta_rule
