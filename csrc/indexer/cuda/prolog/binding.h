// Binds a `Prolog` of calls.py to its kernels: one pair for a few tokens, and one for any number.
#pragma once

#include "csrc/common/cuda/host/binding.h"
#include "csrc/common/cuda/integers.h"
#include "csrc/indexer/cuda/prolog/params.h"

namespace tilewright::indexer {

// The tensors of `pack` in layout.py.
enum PackedTensor { kKeyWeights, kQueryWeights, kWeightScales, kLayerNorm, kHadamards };

// What both pairs share.
template <class Params>
class PrologBinding : public Binding<Params> {
 protected:
  using Binding<Params>::bind;
  using Binding<Params>::tensor;

  explicit PrologBinding(const Record& call) : Binding<Params>(call) {}

  Operands operands() const {
    const Tensor q_norm = tensor("q_norm");
    if (q_norm.is("int8")) return Operands::kInt8;
    return q_norm.is("bfloat16") ? Operands::kBf16 : Operands::kE4m3;
  }

  // The stages of K in a row.
  static int count_steps(const Tensor& x) { return ceil_div(x.size(-1) * x.itemsize, kStageBytes); }

  // The last axis makes the columns, and the one or two before it the rows.
  void bind_map(CUtensorMap& map, const Tensor& x, int box_rows) {
    const int64_t rows = x.size(-2) * (x.rank() == 3 ? x.size(0) : 1);
    bind(map, x, map_matrices(x.itemsize, {1, rows, x.size(-1)}, 0, x.stride(-2), box_rows));
  }

  // All but its sums.
  void bind_finish(FinishParams& p, const Record& call, const Record& plan) {
    const Tensor q = bind(p.queries.codes, "q");
    p.tokens = q.size(0), p.heads = q.size(1);
    p.mixes_queries = call.has("hadamard_q"), p.mixes_keys = call.has("hadamard_k");
    p.power_of_two = call.get<bool>("power_of_two");
    p.head_weight_factor = plan.get<float>("head_weight_factor");
    bind(p.eps, "eps"), bind(p.layer_norm, tensor("packed", kLayerNorm));
    bind(p.queries.scales, operands() == Operands::kInt8 ? "q_scale" : "head_weights");
    bind(p.head_weights, "head_weights");
    bind_rope(p.rope), bind_cache(p.cache);
    p.rope.is_neox = call.get<bool>("is_neox");
    p.cache.is_aligned = plan.get<bool>("cache_is_aligned");
  }

  void bind_scales(OperandScales& scales) {
    scales.blocks = bind(scales.of_tokens, "q_norm_scale").size(1);
    bind(scales.of_weights, tensor("packed", kWeightScales));
  }

 private:
  void bind_rope(Rope& rope) {
    const Tensor cos = bind(rope.cos, "cos");
    bind(rope.sin, "sin"), bind(rope.positions, "positions");
    rope.length = cos.size(0);
    rope.cos.strides[0] *= cos.itemsize, rope.sin.strides[0] *= cos.itemsize;
  }

  void bind_cache(Cache& cache) {
    const Tensor keys = bind(cache.codes, "k_cache");
    cache.page = std::max<int>(keys.size(1), 1), cache.size = keys.size(0) * keys.size(1);
    bind(cache.slots, "slots");
    if (bind(cache.scales, "k_scale_cache")) return;
    // As in pages.py.
    bind(cache.scales.data, keys, keys.size(1) * kHeadDim);
    cache.codes.strides[1] = kHeadDim, cache.codes.strides[3] = 1;
    cache.scales.strides[0] = keys.stride(0) / sizeof(float), cache.scales.strides[1] = 1;
  }
};

struct PrologParams {
  ProjectParams project;
  EncodeParams encode;
};

class Prolog : public PrologBinding<PrologParams> {
 public:
  Prolog(const Record& call, const Record& plan) : PrologBinding(call) {
    bind_finish(params_.encode, call, plan);
    bind_project(plan["keys"]);
    bind_encode(plan["queries"]);
    bind_weights();
    project_ = project_kernel(params_.project);
    encode_ = encode_kernel(params_.encode, operands());
  }

  void launch(PrologParams& p, uintptr_t stream) const {
    project_->launch(p.project, stream);
    encode_->launch(p.encode, stream);
  }

 private:
  void bind_project(const Record& plan) {
    ProjectParams& p = params_.project;
    const Tensor x = tensor("x"), weights = tensor("packed", kKeyWeights);
    p.plan = {plan.get("blocks"), plan.get("rows"), plan.get("parts"), plan.get("slices")};
    p.tokens = x.size(0), p.columns = weights.size(0), p.runs = weights.size(1) / kRunK;
    p.unit_columns = p.plan.slices == 1 ? p.columns : kSliceColumns;
    bind_map(p.x, x, p.plan.rows), bind_map(p.weights, weights, p.unit_columns);
    const Tensor sums = scratch(sizeof(float) * p.tokens * p.plan.parts * kSumColumns);
    bind(p.sums, sums), bind(params_.encode.sums, sums);
  }

  void bind_encode(const Record& plan) {
    EncodeParams& p = params_.encode;
    p.plan = {plan.get("blocks"), plan.get("early_blocks"), plan.get("head_start"),
              plan.get("rows"),   plan.get("double_units"), plan.get("pipelines")};
    p.parts = params_.project.plan.parts, p.m_tiles = ceil_div(p.tokens, p.plan.rows);
    p.share = ceil_div(p.tokens, kConsumers * (p.plan.blocks - p.plan.early_blocks));
    p.batch = std::min(kMTileRows, kSumRows / p.parts);
    const Tensor q_norm = tensor("q_norm");
    p.steps = round_up(count_steps(q_norm), operands() == Operands::kE4m3 ? kGroupSteps : 1);
    bind_map(p.q_norm, q_norm, p.plan.rows), bind_scales(p.scales);
    bind_angles(p.cos, tensor("cos")), bind_angles(p.sin, tensor("sin"));
  }

  // As bytes.
  void bind_angles(CUtensorMap& map, const Tensor& x) {
    if (!x.size(0)) return;
    const int64_t width = x.size(1) * x.itemsize, pitch = x.stride(0) * x.itemsize;
    bind(map, x, map_matrices(1, {1, x.size(0), width}, 0, pitch, params_.encode.plan.rows));
  }

  // The first kernel prefetches those of both.
  void bind_weights() {
    EncodeParams& p = params_.encode;
    bind_map(p.weights, tensor("packed", kQueryWeights), kHeadDim);
    bind(p.hadamard, tensor("packed", kHadamards), map_hadamard());
    Span* span = params_.project.all_weights;
    for (int which : {kKeyWeights, kWeightScales, kHadamards, kQueryWeights}) {
      const Tensor weights = bind(span->data, tensor("packed", which));
      span++->bytes = weights.size(0) * weights.stride(0) * weights.itemsize;
    }
  }

  std::optional<Kernel<ProjectParams>> project_;
  std::optional<Kernel<EncodeParams>> encode_;
};

class FewProlog : public PrologBinding<FewParams> {
 public:
  FewProlog(const Record& call, const Record& plan) : PrologBinding(call) {
    FewParams& p = params_;
    bind_finish(p, call, plan), bind_scales(p.scales);
    bind(p.hadamards, tensor("packed", kHadamards));
    p.weights_are_final = plan.get<bool>("weights_are_final");
    p.is_ordered = plan.get<bool>("is_ordered");
    const int first_bytes = bind_product(p.of_x, "x", kKeyWeights, kSumColumns);
    const int second_bytes = bind_product(p.of_q_norm, "q_norm", kQueryWeights, p.heads * kHeadDim);
    const Tensor sums = scratch(first_bytes + second_bytes);
    bind(p.of_x.sums, sums), bind(p.of_q_norm.sums, sums, first_bytes);
    multiply_ = multiply_few_kernel(p, operands());
    finish_ = finish_few_kernel(p, operands());
  }

  void launch(FewParams& p, uintptr_t stream) const {
    multiply_->launch(p, stream);
    finish_->launch(p, stream);
  }

 private:
  // Returns the bytes of its sums.
  int bind_product(FewProduct& product, const char* name, int weights, int columns) {
    const Tensor tokens = tensor(name);
    bind_map(product.tokens, tokens, params_.tokens);
    bind_map(product.weights, tensor("packed", weights), kMTileRows);
    product.parts = ceil_div(count_steps(tokens), kPartSteps), product.columns = columns;
    return sizeof(float) * params_.tokens * product.parts * columns;
  }

  std::optional<Kernel<FewParams>> multiply_, finish_;
};

}  // namespace tilewright::indexer
