// Python fills in a `Params` once per signature, and then passes only addresses and the scale.
#include "csrc/common/cuda/binding.h"

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <array>
#include <vector>

#include "csrc/common/cuda/signature.h"
#include "csrc/gated_delta_rule/cuda/params.h"

namespace tilewright::gated_delta_rule {
namespace {

namespace py = pybind11;

// The order in which Python lists the views, and their addresses. Decode has the first ten.
constexpr std::array kViews = {&Params::q,     &Params::k,           &Params::v,
                               &Params::g,     &Params::beta,        &Params::o,
                               &Params::a_log, &Params::dt_bias,     &Params::state_indices,
                               &Params::state, &Params::final_state, &Params::bounds,
                               &Params::order};

void locate(Params& p, const py::list& addresses, float scale) {
  for (size_t i = 0; i < addresses.size(); ++i) {
    (p.*kViews.at(i)).data = pointer<void>(addresses[i].cast<uintptr_t>());
  }
  p.scale = scale;
}

class Decode {
 public:
  Decode(const Params& params, bool is_bf16, int device)
      : params_(params), kernel_(decode_kernel(params, is_bf16, device)) {}

  void run(uintptr_t stream, const py::list& addresses, float scale) const {
    Params p = params_;
    locate(p, addresses, scale);
    kernel_.launch(p, stream);
  }

 private:
  Params params_;
  Kernel<Params> kernel_;
};

class Prefill {
 public:
  Prefill(const Params& params, bool is_bf16, int cut_above, int piece_tokens, int cuts, int blocks,
          int device)
      : params_(params),
        cut_above_(cut_above),
        piece_tokens_(piece_tokens),
        cuts_(cuts),
        device_(device) {
    const PrefillKernels k = is_bf16 ? bf16_prefill_kernels() : fp16_prefill_kernels();
    const auto add = [&](PrefillKernels::Entry entry, int64_t grid, int cluster) {
      kernels_.push_back(
          {entry.function, {grid, entry.threads, entry.shared_bytes, cluster}, device});
    };
    if (const int64_t maps = int64_t{cuts} * params.heads) {
      add(k.transitions, 4 * maps, kCluster);
      add(k.join, kJoinBlocksPerHead * maps, 1);
    }
    add(k.outputs, blocks, kCluster);
  }

  void run(uintptr_t stream, const py::list& addresses, float scale, uintptr_t maps) const {
    PrefillParams p = {params_, {}, {}, {}, cut_above_, piece_tokens_, cuts_, pointer<float>(maps)};
    locate(p, addresses, scale);
    if (p.batches && p.tokens) {
      const DriverContext context(device_);
      p.q_map = map_panels(p.q.data, {p.batches, p.tokens, p.key_heads, kDim}, p.q.strides, kChunk);
      p.k_map = map_panels(p.k.data, {p.batches, p.tokens, p.key_heads, kDim}, p.k.strides, kChunk);
      p.v_map = map_panels(p.v.data, {p.batches, p.tokens, p.heads, kDim}, p.v.strides, kChunk);
    }
    for (const auto& kernel : kernels_) kernel.launch(p, stream);
  }

 private:
  Params params_;
  int cut_above_, piece_tokens_, cuts_, device_;
  std::vector<Kernel<PrefillParams>> kernels_;
};

}  // namespace

PYBIND11_MODULE(_gated_delta_rule_cuda, module) {
  define_signature_reader(module);

  py::class_<Params>(module, "Params", py::module_local())
      .def(py::init<>())
      .def("describe_view",
           [](Params& p, size_t index, const std::vector<int64_t>& strides, bool is_wide) {
             View& view = p.*kViews.at(index);
             std::copy_n(strides.begin(), std::min<size_t>(strides.size(), 4), view.strides);
             view.is_wide = is_wide;
           })
      .def_readwrite("batches", &Params::batches)
      .def_readwrite("tokens", &Params::tokens)
      .def_readwrite("key_heads", &Params::key_heads)
      .def_readwrite("heads", &Params::heads)
      .def_readwrite("sequences", &Params::sequences)
      .def_readwrite("state_rows", &Params::state_rows)
      .def_readwrite("normalises", &Params::normalises)
      .def_readwrite("beta_is_logit", &Params::beta_is_logit);

  py::class_<Decode>(module, "Decode", py::module_local())
      .def(py::init<const Params&, bool, int>(), py::arg("params"), py::kw_only(),
           py::arg("is_bf16"), py::arg("device"))
      .def("run", &Decode::run);

  py::class_<Prefill>(module, "Prefill", py::module_local())
      .def(py::init<const Params&, bool, int, int, int, int, int>(), py::arg("params"),
           py::kw_only(), py::arg("is_bf16"), py::arg("cut_above"), py::arg("piece_tokens"),
           py::arg("cuts"), py::arg("blocks"), py::arg("device"))
      .def("run", &Prefill::run);
}

}  // namespace tilewright::gated_delta_rule
