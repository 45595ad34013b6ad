// Binds context parallel's maps and chains to their kernels.
#pragma once

#include "csrc/gated_delta_rule/cuda/prefill/binding.h"

namespace tilewright::gated_delta_rule {

class Maps : public Bare {
 public:
  Maps(const Record& call, const Record&) : Bare(call) {
    PrefillParams& p = params_;
    bind_states(p.states[kMaps].view, "final_state");
    p.maps_sequences = true, p.cut_above = INT32_MAX;
    kernel_ = configure(kernels().pairs, int64_t{p.sequences} * p.heads, kPair);
  }
};

class Chain : public Binding<ChainParams> {
 public:
  Chain(const Record& call, const Record&) : Binding(call) {
    ChainParams& p = params_;
    bind(p.maps, "maps"), bind(p.start, "start");
    const Tensor states = bind(p.states, "states");
    p.sequences = states.size(0), p.steps = states.size(1);
    p.heads = states.size(2), p.columns = states.size(3);
    kernel_ = chain_kernel(p);
  }

  void launch(ChainParams& p, uintptr_t stream) const { kernel_->launch(p, stream); }

 private:
  std::optional<Kernel<ChainParams>> kernel_;
};

}  // namespace tilewright::gated_delta_rule
