// Python fills in a `Params` once per signature, and a launch reads only addresses and the scale.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <vector>

#include "csrc/common/cuda/host/call.h"
#include "csrc/common/cuda/host/signature.h"
#include "csrc/gated_delta_rule/cuda/params.h"

namespace tilewright::gated_delta_rule {
namespace {

namespace py = pybind11;

// Reads the fields that `Chunk` and `Recurrent` of calls.py share.
void locate(Params& p, Call call) {
  static const Name q("q"), k("k"), v("v"), o("o"), g("g"), beta("beta"), a_log("A_log"),
      dt_bias("dt_bias"), state("state"), state_indices("state_indices"), scale("scale");
  p.q.data = call.address(q);
  p.k.data = call.address(k);
  p.v.data = call.address(v);
  p.o.data = call.address(o);
  p.g.data = call.address(g);
  p.beta.data = call.address(beta);
  p.a_log.data = call.address(a_log);
  p.dt_bias.data = call.address(dt_bias);
  p.state.data = call.address(state);
  p.state_indices.data = call.address(state_indices);
  p.scale = call.number(scale);
}

class Decode {
 public:
  Decode(const Params& params, bool is_bf16, int device, py::object stream)
      : params_(params), kernel_(decode_kernel(params, is_bf16, device)), stream_(stream) {}

  void run(py::handle call) const {
    Params p = params_;
    locate(p, Call(call));
    kernel_.launch(p, stream_());
  }

 private:
  Params params_;
  Kernel<Params> kernel_;
  CurrentStream stream_;
};

// Rows of the contiguous axis must start on 16 bytes. Python has checked that if `is_mapped`.
void locate(StateTensor& tensor, const View& view, int rows, int heads) {
  tensor.view = view;
  if (!tensor.is_mapped) return;
  const int64_t* strides = view.strides;
  const int64_t halves[] = {2 * strides[0], 2 * std::max(strides[2], strides[3]), 2 * strides[1],
                            1};
  tensor.map = map_heads(view.data, {rows, kDim, heads, 2 * kDim}, halves, kChunk);
}

class Prefill {
 public:
  Prefill(const Params& params, bool is_bf16, int device, py::object stream, bool state_is_mapped,
          bool final_is_mapped, int cut_above, int piece_tokens, int cuts, int clusters)
      : params_{params}, device_(device), stream_(stream) {
    params_.cut_above = cut_above, params_.piece_tokens = piece_tokens, params_.cuts = cuts;
    params_.states[kGiven].is_mapped = state_is_mapped;
    params_.states[kFinal].is_mapped = final_is_mapped;
    params_.states[kMaps].is_mapped = cuts > 0;

    const PrefillKernels k = is_bf16 ? bf16_prefill_kernels() : fp16_prefill_kernels();
    const auto configure = [&](PrefillKernels::Entry entry, int64_t clusters, int size) {
      return Kernel<PrefillParams>(
          entry.function, {clusters * size, entry.threads, entry.shared_bytes, size}, device);
    };
    if (const int64_t heads = params.heads; cuts) {
      kernels_ = {
          configure(k.pairs, heads * cuts, kPair),
          configure(k.join, kJoinBlocksPerHead * heads * std::min(cuts, params.sequences), 1)};
    }
    kernels_.push_back(configure(k.pairs, clusters, kPair));

    // Where the GPU has room, each pair gets a third block to solve for it.
    if (cuts || clusters < params.sequences * params.heads) return;
    try {
      const auto helped = configure(k.helped_pairs, clusters, kPair + 1);
      if (clusters <= helped.resident_clusters()) kernels_.back() = helped;
    } catch (const DoesNotFit&) {  // a MIG slice may hold pairs and nothing larger
    }
  }

  void run(py::handle chunk, py::handle maps) const {
    static const Name final_state("final_state"), bounds("cu_seqlens"), order("order"),
        sequence_count("sequence_count");
    PrefillParams p = params_;
    const Call call(chunk);
    locate(p, call);
    p.final_state.data = call.address(final_state);
    p.bounds.data = call.address(bounds);
    p.order = call.address<int>(order);
    p.sequence_count = call.address<int>(sequence_count);
    make_tensor_maps(p, address_of(maps));

    const uintptr_t stream = stream_();
    for (const auto& kernel : kernels_) {
      p.is_before_join = &kernel != &kernels_.back();
      kernel.launch(p, stream);
    }
  }

 private:
  void make_tensor_maps(PrefillParams& p, void* maps) const {
    const DeviceGuard guard(device_);
    const auto map_tokens = [&](const View& view, int heads) {
      return map_heads(view.data, {p.batches, p.tokens, heads, kDim}, view.strides, kChunk);
    };
    if (p.tokens) {
      p.q_map = map_tokens(p.q, p.key_heads), p.k_map = map_tokens(p.k, p.key_heads);
      p.v_map = map_tokens(p.v, p.heads), p.o_map = map_tokens(p.o, p.heads);
    }
    constexpr int64_t kValues = kDim * kDim;
    locate(p.states[kGiven], p.state, p.state_rows, p.heads);
    locate(p.states[kFinal], p.final_state, p.sequences, p.heads);
    locate(p.states[kMaps], {maps, {p.heads * kValues, kValues, 1, kDim}, true}, 2 * p.cuts,
           p.heads);
  }

  PrefillParams params_;
  int device_;
  CurrentStream stream_;
  std::vector<Kernel<PrefillParams>> kernels_;
};

}  // namespace

PYBIND11_MODULE(_gated_delta_rule_cuda, module) {
  translate_refusals();
  define_signature_reader(module);

  py::class_<View>(module, "View", py::module_local())
      .def(py::init([](const std::vector<int64_t>& strides, bool is_wide) {
        View view = {nullptr, {}, is_wide};
        std::copy_n(strides.begin(), std::min<size_t>(strides.size(), 4), view.strides);
        return view;
      }));

  py::class_<Params>(module, "Params", py::module_local())
      .def(py::init<>())
      .def_readwrite("q", &Params::q)
      .def_readwrite("k", &Params::k)
      .def_readwrite("v", &Params::v)
      .def_readwrite("o", &Params::o)
      .def_readwrite("g", &Params::g)
      .def_readwrite("beta", &Params::beta)
      .def_readwrite("A_log", &Params::a_log)
      .def_readwrite("dt_bias", &Params::dt_bias)
      .def_readwrite("state", &Params::state)
      .def_readwrite("final_state", &Params::final_state)
      .def_readwrite("state_indices", &Params::state_indices)
      .def_readwrite("cu_seqlens", &Params::bounds)
      .def_readwrite("batches", &Params::batches)
      .def_readwrite("tokens", &Params::tokens)
      .def_readwrite("key_heads", &Params::key_heads)
      .def_readwrite("heads", &Params::heads)
      .def_readwrite("sequences", &Params::sequences)
      .def_readwrite("state_rows", &Params::state_rows)
      .def_readwrite("null_index", &Params::null_index)
      .def_readwrite("normalises", &Params::normalises)
      .def_readwrite("beta_is_logit", &Params::beta_is_logit);

  py::class_<Decode>(module, "Decode", py::module_local())
      .def(py::init<const Params&, bool, int, py::object>(), py::arg("params"), py::kw_only(),
           py::arg("is_bf16"), py::arg("device"), py::arg("stream"))
      .def("run", &Decode::run);

  py::class_<Prefill>(module, "Prefill", py::module_local())
      .def(py::init<const Params&, bool, int, py::object, bool, bool, int, int, int, int>(),
           py::arg("params"), py::kw_only(), py::arg("is_bf16"), py::arg("device"),
           py::arg("stream"), py::arg("state_is_mapped"), py::arg("final_is_mapped"),
           py::arg("cut_above"), py::arg("piece_tokens"), py::arg("cuts"), py::arg("clusters"))
      .def("run", &Prefill::run);
}

}  // namespace tilewright::gated_delta_rule
