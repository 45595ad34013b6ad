// Binds the calls of the small ops around a grouped GEMM to their kernels.
#pragma once

#include "csrc/common/cuda/host/binding.h"
#include "csrc/gemm/cuda/experts/rows.h"

namespace tilewright::gemm {

template <class Params>
class OneKernel : public Binding<Params> {
 public:
  void launch(Params& params, uintptr_t stream) const { kernel_->launch(params, stream); }

 protected:
  using Binding<Params>::Binding;

  std::optional<Kernel<Params>> kernel_;
};

inline Gate gate_of(const Record& call) {
  if (!call.has("activation")) return Gate::kNone;
  return call.choice<Gate>("activation", {"silu", "gelu", "gelu_tanh"});
}

// What the ops' bindings share with `DispatchTokens`.
template <class Params>
class Fields : public OneKernel<Params> {
 protected:
  using OneKernel<Params>::OneKernel;

  void bind_sorting(Sorting& p) {
    const Tensor ids = this->bind(p.topk_ids, "topk_ids");
    p.top_k = ids.size(1), p.pairs = ids.size(0) * ids.size(1);
    const Tensor map = this->bind(p.expert_map, "expert_map");
    p.has_map = bool(map), p.mapped_experts = map.size(0);
    p.experts = this->bind(p.offsets, "offsets").size(0) - 1;
    this->bind(p.gather, "gather"), this->bind(p.places, "places");
  }

  // Returns whether x is bf16.
  bool bind_quantization(Quantization& q, const Record& call, const Record& plan) {
    const Tensor x = this->bind(q.x, "x");
    this->bind(q.codes, "codes"), this->bind(q.scales, "scales");
    q.groups_in_row = plan.get("groups_in_row"), q.groups = x.size(0) * q.groups_in_row;
    q.power_of_two = call.get<bool>("power_of_two");
    return x.is("bfloat16");
  }

  bool bind_rows(ExpertRows& q, const Record& call, const Record& plan, const char* scatter_name) {
    const Tensor scatter = this->bind(q.scatter, scatter_name);
    this->bind(q.live_rows, "live_rows");
    q.gate = gate_of(call), q.has_scatter = bool(scatter), q.copies = scatter.size(1);
    q.rows = this->tensor("x").size(0), q.code_rows = this->tensor("codes").size(0);
    return bind_quantization(q, call, plan);
  }
};

struct Quantize : Fields<Quantization> {
  Quantize(const Record& call, const Record& plan) : Fields(call) {
    const bool is_bf16 = bind_quantization(params_, call, plan);
    params_.length = plan.get("length"), params_.in_vectors = plan.get<bool>("in_vectors");
    kernel_ = quantization_kernel(params_, is_bf16);
  }
};

struct QuantizeForExperts : Fields<ExpertRows> {
  QuantizeForExperts(const Record& call, const Record& plan) : Fields(call) {
    const bool is_bf16 = bind_rows(params_, call, plan, "scatter");
    kernel_ = rows_kernel(params_, is_bf16);
  }
};

struct SortByExpert : Fields<Sorting> {
  SortByExpert(const Record& call, const Record&) : Fields(call) {
    bind_sorting(params_);
    kernel_ = sorting_kernel(params_);
  }
};

class DispatchTokens : public Fields<Dispatch> {
 public:
  DispatchTokens(const Record& call, const Record& plan) : Fields(call) {
    bind_sorting(params_.sorting);
    const bool spreads = !call.has("gather");
    const bool is_bf16 = bind_rows(params_.rows, call, plan, spreads ? "places" : "scatter");
    if (!spreads && params_.sorting.pairs <= kFewPairs) {
      kernel_ = dispatch_kernel(params_, is_bf16);
    } else {
      sort_ = sorting_kernel(params_.sorting), rows_ = rows_kernel(params_.rows, is_bf16);
    }
  }

  void launch(Dispatch& p, uintptr_t stream) const {
    if (kernel_) return kernel_->launch(p, stream);
    sort_->launch(p.sorting, stream), rows_->launch(p.rows, stream);
  }

 private:
  std::optional<Kernel<Sorting>> sort_;
  std::optional<Kernel<ExpertRows>> rows_;
};

struct GatedActivation : OneKernel<Gating> {
  GatedActivation(const Record& call, const Record&) : OneKernel(call) {
    Gating& p = params_;
    const Tensor out = bind(p.out, "out");
    bind(p.x, "x"), bind(p.live_rows, "live_rows");
    p.rows = out.size(0), p.vectors_in_row = out.size(1) / 8, p.gate = gate_of(call);
    kernel_ = gating_kernel(p, out.is("bfloat16"));
  }
};

struct CombineExperts : OneKernel<Combination> {
  CombineExperts(const Record& call, const Record&) : OneKernel(call) {
    Combination& p = params_;
    const Tensor out = bind(p.out, "out");
    p.rows = bind(p.parts, "parts").size(0), p.top_k = bind(p.places, "places").size(1);
    bind(p.weights, "weights");
    p.tokens = out.size(0), p.columns = out.size(1);
    kernel_ = combination_kernel(p, out.is("bfloat16"));
  }
};

}  // namespace tilewright::gemm
