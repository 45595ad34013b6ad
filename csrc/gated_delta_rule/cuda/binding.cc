// Binds a `Recurrent`, a `Chunk` and a `Step` to their kernels.
#include "csrc/common/cuda/host/binding.h"

#include "csrc/gated_delta_rule/cuda/params.h"

namespace tilewright::gated_delta_rule {
namespace {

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
    bind(p.k, "k"), bind(p.scale, "scale");
    p.batches = q.size(0), p.tokens = q.size(1), p.key_heads = q.size(2), p.heads = v.size(2);
    p.sequences = call.get("sequences");
    p.normalises = call.get<bool>("use_qk_l2norm_in_kernel");
    p.beta_is_logit = call.get<bool>("use_beta_sigmoid_in_kernel");
  }

  Tensor bind_states(TensorView<>& view, const char* name) {
    const Tensor given = bind(view, name);
    if (state_v_first_) std::swap(view.strides[2], view.strides[3]);
    return given;
  }

  const bool state_v_first_;
  bool is_bf16_;
};

class Decode : public Rule<Params> {
 public:
  Decode(const Record& call, const Record&) : Rule(call, "state") {
    bind_operands(call);
    kernel_ = decode_kernel(params_, is_bf16_);
  }

  void launch(Params& p, uintptr_t stream) const { kernel_->launch(p, stream); }

 private:
  std::optional<Kernel<Params>> kernel_;
};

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

}  // namespace

PYBIND11_MODULE(_gated_delta_rule_cuda, module) {
  define_common(module);
  define_op<Decode>(module, "decode");
  define_op<Step>(module, "step");
  define_op<Prefill>(module, "prefill");
}

}  // namespace tilewright::gated_delta_rule
