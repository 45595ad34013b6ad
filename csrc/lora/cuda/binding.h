// Binds a `Shrink`, an `Expand` or an `Apply` of calls.py to the launches of its schedule.
#pragma once

#include "csrc/common/cuda/host/binding.h"
#include "csrc/lora/cuda/params.h"

namespace tilewright::lora {

inline Strides strides_of(const Tensor& tensor) {
  return {tensor.stride(0), tensor.stride(-2), tensor.stride(-1)};
}

// One of the named tuples of cuda/config.py, each of which has some of the fields.
inline Step step_of(const Record& step) {
  const Record predicate = step["predicate"], order = step["sum_order"];
  return {{predicate.get("slope"), predicate.get("bias"), predicate.get("least"),
           predicate.get("most"), predicate.get("spread")},
          {order.get("chains"), order.get("chain_k"), order.get("bundles")},
          step.get("cluster", 0),
          step.get("blocks", 0),
          step.get("blocks_per_tile", 0),
          step.get("useful_blocks", 0),
          step.get("prefetches", false),
          step.get("balances", false),
          step.get("narrow", false),
          step.get("spans_per_block", 0)};
}

// `P` is `Params`, or more.
template <class P>
class Lora : public Binding<P> {
 public:
  Lora(const Record& call, const Record& plan)
      : Lora(call, plan,
             !call.has("b")   ? Stages::kShrink
             : !call.has("a") ? Stages::kExpand
                              : Stages::kBoth) {}

  void launch(Params& p, uintptr_t stream) const { launch(launches_, p, stream); }

 protected:
  using Binding<P>::params_, Binding<P>::bind, Binding<P>::tensor, Binding<P>::scratch;

  struct Launches {
    Stages stages;
    std::vector<std::pair<Step, Kernel<Params>>> steps;
    bool has_prefill_expand = false;
  };

  // The plan's `launches` do the `stages`.
  Lora(const Record& call, const Record& plan, Stages stages) : Binding<P>(call) {
    Params& p = params_;
    p.tokens = call.get("tokens"), p.rank = plan.get("rank");
    p.slice_count = plan.get("slices");
    if (p.slice_count > kMaxSlices) throw std::length_error("tilewright: too many slices");
    p.accumulate = call.get("accumulate", true);
    const Tensor ranks = bind(p.ranks, tensor("ranks"));
    p.ranks_slice_stride = ranks.stride(-2), p.ranks_adapter_stride = ranks.stride(-1);
    bind_table(plan["table_starts"]);
    if (call.has("a")) bind_shrink(call.get<bool>("packed"), plan.get("first_slice"));
    if (call.has("b")) bind_expand(call.has("y") ? "y" : "out", call.get<int64_t>("offset", 0));

    is_bf16_ = tensor(call.has("a") ? "x" : "y").is("bfloat16");
    launches_ = prepare(plan["launches"], stages);
    p.hidden_in_vectors = plan.get<bool>("hidden_in_vectors");
    call.has("hidden")
        ? bind_hidden()
        : bind_intermediate(launches_.has_prefill_expand || stages == Stages::kShrink);
  }

  Launches prepare(const Record& records, Stages stages) const {
    Launches launches = {stages};
    for (const Record launch : records.object()) {
      const Variant variant = launch.choice<Variant>(
          "variant", {"decode_fast_path", "decode", "decode_strided", "decode_leading",
                      "prefill_shrink", "prefill_expand", "clear_padding"});
      Params own = params_;
      own.stages = stages;
      if (launch.has("step")) static_cast<Step&>(own) = step_of(launch["step"]);
      const auto kernel =
          (is_bf16_ ? bf16_kernel : fp16_kernel)(own, variant, launch.get<int64_t>("tiles"));
      launches.steps.emplace_back(own, kernel);
      launches.has_prefill_expand |= variant == Variant::kPrefillExpand;
    }
    return launches;
  }

  static void launch(const Launches& launches, Params& p, uintptr_t stream) {
    p.stages = launches.stages;
    for (const auto& [step, kernel] : launches.steps) {
      static_cast<Step&>(p) = step;
      kernel.launch(p, stream);
    }
  }

  Tensor intermediate_;

 private:
  void bind_table(const Record& starts) {
    Params& p = params_;
    const Tensor table = bind(p.header, tensor("table"));
    const auto start = [&](int part) { return starts.item(part).as<int64_t>() * sizeof(int); };
    bind(p.tiles[kSmallTile], table, start(0)), bind(p.tiles[kLargeTile], table, start(1));
    bind(p.ids, table, start(2)), bind(p.order, table, start(3));
  }

  void bind_shrink(bool is_packed, int first_slice) {
    Params& p = params_;
    const Tensor x = bind(p.x, tensor("x"));
    p.k = x.size(1), p.x_strides = strides_of(x);
    bind(p.scale, "scale");
    p.scales_stride = bind(p.scales, tensor("scales")).stride(0);
    for (int s = 0; s < p.slice_count; ++s) {
      Slice& slice = p.slices[s];
      slice.a_strides = strides_of(bind(slice.a, tensor("a", is_packed ? 0 : s)));
      slice.packed_before = is_packed ? first_slice + s : 0;
    }
  }

  void bind_expand(const char* y, int64_t column) {
    Params& p = params_;
    p.y_strides = strides_of(bind(p.y, tensor(y)));
    for (int s = 0; s < p.slice_count; ++s) {
      Slice& slice = p.slices[s];
      const Tensor b = bind(slice.b, tensor("b", s));
      slice.b_strides = strides_of(b), slice.columns = b.size(-2);
      slice.y_offset = column * p.y_strides.column;
      column += slice.columns;
    }
  }

  void bind_hidden() {
    const Tensor hidden = bind(params_.hidden, tensor("hidden"));
    params_.hidden_strides = strides_of(hidden), params_.hidden_is_fp32 = hidden.is("float32");
  }

  // In the type of intermediate.cuh. It passes through memory only between two kernels.
  void bind_intermediate(bool is_in_memory) {
    Params& p = params_;
    p.hidden_strides = {int64_t{p.tokens} * p.rank, p.rank, 1}, p.hidden_is_fp32 = !is_bf16_;
    if (is_in_memory)
      intermediate_ =
          bind(p.hidden, scratch(p.slice_count * p.hidden_strides.outer * (is_bf16_ ? 2 : 4)));
  }

  bool is_bf16_;
  Launches launches_;
};

}  // namespace tilewright::lora
