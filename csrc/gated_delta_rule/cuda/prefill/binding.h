// Binds a `Chunk` to its kernels.
#pragma once

#include "csrc/gated_delta_rule/cuda/prefill/params.h"
#include "csrc/gated_delta_rule/cuda/rule.h"

namespace tilewright::gated_delta_rule {

class Prefill : public Rule<PrefillParams> {
 public:
  Prefill(const Record& call, const Record& plan) : Rule(call, state_of(call)) {
    PrefillParams& p = params_;
    bind_operands(call);
    const Record schedule = plan["schedule"];
    p.cut_above = schedule.get("cut_above"), p.piece_tokens = schedule.get("piece_tokens");
    p.cuts = schedule.get("cuts");
    bind_states(p.final_state, "final_state");
    bind(p.order, tensor("order")), bind(p.sequence_count, tensor("sequence_count"));
    if (p.tokens) {
      map_tokens(p.q_map, "q"), map_tokens(p.k_map, "k");
      map_tokens(p.v_map, "v"), map_tokens(p.o_map, "o");
    }

    constexpr int64_t kValues = kDim * kDim;
    const TensorView<> maps = {nullptr, {p.heads * kValues, kValues, 1, kDim}, true};
    map_states(kGiven, p.state, tensor(state_of(call)), p.state_rows,
               plan.get<bool>("state_is_mapped"));
    map_states(kFinal, p.final_state, tensor("final_state"), p.sequences,
               plan.get<bool>("final_is_mapped"));
    map_states(kMaps, maps, scratch(2 * p.cuts * maps.strides[0] * sizeof(float)), 2 * p.cuts,
               p.cuts > 0);
    choose_kernels(schedule.get("clusters"));
  }

  void launch(PrefillParams& p, uintptr_t stream) const {
    for (const auto& kernel : kernels_) {
      p.is_before_join = &kernel != &kernels_.back();
      kernel.launch(p, stream);
    }
  }

 private:
  static const char* state_of(const Record& call) {
    return call.has("pool") ? "pool" : "initial_state";
  }

  void map_tokens(CUtensorMap& map, const char* name) {
    const Tensor x = tensor(name);
    bind(map, x,
         map_heads({x.size(0), x.size(1), x.size(2), kDim},
                   {x.stride(0), x.stride(1), x.stride(2), 1}, kChunk));
  }

  // Rows of the contiguous axis must start on 16 bytes. Python has checked that if `is_mapped`.
  void map_states(StateKind kind, const TensorView<>& view, const Tensor& memory, int rows,
                  bool is_mapped) {
    StateTensor& states = params_.states[kind];
    states.view = view, states.is_mapped = is_mapped;
    bind(states.view.data, memory);
    if (!is_mapped) return;
    const int64_t* strides = view.strides;
    const int64_t halves[] = {2 * strides[0], 2 * std::max(strides[2], strides[3]), 2 * strides[1],
                              1};
    bind(states.map, memory, map_heads({rows, kDim, params_.heads, 2 * kDim}, halves, kChunk));
  }

  void choose_kernels(int clusters) {
    const Params& p = params_;
    const PrefillKernels k = is_bf16_ ? bf16_prefill_kernels() : fp16_prefill_kernels();
    const auto configure = [&](PrefillKernels::Entry entry, int64_t clusters, int size) {
      return Kernel<PrefillParams>(entry.function,
                                   {clusters * size, entry.threads, entry.shared_bytes, size});
    };
    const int cuts = params_.cuts;
    if (const int64_t heads = p.heads; cuts) {
      kernels_ = {configure(k.pairs, heads * cuts, kPair),
                  configure(k.join, kJoinBlocksPerHead * heads * std::min(cuts, p.sequences), 1)};
    }
    kernels_.push_back(configure(k.pairs, clusters, kPair));

    // Where the GPU has room, each pair gets a third block to solve for it.
    if (cuts || clusters < p.sequences * p.heads) return;
    try {
      const auto helped = configure(k.helped_pairs, clusters, kPair + 1);
      if (clusters <= helped.resident_clusters()) kernels_.back() = helped;
    } catch (const DoesNotFit&) {  // a MIG slice may hold pairs and nothing larger
    }
  }

  std::vector<Kernel<PrefillParams>> kernels_;
};

}  // namespace tilewright::gated_delta_rule
