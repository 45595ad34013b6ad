// Binds a `Prolog` of calls.py to its kernels.
#pragma once

#include "csrc/common/cuda/host/binding.h"
#include "csrc/common/cuda/integers.h"
#include "csrc/indexer/cuda/prolog/params.h"

namespace tilewright::indexer {

struct PrologParams {
  ProjectParams project;
  EncodeParams encode;
};

class Prolog : public Binding<PrologParams> {
 public:
  Prolog(const Record& call, const Record& plan) : Binding(call) {
    bind_project(plan["keys"]);
    bind_keys(call, plan);
    bind_queries(plan["queries"]);
    bind_weights();
    project_ = project_kernel(params_.project);
    encode_ = encode_kernel(params_.encode, call.get<bool>("is_neox"), call.has("hadamard_q"));
  }

  void launch(PrologParams& p, uintptr_t stream) const {
    project_->launch(p.project, stream);
    encode_->launch(p.encode, stream);
  }

 private:
  // The tensors of `pack` in layout.py.
  enum Packed { kKeyWeights, kQueryWeights, kColumnScales, kLayerNorm, kHadamards };

  // The last axis makes the columns, and the one or two before it the rows.
  void bind_map(CUtensorMap& map, const Tensor& x, int box_rows) {
    const int64_t rows = x.size(-2) * (x.rank() == 3 ? x.size(0) : 1);
    bind(map, x, map_matrices(x.itemsize, {1, rows, x.size(-1)}, 0, x.stride(-2), box_rows));
  }

  void bind_project(const Record& plan) {
    ProjectParams& p = params_.project;
    const Tensor x = tensor("x"), weights = tensor("packed", kKeyWeights);
    p.plan = {plan.get("blocks"), plan.get("rows"), plan.get("parts"), plan.get("slices")};
    p.tokens = x.size(0), p.columns = weights.size(0), p.runs = weights.size(1) / kRunK;
    p.unit_columns = p.plan.slices == 1 ? p.columns : kSliceColumns;
    bind_map(p.x, x, p.plan.rows), bind_map(p.weights, weights, p.unit_columns);
    const Tensor sums = scratch(sizeof(float) * p.tokens * p.plan.parts * kSumColumns);
    bind(p.sums, sums), bind(params_.encode.keys.sums, sums);
  }

  void bind_keys(const Record& call, const Record& plan) {
    FinishParams& p = params_.encode.keys;
    p.tokens = params_.project.tokens, p.parts = params_.project.plan.parts;
    p.mixes = call.has("hadamard_k"), p.cache_is_aligned = plan.get<bool>("cache_is_aligned");
    p.head_weight_factor = plan.get<float>("head_weight_factor");
    bind(p.eps, "eps"), bind(p.layer_norm, tensor("packed", kLayerNorm));
    bind(p.cos, "cos"), bind(p.sin, "sin"), bind(p.slots, "slots");
    bind(p.k_scale_cache, "k_scale_cache");
    p.heads = bind(p.head_weights, "head_weights").size(1);
    const Tensor cache = bind(p.k_cache, "k_cache");
    p.page = std::max<int>(cache.size(1), 1), p.cache_slots = cache.size(0) * cache.size(1);
  }

  void bind_queries(const Record& plan) {
    EncodeParams& p = params_.encode;
    p.plan = {plan.get("blocks"), plan.get("early_blocks"), plan.get("head_start"),
              plan.get("rows"), plan.get("double_units")};
    p.tokens = p.keys.tokens, p.heads = p.keys.heads, p.m_tiles = ceil_div(p.tokens, p.plan.rows);
    p.keys.share = ceil_div(p.tokens, kConsumers * (p.plan.blocks - p.plan.early_blocks));
    p.keys.batch = std::min(kMTileRows, kSumRows / p.keys.parts);
    const Tensor q_norm = tensor("q_norm");
    p.steps = ceil_div(q_norm.size(1), kStageBytes);
    bind_map(p.q_norm, q_norm, p.plan.rows);
    bind_map(p.cos, tensor("cos"), p.plan.rows), bind_map(p.sin, tensor("sin"), p.plan.rows);
    bind(p.token_scales, "q_norm_scale");
    bind(p.q, "q"), bind(p.q_scale, "q_scale");
  }

  // The first kernel prefetches those of both.
  void bind_weights() {
    EncodeParams& p = params_.encode;
    bind_map(p.weights, tensor("packed", kQueryWeights), kHeadDim);
    bind(p.column_scales, tensor("packed", kColumnScales));
    bind(p.hadamard, tensor("packed", kHadamards), map_hadamard());
    Span* span = params_.project.all_weights;
    for (Packed which : {kKeyWeights, kColumnScales, kHadamards, kQueryWeights}) {
      const Tensor weights = bind(span->data, tensor("packed", which));
      span++->bytes = weights.size(0) * weights.stride(0) * weights.itemsize;
    }
  }

  std::optional<Kernel<ProjectParams>> project_;
  std::optional<Kernel<EncodeParams>> encode_;
};

}  // namespace tilewright::indexer
