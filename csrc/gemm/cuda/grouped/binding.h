// Binds a `GroupedCall` of grouped/calls.py to its kernel.
#pragma once

#include "csrc/common/cuda/host/binding.h"
#include "csrc/gemm/cuda/grouped/problem.h"

namespace tilewright::gemm::grouped {

struct Arguments {
  Problem problem;
  void* scratch;
};

class GroupedGemm : public Binding<Arguments> {
 public:
  GroupedGemm(const Record& call, const Record& plan) : Binding(call) {
    Problem& p = params_.problem;
    const Tensor a = bind_rows(p.a, "a"), b = bind_columns(p.b, "b");
    p.batches = b.size(0), p.k = b.size(1), p.n = b.size(2), p.m = plan.get("rows");
    p.a_rows = plan.get("a_rows"), p.out_rows = bind_rows(p.out, "out").size(0);
    bind_rows(p.a_scales, "scale_a"), bind_columns(p.b_scales, "scale_b");
    bind(p.offsets, "offsets"), bind(p.gather, "gather"), bind(p.scatter, "scatter");
    bind(p.weights, "weights");
    p.out.type = tensor("out").is("bfloat16") ? Type::kBf16 : Type::kF16;
    p.tile_m = plan.get("tile_rows"), p.tile_n = plan.get("tile_columns");
    p.deals_on_demand = plan.get<bool>("deals_on_demand");
    p.has_long_groups = plan.get<bool>("has_long_groups");
    p.copies_a = plan.get<bool>("copies_a");
    p.fetches_ahead = plan.get<bool>("fetches_ahead");

    p.a.type = p.b.type = a.is("bfloat16")  ? Type::kBf16
                          : a.is("float16") ? Type::kF16
                                            : Type::kE4m3;
    launcher_ = a.is("bfloat16")  ? make_launcher<Type::kBf16>(p)
                : a.is("float16") ? make_launcher<Type::kF16>(p)
                                  : make_launcher<Type::kE4m3>(p);
    bind(params_.scratch, scratch(launcher_->scratch_bytes()));
  }

  void launch(Arguments& arguments, uintptr_t stream) const {
    launcher_->launch(arguments.problem, arguments.scratch, stream);
  }

 private:
  Tensor bind_rows(Matrix& matrix, const char* name) {
    const Tensor given = bind(matrix.data, tensor(name));
    matrix.row_stride = given.stride(0), matrix.column_stride = given.stride(1);
    return given;
  }

  // Of a tensor [groups, k, n].
  Tensor bind_columns(Matrix& matrix, const char* name) {
    const Tensor given = bind(matrix.data, tensor(name));
    matrix.batch_stride = given.stride(0);
    matrix.row_stride = given.stride(2), matrix.column_stride = given.stride(1);
    return given;
  }

  std::unique_ptr<LauncherOf<Problem>> launcher_;
};

}  // namespace tilewright::gemm::grouped
