// Binds a `Shrink`, an `Expand` or an `Apply` of calls.py to the launches of its schedule.
#include "csrc/common/cuda/host/binding.h"

#include "csrc/lora/cuda/params.h"

namespace tilewright::lora {
namespace {

Strides strides_of(const Tensor& tensor) {
  return {tensor.stride(0), tensor.stride(-2), tensor.stride(-1)};
}

// One of the named tuples of cuda/config.py, each of which has some of the fields.
Step step_of(const Record& step) {
  const Record predicate = step["predicate"], order = step["sum_order"];
  return {{predicate.get("slope"), predicate.get("bias"), predicate.get("least"),
           predicate.get("most")},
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

class Lora : public Binding<Params> {
 public:
  Lora(const Record& call, const Record& plan) : Binding(call) {
    Params& p = params_;
    const bool shrinks = call.has("a"), expands = call.has("b");
    p.stages = !expands ? Stages::kShrink : !shrinks ? Stages::kExpand : Stages::kBoth;
    p.tokens = call.get("tokens"), p.rank = plan.get("rank");
    p.slice_count = plan.get("slices");
    if (p.slice_count > kMaxSlices) throw std::length_error("tilewright: too many slices");
    p.accumulate = call.get("accumulate", true);
    const Tensor ranks = bind(p.ranks, tensor("ranks"));
    p.ranks_slice_stride = ranks.stride(-2), p.ranks_adapter_stride = ranks.stride(-1);
    bind_table(plan["table_starts"]);
    if (shrinks) bind_shrink(call.get<bool>("packed"), plan.get("first_slice"));
    if (expands) bind_expand(call.get<int64_t>("offset"));

    const bool is_bf16 = tensor(shrinks ? "x" : "y").is("bfloat16");
    bool has_prefill_expand = false;
    for (const Record launch : plan["launches"].object()) {
      const Variant variant =
          launch.choice<Variant>("variant", {"decode_fast_path", "decode", "decode_strided",
                                             "prefill_shrink", "prefill_expand", "clear_padding"});
      Params own = p;
      if (launch.has("step")) static_cast<Step&>(own) = step_of(launch["step"]);
      const auto kernel =
          (is_bf16 ? bf16_kernel : fp16_kernel)(own, variant, launch.get<int64_t>("tiles"));
      launches_.emplace_back(own, kernel);
      has_prefill_expand |= variant == Variant::kPrefillExpand;
    }
    p.hidden_in_vectors = plan.get<bool>("hidden_in_vectors");
    p.stages == Stages::kBoth ? bind_intermediate(is_bf16, has_prefill_expand) : bind_hidden();
  }

  void launch(Params& p, uintptr_t stream) const {
    for (const auto& [step, kernel] : launches_) {
      static_cast<Step&>(p) = step;
      kernel.launch(p, stream);
    }
  }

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

  void bind_expand(int64_t column) {
    Params& p = params_;
    p.y_strides = strides_of(bind(p.y, tensor("y")));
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

  // In the type of intermediate.cuh. It passes through memory only between the prefill kernels.
  void bind_intermediate(bool is_bf16, bool is_in_memory) {
    Params& p = params_;
    p.hidden_strides = {int64_t{p.tokens} * p.rank, p.rank, 1}, p.hidden_is_fp32 = !is_bf16;
    if (is_in_memory)
      bind(p.hidden, scratch(p.slice_count * p.hidden_strides.outer * (is_bf16 ? 2 : 4)));
  }

  std::vector<std::pair<Step, Kernel<Params>>> launches_;
};

}  // namespace

PYBIND11_MODULE(_lora_cuda, module) {
  define_common(module);
  define_op<Lora>(module, "lora");
}

}  // namespace tilewright::lora
