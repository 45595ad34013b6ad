// Binds a `Chunk` of KDA to its kernels.
#pragma once

#include "csrc/gated_delta_rule/cuda/binding.h"
#include "csrc/gated_delta_rule/cuda/kda/params.h"

namespace tilewright::gated_delta_rule {

class KdaPrefill : public Chunked<kda::KdaParams> {
 public:
  KdaPrefill(const Record& call, const Record& plan) : Chunked(call, state_of(call)) {
    kda::KdaParams& p = params_;
    bind_operands(call);
    bind_states(p.states[kGiven].view, state_of(call));
    bind_states(p.states[kFinal].view, "final_state");
    map_tokens(p.q_map, p.q, p.heads, tensor("q")), map_tokens(p.k_map, p.k, p.heads, tensor("k"));
    map_tokens(p.v_map, p.v, p.heads, tensor("v"));
    if (const int64_t wide = 1 + p.g.is_wide, *steps = p.g.strides; p.tokens) {
      bind(p.g_map, tensor("g"),
           map_heads({p.batches, p.tokens, p.heads, wide * kDim},
                     {wide * steps[0], wide * steps[1], wide * steps[2], 1}, kChunk));
    }

    const Record schedule = plan["schedule"];
    p.long_above = schedule.get("long_above");
    p.splits = schedule.get("splits"), p.split_above = schedule.get("split_above");
    if (const int64_t slots = schedule.get("slots")) {
      bind(p.records, scratch(slots * p.heads * kda::kRecordBytes));
      kernels_.push_back(kda::prepare_kernel(p, schedule.get("preparers")));
    }
    kernels_.push_back(kda::scan_kernel(p, schedule.get("blocks")));
  }

  void launch(kda::KdaParams& p, uintptr_t stream) const {
    for (const auto& kernel : kernels_) kernel.launch(p, stream);
  }

 private:
  std::vector<Kernel<kda::KdaParams>> kernels_;
};

}  // namespace tilewright::gated_delta_rule
