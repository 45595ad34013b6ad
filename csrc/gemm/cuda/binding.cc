// Binds a `GemmCall` of calls.py to a kernel's `Launcher`, and to the reduction of a parallel
// split.
#include "csrc/common/cuda/host/binding.h"

#include "csrc/common/cuda/gemm/launcher.h"
#include "csrc/gemm/cuda/cubin.h"
#include "csrc/gemm/cuda/experts/binding.h"
#include "csrc/gemm/cuda/grouped/binding.h"
#include "csrc/gemm/cuda/int4/binding.h"
#include "csrc/gemm/cuda/reduce.h"

namespace tilewright::gemm {
namespace {

Type type_of(const Record& record, const char* name) {
  return record.choice<Type>(name,
                             {"f64", "f32", "bf16", "f16", "e4m3", "e5m2", "i8", "u8", "i32"});
}

// `code` is a cubin, or the address of a `MakeLauncher`.
Launcher* launcher_of(const Record& code, const Problem& problem) {
  if (PyBytes_Check(code.object().ptr())) return launcher_of_cubin(code.as<std::string>(), problem);
  return reinterpret_cast<MakeLauncher>(code.as<uintptr_t>())(problem);
}

struct Params {
  Problem problem;
  void* scratch;
};

class Gemm : public Binding<Params> {
 public:
  // The plan has a `Choice` of cuda/candidates.py, and its kernel's code.
  Gemm(const Record& call, const Record& plan) : Binding(call) {
    Problem& p = params_.problem;
    const Record choice = plan["choice"], tiling = choice["tiling"];
    bind_problem(choice["problem"], plan);
    p.activation = Activation(call.get("activation"));
    p.splits = choice.get("splits"), p.runs = choice.get("runs");
    p.split_mode = choice.choice<SplitMode>("split_mode", {"serial", "parallel", "stream_k"});
    p.tile_m = tiling.get("rows"), p.tile_n = tiling.get("columns");
    p.cluster_m = tiling.get("down"), p.cluster_n = tiling.get("across");
    partial_type_ = type_of(choice["problem"], "accumulator");

    if (!p.k || p.split_mode == SplitMode::kParallel)
      reduction_ = reduction_kernel(p, partial_type_);
    if (p.k) {
      const Problem first = params_for(call.object(), {}).problem;  // for its alignments
      launcher_.reset(launcher_of(plan["code"], reduction_ ? bare_parts(first, nullptr) : first));
    }
    const int64_t partial_bytes =
        int64_t{parts()} * p.batches * p.m * p.n * bytes_of(partial_type_);
    bind(params_.scratch, scratch(reduction_ ? partial_bytes : launcher_->scratch_bytes()));
  }

  void launch(Params& params, uintptr_t stream) const {
    Problem& p = params.problem;
    p.writes_pairs = takes_pairs(p.out, p.n);
    if (!reduction_) return launcher_->launch(p, params.scratch, stream);
    if (launcher_) launcher_->launch(bare_parts(p, params.scratch), nullptr, stream);
    reduction_->launch({p, params.scratch, parts()}, stream);
  }

 private:
  // If it is transposed, the kernel finds out^T = b^T a^T.
  void bind_problem(const Record& problem, const Record& plan) {
    Problem& p = params_.problem;
    const bool transposed = problem.get<bool>("is_transposed");
    p.is_transposed = transposed, p.batches = problem.get("batches");
    p.m = problem.get("m"), p.n = problem.get("n"), p.k = problem.get("k");
    bind_matrix(p.a, problem["a"], transposed ? "b" : "a");
    bind_matrix(p.b, problem["b"], transposed ? "a" : "b");
    bind_matrix(p.c, problem["c"], "c"), bind_matrix(p.out, problem["out"], "out");
    bind(p.alpha, "alpha"), bind(p.beta, "beta");

    if (problem.get<bool>("has_block_scales")) {
      bind_matrix(p.a_scales, problem["block_scales"].item(0), "scale_a");
      bind_matrix(p.b_scales, problem["block_scales"].item(1), "scale_b");
    } else {
      const Record strides = problem["scale_strides"];
      p.row_scale = {nullptr, strides.item(0).as<int64_t>(), Type::kF32};
      p.column_scale = {nullptr, strides.item(1).as<int64_t>(), Type::kF32};
      bind(p.row_scale.data, tensor(transposed ? "scale_b" : "scale_a"));
      bind(p.column_scale.data, tensor(transposed ? "scale_a" : "scale_b"));
    }
    if (const Tensor given = tensor("bias")) {
      Vector& bias = transposed ? p.row_bias : p.column_bias;
      bias = {nullptr, given.stride(0), type_of(plan, "bias_type")};
      bind(bias.data, given);
    }
  }

  void bind_matrix(Matrix& matrix, const Record& layout, const char* name) {
    matrix = {nullptr, layout.get<int64_t>("batch_stride"), layout.get<int64_t>("row_stride"),
              layout.get<int64_t>("column_stride"), type_of(layout, "type")};
    bind(matrix.data, tensor(name));
  }

  int parts() const { return params_.problem.k ? params_.problem.splits : 0; }

  static bool takes_pairs(const Matrix& out, int n) {
    return n % 2 == 0 && out.has_rows_aligned_to(2 * bytes_of(out.type));
  }

  // The same GEMM with no epilogue, into `partials`.
  Problem bare_parts(const Problem& p, void* partials) const {
    Problem bare = p;
    bare.c = {}, bare.out = {partials, int64_t{p.m} * p.n, p.n, 1, partial_type_};
    bare.row_scale = bare.column_scale = bare.row_bias = bare.column_bias = {};
    bare.alpha = 1, bare.activation = Activation::kNone;
    bare.writes_pairs = takes_pairs(bare.out, p.n);
    return bare;
  }

  Type partial_type_;
  std::unique_ptr<Launcher> launcher_;
  std::optional<Kernel<Reduction>> reduction_;
};

}  // namespace

PYBIND11_MODULE(_gemm_cuda, module) {
  define_common(module);
  define_op<Gemm>(module, "gemm");
  define_op<w4::Gemm>(module, "gemm_int4");
  define_op<grouped::GroupedGemm>(module, "grouped_gemm");
  define_op<Quantize>(module, "quantize");
  define_op<QuantizeForExperts>(module, "quantize_for_experts");
  define_op<DispatchTokens>(module, "dispatch_tokens");
  define_op<GatedActivation>(module, "gated_activation");
  define_op<SortByExpert>(module, "sort_by_expert");
  define_op<CombineExperts>(module, "combine_experts");
}

}  // namespace tilewright::gemm
