// Binds a `Chunk` of the delta rule to its kernels.
#pragma once

#include "csrc/common/cuda/integers.h"
#include "csrc/gated_delta_rule/cuda/binding.h"
#include "csrc/gated_delta_rule/cuda/prefill/params.h"

namespace tilewright::gated_delta_rule {

// A prefill that runs on the pairs of kernel.cuh.
template <class P>
class OnPairs : public Chunked<P> {
 public:
  void launch(P& p, uintptr_t stream) const {
    if (join_) {
      p.is_before_join = true;
      before_join_->launch(p, stream), join_->launch(p, stream);
    }
    p.is_before_join = p.maps_sequences;
    kernel_->launch(p, stream);
  }

 protected:
  using Chunked<P>::Chunked, Chunked<P>::bind, Chunked<P>::params_;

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

  // Returns the scratch, which has `more_bytes` after the `piece_bytes`.
  Tensor cut_into_pieces(const Record& schedule, int64_t more_bytes = 0) {
    P& p = params_;
    const Record cutting = schedule["cutting"];
    p.cut_above = cutting.get("cut_above"), p.shortest_piece = cutting.get("shortest_piece");
    p.most_pieces = cutting.get("most_pieces"), p.most_cuts = schedule.get("most_cuts");
    const Tensor memory = this->scratch(piece_bytes() + more_bytes);
    const TensorView<> maps = {nullptr, {p.heads * kMapValues, kMapValues, 1, kDim}, true};
    map_states(kMaps, maps, memory, p.most_cuts, p.most_cuts > 0);
    bind(p.cuts, memory, map_bytes());
    bind(p.cut_count, memory, map_bytes() + p.most_cuts * sizeof(Cut));
    return memory;
  }

  int64_t map_bytes() const {
    return kMapValues * params_.most_cuts * params_.heads * sizeof(float);
  }

  // The maps, the cuts and their count.
  int64_t piece_bytes() const {
    const int cuts = params_.most_cuts;
    return cuts ? map_bytes() + round_up(cuts * sizeof(Cut) + sizeof(int), kScratchAlignment) : 0;
  }

  void choose_kernels(const PrefillKernels<P>& kernels, const Record& plan) {
    P& p = params_;
    const int clusters = plan["schedule"].get("clusters");
    if (const int64_t heads = p.heads; p.most_cuts) {
      before_join_ = configure(kernels.pairs, heads * p.most_cuts, kPair);
      join_ = join_kernel(p);
    }
    kernel_ = configure(kernels.pairs, clusters, kPair);

    // Where the GPU has room, each pair gets a third block to solve for it.
    if (p.most_cuts || clusters < p.sequences * p.heads) return;
    try {
      const auto helped = configure(kernels.helped_pairs, clusters, kPair + 1);
      if (clusters <= helped.resident_clusters()) kernel_ = helped, is_helped_ = true;
    } catch (const DoesNotFit&) {  // a MIG slice may hold pairs and nothing larger
    }
  }

  static Kernel<P> configure(KernelEntry<P> entry, int64_t clusters, int size) {
    return {entry.function, {clusters * size, entry.threads, entry.shared_bytes, size}};
  }

  static constexpr int64_t kMapValues = 2 * kDim * kDim;
  static constexpr int kScratchAlignment = 256;

  std::optional<Kernel<P>> before_join_, kernel_;
  std::optional<Kernel<PrefillParams>> join_;
  bool is_helped_ = false;
};

// What a `Chunk` is to each op that takes one.
class Bare : public OnPairs<PrefillParams> {
 protected:
  Bare(const Record& call) : OnPairs(call, state_of(call)) {
    PrefillParams& p = params_;
    bind_operands(call);
    map_tokens(p.q_map, p.q, p.key_heads, tensor("q"));
    map_tokens(p.k_map, p.k, p.key_heads, tensor("k"));
    map_tokens(p.v_map, p.v, p.heads, tensor("v"));
    map_tokens(p.o_map, p.o, p.heads, tensor("o"));
  }

  PrefillKernels<PrefillParams> kernels() const {
    return is_bf16_ ? bf16_prefill_kernels() : fp16_prefill_kernels();
  }
};

class Prefill : public Bare {
 public:
  Prefill(const Record& call, const Record& plan) : Bare(call) {
    PrefillParams& p = params_;
    bind_states(p.final_state, "final_state");
    map_states(kGiven, p.state, tensor(state_of(call)), p.state_rows,
               plan.get<bool>("state_is_mapped"));
    map_states(kFinal, p.final_state, tensor("final_state"), p.sequences,
               plan.get<bool>("final_is_mapped"));
    cut_into_pieces(plan["schedule"]);
    choose_kernels(kernels(), plan);
  }
};

}  // namespace tilewright::gated_delta_rule
