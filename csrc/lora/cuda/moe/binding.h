// Binds the `Update` and the `Apply` of lora/moe/calls.py to their kernels.
#pragma once

#include "csrc/common/cuda/host/binding.h"
#include "csrc/lora/cuda/moe/params.h"

namespace tilewright::lora::moe {

template <class P>
class OnTable : public Binding<P> {
 public:
  void launch(P& p, uintptr_t stream) const { kernel_->launch(p, stream); }

 protected:
  OnTable(const Record& call, const Record& plan) : Binding<P>(call) {
    P& p = this->params_;
    p.pairs = call.get("pairs"), p.top_k = call.get("top_k");
    p.num_experts = call.get("num_experts"), p.cluster = plan.get("cluster");
    const Tensor table = this->bind(p.table.header, this->tensor("table"));
    const auto bind_part = [&](auto*& target, int part) {
      this->bind(target, table, plan["table_starts"].item(part).as<int64_t>() * sizeof(int));
    };
    bind_part(p.table.tiles, 0), bind_part(p.table.groups, 2), bind_part(p.table.order, 3);
  }

  std::optional<Kernel<P>> kernel_;
};

class Update : public OnTable<SortParams> {
 public:
  Update(const Record& call, const Record& plan) : OnTable(call, plan) {
    SortParams& p = params_;
    bind(p.ids, "ids"), bind(p.topk_ids, "topk_ids"), bind(p.adapter_enabled, "adapter_enabled");
    const Tensor expert_map = bind(p.expert_map, "expert_map");
    p.mapped_experts = std::min<int64_t>(expert_map.size(0), INT32_MAX);
    p.max_loras = call.get("max_loras"), p.groups = p.max_loras * p.num_experts;
    if (expert_map && !p.mapped_experts) p.max_loras = 0;  // an empty tensor has no address
    p.tile_bits = __builtin_ctz(plan.get("tile_pairs"));
    p.top_k = std::max(p.top_k, 1);
    const int threads = plan.get("threads"), tokens_per_turn = p.cluster * threads / p.top_k;
    p.pairs_per_turn = tokens_per_turn * p.top_k;
    p.adapter_step = tokens_per_turn * p.ids.strides[0] << p.ids.is_wide;
    p.expert_step = tokens_per_turn * p.topk_ids.strides[0] << p.topk_ids.is_wide;
    kernel_ = sort_kernel(p, threads);
  }
};

class Apply : public OnTable<Params> {
 public:
  Apply(const Record& call, const Record& plan) : OnTable(call, plan) {
    Params& p = params_;
    const Tensor x = bind(p.x, "x");
    if (x.rank() == 2) p.x.strides[1] = 0;
    const Tensor ranks = bind(p.ranks, "ranks");
    p.ranks.strides[0] = ranks.stride(-2), p.ranks.strides[1] = ranks.stride(-1);
    bind(p.y, "y"), bind(p.topk_weights, "topk_weights");
    bind(p.scale, "scale"), bind(p.scales, "scales");
    p.k = x.size(-1), p.rank = tensor("a", 0).size(2), p.accumulate = call.get<bool>("accumulate");
    p.launched_tiles = plan.get("tiles"), p.k_splits = plan.get("k_splits");
    p.block_slices = plan.get("block_slices");

    p.slice_count = call["a"].length();
    if (p.slice_count > kMaxSlices) throw std::length_error("tilewright: too many slices");
    int64_t offset = call.get<int64_t>("offset");
    for (int s = 0; s < p.slice_count; ++s) {
      Slice& slice = p.slices[s];
      bind_weights(slice.a, tensor("a", s));
      slice.columns = bind_weights(slice.b, tensor("b", s)).size(2);
      slice.offset = std::exchange(offset, offset + slice.columns);
    }
    const auto select = x.is("bfloat16") ? bf16_kernel : fp16_kernel;
    kernel_ = select(p, plan.get("tile_pairs"));
  }

 private:
  Tensor bind_weights(Weights& weights, const Tensor& given) {
    weights.adapter = given.stride(0), weights.row = given.stride(2);
    weights.expert = given.size(1) == 1 ? 0 : given.stride(1);
    return bind(weights.data, given);
  }
};

}  // namespace tilewright::lora::moe
