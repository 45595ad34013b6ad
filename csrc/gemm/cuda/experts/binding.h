// Binds the calls of the small ops around a grouped GEMM to their kernels.
#pragma once

#include "csrc/common/cuda/host/binding.h"
#include "csrc/gemm/cuda/experts/routing.h"
#include "csrc/gemm/cuda/quantize.h"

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

struct Quantize : OneKernel<Quantization> {
  Quantize(const Record& call, const Record& plan) : OneKernel(call) {
    Quantization& q = params_;
    const Tensor x = bind(q.x, "x"), scales = bind(q.scales, "scales");
    bind(q.codes, "codes"), bind(q.live_rows, "live_rows");
    const Tensor scatter = bind(q.scatter, "scatter");
    q.groups_in_row = scales.size(1), q.groups = x.size(0) * scales.size(1);
    q.length = plan.get("length"), q.in_vectors = plan.get<bool>("in_vectors");
    q.power_of_two = call.get<bool>("power_of_two");
    q.gate = gate_of(call), q.rows = x.size(0);
    q.copies = scatter.size(1), q.code_rows = scales.size(0);
    kernel_ = plan.get<bool>("for_experts") ? experts_quantization_kernel(q, x.is("bfloat16"))
                                            : quantization_kernel(q, x.is("bfloat16"));
  }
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

struct SortByExpert : OneKernel<Sorting> {
  SortByExpert(const Record& call, const Record& plan) : OneKernel(call) {
    Sorting& p = params_;
    p.top_k = bind(p.topk_ids, "topk_ids").size(1), p.pairs = bind(p.gather, "gather").size(0);
    p.mapped_experts = bind(p.expert_map, "expert_map").size(0);
    p.experts = bind(p.offsets, "offsets").size(0) - 1;
    bind(p.places, "places");
    p.warps = plan.get("warps"), p.turns = plan.get("turns");
    kernel_ = sorting_kernel(p, plan.get("blocks"));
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
