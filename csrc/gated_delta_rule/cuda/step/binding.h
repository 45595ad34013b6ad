// Binds a `Step` to its kernel.
#pragma once

#include "csrc/gated_delta_rule/cuda/rule.h"
#include "csrc/gated_delta_rule/cuda/step/params.h"

namespace tilewright::gated_delta_rule {

class Step : public Rule<StepParams> {
 public:
  Step(const Record& call, const Record& plan) : Rule(call, "state") {
    StepParams& p = params_;
    const Tensor qkv = bind(p.qkv, "qkv"), indices = tensor("state_indices");
    p.tokens = qkv.size(0), p.heads = bind(p.z, "z").size(1);
    p.key_heads = (qkv.size(1) / kDim - p.heads) / 2, p.group = p.heads / p.key_heads;
    p.sequences = indices.size(0), p.drafts = indices.rank() == 2 ? indices.size(1) : 1;
    bind(p.conv_weight, "conv_weight"), bind(p.conv_bias, "conv_bias");
    p.state_rows = std::min<int64_t>(p.state_rows, bind(p.conv_state, "conv_state").size(0));
    bind(p.norm_weight, "norm_weight"), bind(p.eps, "eps");
    bind(p.accepted, "num_accepted_tokens");
    p.gate_is_sigmoid = call.get<std::string>("gate_activation") == "sigmoid";
    p.scale = 1 / std::sqrt(double{kDim}), p.normalises = p.beta_is_logit = true;
    p.cluster_bits = plan.get("cluster_bits");
    kernel_ = step_kernel(p, is_bf16_);
  }

  void launch(StepParams& p, uintptr_t stream) const { kernel_->launch(p, stream); }

 private:
  std::optional<Kernel<StepParams>> kernel_;
};

}  // namespace tilewright::gated_delta_rule
