// Binds the prefills to their kernels: a `Chunk` of the bare rule, and a `Prefill` of the delta
// net.
#pragma once

#include "csrc/gated_delta_rule/cuda/binding.h"
#include "csrc/gated_delta_rule/cuda/prefill/params.h"

namespace tilewright::gated_delta_rule {

template <class P>
class Chunked : public Rule<P> {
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

  // Returns the scratch, which has `more_bytes` after the maps of the pieces.
  Tensor cut_into_pieces(const Record& schedule, int64_t more_bytes = 0) {
    P& p = params_;
    p.cut_above = schedule.get("cut_above"), p.piece_tokens = schedule.get("piece_tokens");
    p.cuts = schedule.get("cuts");
    const Tensor memory = this->scratch(map_bytes() + more_bytes);
    const TensorView<> maps = {nullptr, {p.heads * kMapValues, kMapValues, 1, kDim}, true};
    map_states(kMaps, maps, memory, p.cuts, p.cuts > 0);
    return memory;
  }

  int64_t map_bytes() const { return kMapValues * params_.cuts * params_.heads * sizeof(float); }

  void choose_kernels(const PrefillKernels<P>& kernels, const Record& plan) {
    P& p = params_;
    const int clusters = plan["schedule"].get("clusters");
    if (const int64_t heads = p.heads; p.cuts) {
      before_join_ = configure(kernels.pairs, heads * p.cuts, kPair);
      join_ = join_kernel(p);
    }
    kernel_ = configure(kernels.pairs, clusters, kPair);

    // Where the GPU has room, each pair gets a third block to solve for it.
    if (p.cuts || clusters < p.sequences * p.heads) return;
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

  std::optional<Kernel<P>> before_join_, kernel_;
  std::optional<Kernel<PrefillParams>> join_;
  bool is_helped_ = false;
};

// What a `Chunk` is to each op that takes one.
class Bare : public Chunked<PrefillParams> {
 protected:
  Bare(const Record& call) : Chunked(call, state_of(call)) {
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
  Chain(const Record& call, const Record& plan) : Binding(call) {
    ChainParams& p = params_;
    bind(p.maps, "maps"), bind(p.start, "start");
    const Tensor states = bind(p.states, "states");
    p.sequences = states.size(0), p.steps = states.size(1);
    p.heads = states.size(2), p.columns = states.size(3);
    p.groups = plan.get("groups");
    kernel_ = chain_kernel(p);
  }

  void launch(ChainParams& p, uintptr_t stream) const { kernel_->launch(p, stream); }

 private:
  std::optional<Kernel<ChainParams>> kernel_;
};

class NetPrefill : public Chunked<NetParams> {
 public:
  NetPrefill(const Record& call, const Record& plan) : Chunked(call, "state") {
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
    bind(p.q.data, memory, map_bytes());
    map_tokens(p.q_map, p.q, p.key_heads, memory, map_bytes());
    map_tokens(p.k_map, p.q, p.key_heads, memory, map_bytes() + query_bytes);
    map_tokens(p.v_map, p.o, p.heads, tensor("o"));
    map_tokens(p.o_map, p.o, p.heads, tensor("o"));
    map_tokens(p.z_map, {nullptr, {0, p.z.strides[0], p.z.strides[1]}}, p.heads, tensor("z"));
    convolve_ = convolve_kernel(p);
    choose_kernels(net_prefill_kernels(), plan);
    if (!is_helped_) norm_ = gated_norm_kernel(p);
  }

  void launch(NetParams& p, uintptr_t stream) const {
    convolve_->launch(p, stream);
    Chunked::launch(p, stream);
    if (norm_) norm_->launch(p, stream);
  }

 private:
  std::optional<Kernel<NetParams>> convolve_, norm_;
};

}  // namespace tilewright::gated_delta_rule
