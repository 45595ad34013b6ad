// Binds the delta net's `Prefill` to its kernels.
#pragma once

#include "csrc/gated_delta_rule/cuda/prefill/binding.h"

namespace tilewright::gated_delta_rule {

class NetPrefill : public OnPairs<NetParams> {
 public:
  NetPrefill(const Record& call, const Record& plan) : OnPairs(call, "state") {
    NetParams& p = params_;
    bind_layer(call);
    p.batches = 1, p.normalises = false;
    for (TensorView<>* view : {&p.o, &p.g, &p.beta})  // they get a batch axis
      std::rotate(view->strides, view->strides + 3, view->strides + 4);
    bind(p.has_initial_state, "has_initial_state");
    bind(p.checkpoint_offsets, "checkpoint_offsets");
    bind(p.checkpoint_indices, "checkpoint_indices");
    p.chunks = bind(p.chunk_indices, tensor("chunk_indices")).size(0);
    map_states(kGiven, p.state, tensor("state"), p.state_rows, plan.get<bool>("state_is_mapped"));

    // Each token's keys follow its queries.
    const int64_t query_bytes = p.key_heads * kDim * sizeof(uint16_t);
    const Tensor memory = cut_into_pieces(plan["schedule"], 2 * query_bytes * p.tokens);
    p.q = {nullptr, {0, 2 * p.key_heads * kDim, kDim, 1}};
    bind(p.q.data, memory, piece_bytes());
    map_tokens(p.q_map, p.q, p.key_heads, memory, piece_bytes());
    map_tokens(p.k_map, p.q, p.key_heads, memory, piece_bytes() + query_bytes);
    map_tokens(p.v_map, p.o, p.heads, tensor("o"));
    map_tokens(p.o_map, p.o, p.heads, tensor("o"));
    map_tokens(p.z_map, {nullptr, {0, p.z.strides[0], p.z.strides[1]}}, p.heads, tensor("z"));
    convolve_ = convolve_kernel(p);
    choose_kernels(net_prefill_kernels(), plan);
    if (!is_helped_) norm_ = gated_norm_kernel(p);
  }

  void launch(NetParams& p, uintptr_t stream) const {
    convolve_->launch(p, stream);
    OnPairs::launch(p, stream);
    if (norm_) norm_->launch(p, stream);
  }

 private:
  std::optional<Kernel<NetParams>> convolve_, norm_;
};

}  // namespace tilewright::gated_delta_rule
