// Python fills in a `Problem` once per signature, and a launch reads only addresses, alpha and
// beta.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <memory>
#include <optional>

#include "csrc/common/cuda/host/call.h"
#include "csrc/common/cuda/host/signature.h"
#include "csrc/gemm/cuda/reduce.h"

namespace tilewright::gemm {
namespace {

namespace py = pybind11;

class Gemm {
 public:
  // `make_launcher` is the address of a `MakeLauncher`, which is not called if K is 0. `acc` is
  // the type of partial sums. With `transposed`, the problem is out^T = b^T a^T.
  Gemm(const Problem& problem, uintptr_t make_launcher, int acc, bool transposed, int device,
       py::object stream)
      : problem_(problem), acc_(static_cast<Type>(acc)), transposed_(transposed), stream_(stream) {
    if (problem.k) launcher_.reset(reinterpret_cast<MakeLauncher>(make_launcher)(problem, device));
    if (!problem.k || problem.split_mode == SplitMode::kParallel) {
      reduction_ = reduction_kernel(problem, acc_, device);
    }
  }

  int64_t scratch_bytes() const {
    const Problem& p = problem_;
    return reduction_ ? int64_t{parts()} * p.batches * p.m * p.n * bytes_of(acc_)
                      : launcher_->scratch_bytes();
  }

  // `call` is a `GemmCall`, and `scratch` a tensor of `scratch_bytes`, or None if those are 0.
  void run(py::handle call, py::handle scratch_tensor) const {
    const Problem p = located(Call(call));
    void* scratch = address_of(scratch_tensor);
    const uintptr_t stream = stream_();
    if (!reduction_) return launcher_->launch(p, scratch, stream);
    if (launcher_) launcher_->launch(bare_parts(p, scratch), nullptr, stream);
    reduction_->launch({p, scratch, parts()}, stream);
  }

 private:
  Problem located(Call call) const {
    static const Name a("a"), b("b"), c("c"), out("out"), scale_a("scale_a"), scale_b("scale_b"),
        bias("bias"), alpha("alpha"), beta("beta");
    Problem p = problem_;
    p.a.data = call.address(transposed_ ? b : a);
    p.b.data = call.address(transposed_ ? a : b);
    p.row_scale.data = call.address(transposed_ ? scale_b : scale_a);
    p.column_scale.data = call.address(transposed_ ? scale_a : scale_b);
    (transposed_ ? p.row_bias : p.column_bias).data = call.address(bias);
    p.c.data = call.address(c), p.out.data = call.address(out);
    p.alpha = call.number(alpha), p.beta = call.number(beta);
    p.writes_pairs = takes_pairs(p.out, p.n);
    return p;
  }

  int parts() const { return problem_.k ? problem_.splits : 0; }

  static bool takes_pairs(const Matrix& out, int n) {
    return n % 2 == 0 && out.has_rows_aligned_to(2 * bytes_of(out.type));
  }

  // The same GEMM with no epilogue, into `partials`.
  Problem bare_parts(const Problem& p, void* partials) const {
    Problem bare = {p.batches, p.m, p.n, p.k, p.a, p.b};
    bare.out = {partials, int64_t{p.m} * p.n, p.n, 1, acc_};
    bare.writes_pairs = takes_pairs(bare.out, p.n);
    bare.alpha = 1;
    bare.splits = p.splits, bare.split_mode = p.split_mode;
    return bare;
  }

  Problem problem_;
  Type acc_;
  bool transposed_;
  CurrentStream stream_;
  std::unique_ptr<Launcher> launcher_;
  std::optional<Kernel<Reduction>> reduction_;
};

// A type, then strides.
using MatrixLayout = std::array<int64_t, 4>;
using VectorLayout = std::array<int64_t, 2>;

Problem describe(std::array<int, 4> sizes, MatrixLayout a, MatrixLayout b, MatrixLayout c,
                 MatrixLayout out, VectorLayout row_scale, VectorLayout column_scale,
                 VectorLayout bias, int activation, int splits, int split_mode,
                 std::array<int, 4> tiling) {
  const auto matrix = [](MatrixLayout x) { return Matrix{nullptr, x[1], x[2], x[3], Type(x[0])}; };
  const auto vector = [](VectorLayout x) { return Vector{nullptr, x[1], Type(x[0])}; };
  Problem p = {sizes[0],  sizes[1],  sizes[2],  sizes[3],
               matrix(a), matrix(b), matrix(c), matrix(out)};
  p.row_scale = vector(row_scale), p.column_scale = vector(column_scale);
  p.row_bias = p.column_bias = vector(bias);
  p.activation = Activation(activation);
  p.splits = splits, p.split_mode = SplitMode(split_mode);
  p.tile_m = tiling[0], p.tile_n = tiling[1], p.cluster_m = tiling[2], p.cluster_n = tiling[3];
  return p;
}

}  // namespace

PYBIND11_MODULE(_gemm_cuda, module) {
  translate_refusals();
  define_signature_reader(module);

  py::class_<Problem>(module, "Problem", py::module_local())
      .def(py::init(&describe), py::kw_only(), py::arg("sizes"), py::arg("a"), py::arg("b"),
           py::arg("c"), py::arg("out"), py::arg("row_scale"), py::arg("column_scale"),
           py::arg("bias"), py::arg("activation"), py::arg("splits"), py::arg("split_mode"),
           py::arg("tiling"));

  py::class_<Gemm>(module, "Gemm", py::module_local())
      .def(py::init<const Problem&, uintptr_t, int, bool, int, py::object>(), py::arg("problem"),
           py::arg("make_launcher"), py::kw_only(), py::arg("accumulator"), py::arg("transposed"),
           py::arg("device"), py::arg("stream"))
      .def_property_readonly("scratch_bytes", &Gemm::scratch_bytes)
      .def("run", &Gemm::run, py::arg("call"), py::arg("scratch") = py::none());
}

}  // namespace tilewright::gemm
