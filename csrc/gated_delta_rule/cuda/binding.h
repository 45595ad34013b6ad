// What the bindings of all the family's calls share.
#pragma once

#include "csrc/common/cuda/host/binding.h"
#include "csrc/gated_delta_rule/cuda/params.h"

namespace tilewright::gated_delta_rule {

// What every kind of call has.
template <class P>
class Rule : public Binding<P> {
 protected:
  using Binding<P>::bind, Binding<P>::tensor, Binding<P>::params_;

  Rule(const Record& call, const char* state)
      : Binding<P>(call), state_v_first_(call.get("state_v_first", true)) {
    Params& p = params_;
    is_bf16_ = bind(p.o, "o").is("bfloat16");
    bind(p.g, "g"), bind(p.beta, "beta"), bind(p.a_log, "A_log"), bind(p.dt_bias, "dt_bias");
    bind(p.state_indices, "state_indices"), bind(p.bounds, "cu_seqlens");
    const Tensor states = bind_states(p.state, state);
    p.state_rows = states.size(0), p.state_is_fp16 = states.is("float16");
    p.null_index = call.get("null_index");
  }

  // Of a call to the bare rule.
  void bind_operands(const Record& call) {
    Params& p = params_;
    const Tensor q = bind(p.q, "q"), v = bind(p.v, "v");
    bind(p.k, "k"), bind(p.scale, "scale"), bind(p.lower_bound, "lower_bound");
    p.batches = q.size(0), p.tokens = q.size(1), p.key_heads = q.size(2), p.heads = v.size(2);
    p.sequences = call.get("sequences");
    p.normalises = call.get<bool>("use_qk_l2norm_in_kernel");
    p.beta_is_logit = call.get<bool>("use_beta_sigmoid_in_kernel");
  }

  // Of a call to the delta net.
  void bind_layer(const Record& call) {
    P& p = params_;
    const Tensor qkv = bind(p.qkv, "qkv");
    p.tokens = qkv.size(0), p.heads = bind(p.z, "z").size(1);
    p.key_heads = (qkv.size(1) / kDim - p.heads) / 2;
    p.sequences = tensor("state_indices").size(0);
    bind(p.conv_weight, "conv_weight"), bind(p.conv_bias, "conv_bias");
    p.state_rows = std::min<int64_t>(p.state_rows, bind(p.conv_state, "conv_state").size(0));
    bind(p.norm_weight, "norm_weight"), bind(p.eps, "eps");
    p.gate_is_sigmoid = call.get<std::string>("gate_activation") == "sigmoid";
    p.scale = 1 / std::sqrt(double{kDim}), p.normalises = p.beta_is_logit = true;
  }

  Tensor bind_states(TensorView<>& view, const char* name) {
    const Tensor given = bind(view, name);
    if (state_v_first_) std::swap(view.strides[2], view.strides[3]);
    return given;
  }

  const bool state_v_first_;
  bool is_bf16_;
};

// What every prefill has.
template <class P>
class Chunked : public Rule<P> {
 protected:
  using Rule<P>::bind, Rule<P>::tensor, Rule<P>::params_;

  Chunked(const Record& call, const char* state) : Rule<P>(call, state) {
    bind(params_.order, tensor("order")), bind(params_.sequence_count, tensor("sequence_count"));
  }

  static const char* state_of(const Record& call) {
    return call.has("pool") ? "pool" : "initial_state";
  }

  // `offset` is in bytes.
  void map_tokens(CUtensorMap& map, const TensorView<>& view, int heads, const Tensor& memory,
                  int64_t offset = 0) {
    if (!params_.tokens) return;
    const int64_t* strides = view.strides;
    bind(map, memory,
         map_heads({params_.batches, params_.tokens, heads, kDim},
                   {strides[0], strides[1], strides[2], 1}, kChunk),
         offset);
  }
};

}  // namespace tilewright::gated_delta_rule
