// Binds an `Int4Call` of ops/gemm/int4/calls.py to its kernel, and to the copy of a that it may
// need.
#pragma once

#include "csrc/common/cuda/host/binding.h"
#include "csrc/common/cuda/integers.h"
#include "csrc/gemm/cuda/int4/problem.h"
#include "csrc/gemm/cuda/reduce.h"

namespace tilewright::gemm::w4 {

struct Params {
  Problem problem;
  Gather gather;
  void* scratch;
};

class Gemm : public Binding<Params> {
 public:
  // The plan has a `Choice` of ops/gemm/int4/cuda/tuning.py.
  Gemm(const Record& call, const Record& plan) : Binding(call) {
    Problem& p = params_.problem;
    const Record choice = plan["choice"];
    const Tensor a = tensor("a"), out = tensor("out");
    p.batches = 1, p.m = a.size(0), p.n = out.size(1), p.k = a.size(1);
    p.layout = {kStepK / call.get("group"), call.get<bool>("has_zeros")};
    p.alpha = 1, p.activation = Activation(call.get("activation"));
    p.tile_m = choice.get("tokens"), p.tile_n = choice.get("columns");
    p.splits = choice.get("splits"), p.runs = choice.get("runs");
    p.is_persistent = choice.get<bool>("is_persistent");
    p.blocks_per_sm = choice.get("blocks_per_sm");
    p.split_mode = choice.get<bool>("streams") ? SplitMode::kStreamK : SplitMode::kSerial;
    bind_matrix(p.out, out), bind(p.b.data, tensor("records"));
    if (const Tensor bias = bind(p.column_bias.data, tensor("bias")))
      p.column_bias.stride = bias.stride(0), p.column_bias.type = type_of(bias);
    if (!p.k) {
      epilogue_alone_ = reduction_kernel(p, Type::kF32);
      return;
    }

    const bool gathers = plan.get<bool>("gathers");
    gathers ? bind_gather(a) : bind_matrix(p.a, a);
    const auto make = a.is("bfloat16") ? bf16_launcher : fp16_launcher;
    launcher_ = make(params_for(call.object(), {}).problem);

    const int64_t copy_bytes = gathers ? p.m * p.a.row_stride * a.itemsize : 0;
    const Tensor memory = scratch(copy_bytes + launcher_->scratch_bytes());
    if (gathers) bind(p.a.data, memory), bind(params_.gather.to.data, memory);
    bind(params_.scratch, memory, copy_bytes);
  }

  void launch(Params& params, uintptr_t stream) const {
    Problem& p = params.problem;
    p.writes_pairs = p.n % 2 == 0 && p.out.has_rows_aligned_to(2 * bytes_of(p.out.type));
    if (epilogue_alone_) return epilogue_alone_->launch({p}, stream);
    if (gather_) gather_->launch(params.gather, stream);
    launcher_->launch(p, params.scratch, stream);
  }

 private:
  static Type type_of(const Tensor& tensor) {
    return tensor.is("bfloat16") ? Type::kBf16 : tensor.is("float16") ? Type::kF16 : Type::kF32;
  }

  void bind_matrix(Matrix& matrix, const Tensor& given) {
    matrix = {nullptr, 0, given.stride(0), given.stride(1), type_of(given)};
    bind(matrix.data, given);
  }

  void bind_gather(const Tensor& a) {
    Problem& p = params_.problem;
    Gather& g = params_.gather;
    bind_matrix(g.from, a), bind(g.order, tensor("order"));
    p.a = g.to = {nullptr, 0, round_up(p.k, kStepK), 1, g.from.type};
    g.m = p.m, g.k = p.k;
    gather_ = gather_kernel(g);
  }

  Launcher launcher_;
  std::optional<Kernel<Gather>> gather_;
  std::optional<Kernel<Reduction>> epilogue_alone_;
};

}  // namespace tilewright::gemm::w4
