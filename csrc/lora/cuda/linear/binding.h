// Binds a `Linear` of linear/calls.py to its LoRA kernels and its GEMM. Besides what those kernels
// need, the plan has a `Fused` of linear/cuda/config.py.
#pragma once

#include "csrc/common/cuda/integers.h"
#include "csrc/lora/cuda/binding.h"
#include "csrc/lora/cuda/linear/problem.h"

namespace tilewright::lora::linear {

template <class Problem>
struct LayerParams : Params {
  Problem layer;  // whose own `lora` is filled in at each launch
};

template <class Problem>
class Layer : public Lora<LayerParams<Problem>> {
  using Base = Lora<LayerParams<Problem>>;

 public:
  void launch(LayerParams<Problem>& p, uintptr_t stream) const {
    Base::launch(p, stream);
    p.layer.lora = p;
    gemm_->launch(p.layer, nullptr, stream);
    Base::launch(expands_, p, stream);
  }

 protected:
  using Base::params_, Base::bind, Base::tensor;

  Layer(const Record& call, const Record& plan, Stages ahead)
      : Base(call, plan, ahead),
        expands_(Base::prepare(plan["fused"]["expands"], Stages::kExpand)) {
    Problem& p = params_.layer;
    const Record choice = plan["fused"]["choice"], tiling = choice["tiling"];
    p.batches = 1, p.m = params_.tokens, p.n = tensor("weight").size(0), p.k = params_.k;
    bind_matrix(p.a, "x"), bind_matrix(p.b, "weight"), bind_matrix(p.out, "out");
    p.column_bias = {nullptr, tensor("bias").stride(0), gemm::Type::kBf16};
    bind(p.column_bias.data, tensor("bias"));
    p.alpha = 1, p.writes_pairs = true, p.splits = choice.get("splits");
    p.tile_m = tiling.get("rows"), p.tile_n = tiling.get("columns");
    p.cluster_m = tiling.get("down"), p.cluster_n = tiling.get("across");
  }

  Launcher<Problem> gemm_;

 private:
  // A lone row may have any stride.
  void bind_matrix(gemm::Matrix& matrix, const char* name) {
    const Tensor given = tensor(name);
    matrix = {nullptr, 0, given.size(0) > 1 ? given.stride(0) : given.size(1), 1,
              gemm::Type::kBf16};
    bind(matrix.data, given);
  }

  typename Base::Launches expands_;
};

// See add.cuh.
class Adding : public Layer<AddProblem> {
 public:
  Adding(const Record& call, const Record& plan) : Layer(call, plan, Stages::kBoth) {
    const AddProblem& p = params_.layer;
    const Record fused = plan["fused"];
    WeightRuns& runs = params_.weight_runs;
    runs.row_stride = p.b.row_stride, runs.rows = fused.get("first_columns");
    runs.runs = p.splits, runs.run_k = p.k / 64 / p.splits * 64, runs.last = p.k - 1;
    bind(runs.data, tensor("weight"));
    gemm_ = add_launcher(p, fused["choice"]["kernel"].get<std::string>("schedule") == "swap_ab");
  }
};

// See expand.cuh.
class Expanding : public Layer<ExpandProblem> {
 public:
  Expanding(const Record& call, const Record& plan) : Layer(call, plan, Stages::kShrink) {
    const Params& lora = params_;
    ExpandProblem& p = params_.layer;
    const int adapters = call.get("max_loras");
    if (adapters > p.kMaxAdapters) throw std::length_error("tilewright: too many adapters");
    p.unfused_spread = plan["fused"].get("unfused_spread");
    p.box_ranks = std::min(round_up(lora.rank, 16), 64);
    const auto map = [&](int count, int rows, Strides strides, uint32_t box_rows) {
      return map_tensor<3>(2, {count, rows, lora.rank}, {strides.outer, strides.row, 1},
                           {1, box_rows, uint32_t(p.box_ranks)});
    };
    bind(p.hidden_map, intermediate_, map(lora.slice_count, p.m, lora.hidden_strides, p.tile_m));
    for (int s = 0; s < lora.slice_count; ++s) {
      const Slice& slice = lora.slices[s];
      bind(p.b_maps[s], tensor("b", s), map(adapters, slice.columns, slice.b_strides, p.tile_n));
    }
    gemm_ = expand_launcher(p);
  }
};

}  // namespace tilewright::lora::linear
