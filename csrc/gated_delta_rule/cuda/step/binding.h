// Binds a `Step` to its kernel.
#pragma once

#include "csrc/gated_delta_rule/cuda/binding.h"
#include "csrc/gated_delta_rule/cuda/step/params.h"

namespace tilewright::gated_delta_rule {

class Step : public Rule<StepParams> {
 public:
  Step(const Record& call, const Record& plan) : Rule(call, "state") {
    StepParams& p = params_;
    bind_layer(call), bind(p.accepted, "num_accepted_tokens");
    for (auto* view : {&p.qkv, &p.z, &p.conv_weight, &p.conv_bias, &p.conv_state, &p.norm_weight})
      for (int64_t& stride : view->strides) stride *= view->is_wide ? 4 : 2;

    const Tensor indices = tensor("state_indices"), records = bind(p.records, "draft_records");
    p.index_columns = indices.rank() == 2 ? indices.size(1) : 1;
    p.drafts = records ? records.size(1) + 1 : p.index_columns;
    if (records) p.state_rows = std::min<int64_t>(p.state_rows, records.size(0));

    p.group = p.heads / p.key_heads;
    p.cluster = plan.get("cluster");
    if (p.cluster < 1 || p.cluster > kMaxCluster) throw std::logic_error("tilewright: bad cluster");
    const int tiles = p.group * kDim / kTileColumns;
    for (int rank = 0; rank <= p.cluster; ++rank)
      p.first_columns[rank] = rank * tiles / p.cluster * kTileColumns;
    kernel_ = step_kernel(p, is_bf16_);
  }

  void launch(StepParams& p, uintptr_t stream) const { kernel_->launch(p, stream); }

 private:
  std::optional<Kernel<StepParams>> kernel_;
};

}  // namespace tilewright::gated_delta_rule
