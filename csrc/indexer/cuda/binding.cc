// Python describes a call once per signature, and a launch reads only addresses and `eps`.
#include <pybind11/pybind11.h>

#include "csrc/common/cuda/call.h"
#include "csrc/common/cuda/signature.h"
#include "csrc/indexer/cuda/params.h"

namespace tilewright::indexer {
namespace {

namespace py = pybind11;

// The tensors of `pack` in _layout.py.
enum Packed { kKeyWeights, kQueryWeights, kColumnScales, kLayerNorm, kHadamards };

int64_t size_of(py::handle tensor, int axis) { return tensor.attr("size")(axis).cast<int64_t>(); }

int64_t stride_of(py::handle tensor, int axis) {
  return tensor.attr("stride")(axis).cast<int64_t>();
}

template <class T>
void describe(Strided<T>& target, py::handle tensor, std::initializer_list<int> axes) {
  int64_t* stride = target.strides;
  for (int axis : axes) *stride++ = stride_of(tensor, axis);
}

Plan read_plan(py::handle plan) {
  const auto field = [&](const char* name) { return plan.attr(name).cast<int>(); };
  return {field("blocks"),     field("cluster"),    field("key_rows"),    field("parts"),
          field("query_rows"), field("head_start"), field("prefetchers"), field("finished_rows"), field("knob")};
}

Sizes read_sizes(py::handle call) {
  const py::object x = call.attr("x");
  const py::sequence packed = call.attr("packed");
  const auto size = [](py::object tensor, int axis) { return int(size_of(tensor, axis)); };
  return {size(x, 0),
          size(x, 1),
          size(call.attr("q_norm"), 1),
          size(call.attr("q"), 1),
          size(packed[kKeyWeights], 1),
          size(packed[kQueryWeights], 2),
          size(packed[kKeyWeights], 0)};
}

CUtensorMap map_rows(const void* data, int value_bytes, int rows, int columns, int64_t stride,
                     int box_rows) {
  return map_matrices(data, value_bytes, {1, rows, columns}, 0, stride, box_rows);
}

// Each `call` is a `Prolog` of _calls.py.
uintptr_t trace; // TRACE
class Launch {
 public:
  Launch(py::handle call, const Plan& plan, float head_weight_factor, int device, py::object stream)
      : project_(project_kernel(plan, call.attr("is_neox").cast<bool>(), device)),
        finish_(finish_kernel(plan, size_of(call.attr("x"), 0), device)),
        x_stride_(stride_of(call.attr("x"), 0)),
        q_norm_stride_(stride_of(call.attr("q_norm"), 0)),
        device_(device),
        stream_(stream) {
    ProjectParams& p = project_params_;
    p.sizes = read_sizes(call), p.plan = plan;
    p.mixes = !call.attr("hadamard_q").is_none();
    describe(p.token_scales, call.attr("q_norm_scale"), {0});
    describe(p.q, call.attr("q"), {0, 1});
    describe(p.q_scale, call.attr("q_scale"), {0, 1});

    FinishParams& f = finish_params_;
    f.tokens = p.sizes.tokens, f.heads = p.sizes.heads;
    f.parts = plan.parts, f.rows = plan.finished_rows;
    f.is_neox = call.attr("is_neox").cast<bool>();
    f.head_weight_factor = head_weight_factor;
    f.slots_are_int64 = call.attr("slots").attr("itemsize").cast<int>() == 8;
    f.page = size_of(call.attr("k_cache"), 1);
    f.cache_slots = size_of(call.attr("k_cache"), 0) * f.page;
    describe(f.cos, call.attr("cos"), {0});
    describe(f.sin, call.attr("sin"), {0});
    describe(f.slots, call.attr("slots"), {0});
    describe(f.k_cache, call.attr("k_cache"), {0, 1, 3});
    describe(f.k_scale_cache, call.attr("k_scale_cache"), {0, 1});
    describe(f.head_weights, call.attr("head_weights"), {0, 1});
    mixes_keys_ = !call.attr("hadamard_k").is_none();
  }

  void run(py::handle call, py::handle sums) const {
    static const Name packed("packed");
    ProjectParams p = project_params_;
    FinishParams f = finish_params_;
    const DriverContext context(device_);
    f.sums = p.sums = address_of<float>(sums);
    locate_weights(p, f, owned(PyObject_GetAttr(call.ptr(), packed)));
    locate_inputs(p, f, Call(call));
    locate_outputs(p, f, Call(call));
    if (trace) p.trace = pointer<uint64_t>(trace), f.trace = p.trace + 132 * 16; // TRACE
    const uintptr_t stream = stream_();
    project_.launch(p, stream);
    finish_.launch(f, stream);
  }

 private:
  void locate_weights(ProjectParams& p, FinishParams& f, py::sequence packed) const {
    constexpr int kMatrix = kHeadDim * kHeadDim;
    const Sizes& s = p.sizes;
    const int columns = s.heads * kHeadDim;
    const auto span = [&](Packed which, int64_t bytes) {
      return Span{address_of<char>(py::object(packed[which])), bytes};
    };
    const Span of_keys = p.weights[0] = span(kKeyWeights, 2ll * s.key_columns * s.hidden_pitch);
    const Span scales = p.weights[1] = span(kColumnScales, 4 * columns);
    const Span hadamards = p.weights[2] = span(kHadamards, 2 * 2 * kMatrix);
    const Span of_queries = p.weights[3] = span(kQueryWeights, 1ll * columns * s.rank_pitch);
    p.key_weights =
        map_rows(of_keys.data, 2, s.key_columns, s.hidden_pitch, s.hidden_pitch, s.key_columns);
    p.query_weights = map_rows(of_queries.data, 1, columns, s.rank_pitch, s.rank_pitch, kHeadDim);
    p.hadamard = map_rows(hadamards.data, 2, kHeadDim, kHeadDim, kHeadDim, kHeadDim);
    p.column_scales = reinterpret_cast<const float*>(scales.data);
    if (mixes_keys_) f.hadamard = reinterpret_cast<const uint16_t*>(hadamards.data) + kMatrix;
    f.layer_norm = address_of<float>(py::object(packed[kLayerNorm]));
  }

  void locate_inputs(ProjectParams& p, FinishParams& f, Call call) const {
    static const Name x("x"), q_norm("q_norm"), q_norm_scale("q_norm_scale"), cos("cos"),
        sin("sin"), slots("slots"), eps("eps");
    const Sizes& s = p.sizes;
    const int rows = p.plan.query_rows;
    f.cos.data = call.address<uint16_t>(cos);
    f.sin.data = call.address<uint16_t>(sin);
    f.slots.data = call.address(slots);
    f.eps = call.number(eps);
    p.token_scales.data = call.address<float>(q_norm_scale);
    p.x = map_rows(call.address(x), 2, s.tokens, s.hidden, x_stride_, p.plan.key_rows);
    p.q_norm = map_rows(call.address(q_norm), 1, s.tokens, s.rank, q_norm_stride_, rows);
    p.cos = map_rows(f.cos.data, 2, s.tokens, kRope, f.cos.strides[0], rows);
    p.sin = map_rows(f.sin.data, 2, s.tokens, kRope, f.sin.strides[0], rows);
  }

  static void locate_outputs(ProjectParams& p, FinishParams& f, Call call) {
    static const Name q("q"), q_scale("q_scale"), head_weights("head_weights"), k_cache("k_cache"),
        k_scale_cache("k_scale_cache");
    p.q.data = call.address<int8_t>(q);
    p.q_scale.data = call.address<uint16_t>(q_scale);
    f.head_weights.data = call.address<uint16_t>(head_weights);
    f.k_cache.data = call.address<int8_t>(k_cache);
    f.k_scale_cache.data = call.address<uint16_t>(k_scale_cache);
  }

  Kernel<ProjectParams> project_;
  Kernel<FinishParams> finish_;
  ProjectParams project_params_ = {};
  FinishParams finish_params_ = {};
  int64_t x_stride_, q_norm_stride_;
  bool mixes_keys_;
  int device_;
  CurrentStream stream_;
};

py::cpp_function prepare(py::handle call, py::handle plan, float head_weight_factor, int device,
                         py::object stream) {
  const auto launch =
      std::make_shared<Launch>(call, read_plan(plan), head_weight_factor, device, stream);
  return py::cpp_function([launch](py::handle call, py::handle sums) { launch->run(call, sums); });
}

// `SignatureReader` leaves a call with a string to Python, so it gets `layout` as a list of bytes.
py::cpp_function signature_reader(py::object tensor_type, py::object parameter_type) {
  return py::cpp_function(
      [reader = SignatureReader(tensor_type, parameter_type)](py::tuple call, bool grad_enabled) {
        py::tuple fields(call.size());
        for (size_t i = 0; i < call.size(); ++i) {
          const py::object field = call[i];
          fields[i] = PyUnicode_CheckExact(field.ptr()) ? py::list(field.attr("encode")()) : field;
        }
        return reader.read(fields, grad_enabled);
      });
}

}  // namespace

PYBIND11_MODULE(_indexer_cuda, module) {
  module.def("signature_reader", &signature_reader);
  module.def("trace", [](uintptr_t t) { trace = t; }); // TRACE
  module.def("prepare", &prepare, py::arg("call"), py::arg("plan"), py::kw_only(),
             py::arg("head_weight_factor"), py::arg("device"), py::arg("stream"));
}

}  // namespace tilewright::indexer
