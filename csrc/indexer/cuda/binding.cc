// Python describes a call once per signature, and a launch reads only addresses and `eps`.
#include <pybind11/pybind11.h>

#include <algorithm>
#include <memory>

#include "csrc/common/cuda/host/call.h"
#include "csrc/common/cuda/host/signature.h"
#include "csrc/common/cuda/integers.h"
#include "csrc/indexer/cuda/params.h"

namespace tilewright::indexer {
namespace {

namespace py = pybind11;

// The tensors of `pack` in layout.py.
enum Packed { kKeyWeights, kQueryWeights, kColumnScales, kLayerNorm, kHadamards };

template <class Size = int>
Size size_of(py::object tensor, int axis) {
  return tensor.attr("size")(axis).cast<Size>();
}

template <class T>
void describe(Strided<T>& target, py::object tensor, std::initializer_list<int> axes) {
  int64_t* stride = target.strides;
  for (int axis : axes) *stride++ = tensor.attr("stride")(axis).cast<int64_t>();
}

void describe(Indices& target, py::object tensor, std::initializer_list<int> axes) {
  describe<const void>(target, tensor, axes);
  target.is_int64 = tensor.attr("itemsize").cast<int>() == 8;
}

// All of a tensor map but the address. The tensor's last axis makes the columns.
class Matrix {
 public:
  Matrix(py::object tensor, int box_rows) : box_rows_(box_rows) {
    const py::object rows = tensor.attr("flatten")(0, -2);
    value_bytes_ = rows.attr("itemsize").cast<int>();
    rows_ = size_of(rows, 0), columns_ = size_of(rows, 1);
    stride_ = rows.attr("stride")(0).cast<int64_t>();
  }

  CUtensorMap at(const void* data) const {
    return map_matrices(data, value_bytes_, {1, rows_, columns_}, 0, stride_, box_rows_);
  }

  Span span(const char* data) const { return {data, int(rows_ * stride_ * value_bytes_)}; }

 private:
  int box_rows_, value_bytes_;
  int64_t rows_, columns_, stride_;
};

// Here and below, `call` is a `Prolog` of calls.py.
py::object packed(py::handle call, Packed which) {
  static const Name field("packed");
  return owned(PySequence_GetItem(owned(PyObject_GetAttr(call.ptr(), field)).ptr(), which));
}

ProjectParams describe_project(py::handle call, py::handle plan) {
  const auto field = [&](const char* name) { return plan.attr(name).cast<int>(); };
  ProjectParams p = {};
  p.plan = {field("blocks"), field("rows"), field("parts"), field("slices")};
  p.tokens = size_of(call.attr("x"), 0);
  p.columns = size_of(packed(call, kKeyWeights), 0);
  p.unit_columns = p.plan.slices == 1 ? p.columns : kSliceColumns;
  p.runs = size_of(packed(call, kKeyWeights), 1) / kRunK;
  return p;
}

FinishParams describe_finish(py::handle call) {
  FinishParams p = {};
  p.tokens = size_of(call.attr("q"), 0), p.heads = size_of(call.attr("q"), 1);
  p.mixes = !call.attr("hadamard_k").is_none();
  const int page = size_of(call.attr("k_cache"), 1);
  p.page = std::max(page, 1), p.cache_slots = size_of(call.attr("k_cache"), 0) * page;
  describe(p.cos, call.attr("cos"), {0});
  describe(p.sin, call.attr("sin"), {0});
  describe(p.slots, call.attr("slots"), {0});
  describe(p.k_cache, call.attr("k_cache"), {0, 1, 3});
  describe(p.k_scale_cache, call.attr("k_scale_cache"), {0, 1});
  describe(p.head_weights, call.attr("head_weights"), {0, 1});
  return p;
}

EncodeParams describe_encode(py::handle call, py::handle plan, const FinishParams& keys) {
  const auto field = [&](const char* name) { return plan.attr(name).cast<int>(); };
  EncodeParams p = {};
  p.plan = {field("blocks"), field("early_blocks"), field("head_start"), field("rows"),
            field("double_units")};
  p.tokens = keys.tokens, p.heads = keys.heads, p.keys = keys;
  p.steps = ceil_div(size_of(call.attr("q_norm"), 1), kStageBytes);
  p.m_tiles = ceil_div(p.tokens, p.plan.rows);
  p.keys.share = ceil_div(p.tokens, kConsumers * (p.plan.blocks - p.plan.early_blocks));
  p.keys.batch = std::min(kMTileRows, kSumRows / keys.parts);
  describe(p.token_scales, call.attr("q_norm_scale"), {0});
  describe(p.q, call.attr("q"), {0, 1});
  describe(p.q_scale, call.attr("q_scale"), {0, 1});
  return p;
}

class Prolog {
 public:
  Prolog(py::handle call, const ProjectParams& project, const EncodeParams& encode, int device,
         py::object stream)
      : project_(project),
        encode_(encode),
        project_kernel_(project_kernel(project_, device)),
        encode_kernel_(encode_kernel(encode_, call.attr("is_neox").cast<bool>(),
                                     !call.attr("hadamard_q").is_none(), device)),
        x_(call.attr("x"), project.plan.rows),
        q_norm_(call.attr("q_norm"), encode.plan.rows),
        cos_(call.attr("cos"), encode.plan.rows),
        sin_(call.attr("sin"), encode.plan.rows),
        key_weights_(packed(call, kKeyWeights), project.unit_columns),
        query_weights_(packed(call, kQueryWeights), kHeadDim),
        device_(device),
        stream_(stream) {}

  void run(py::handle call, py::handle sums) const {
    ProjectParams project = project_;
    EncodeParams encode = encode_;
    const DeviceGuard guard(device_);
    encode.keys.sums = project.sums = address_of<float>(sums);
    locate_weights(project, encode, call);
    locate_inputs(project, encode, Call(call));
    locate_outputs(encode, Call(call));
    const uintptr_t stream = stream_();
    project_kernel_.launch(project, stream);
    encode_kernel_.launch(encode, stream);
  }

 private:
  void locate_weights(ProjectParams& project, EncodeParams& encode, py::handle call) const {
    const char* of_keys = address_of<char>(packed(call, kKeyWeights));
    const char* of_queries = address_of<char>(packed(call, kQueryWeights));
    const char* scales = address_of<char>(packed(call, kColumnScales));
    const char* hadamards = address_of<char>(packed(call, kHadamards));
    project.weights = key_weights_.at(of_keys);
    project.all_weights[0] = key_weights_.span(of_keys);
    project.all_weights[1] = {scales, int{sizeof(float)} * encode.heads * kHeadDim};
    project.all_weights[2] = {hadamards, 2 * sizeof(uint16_t) * kHeadDim * kHeadDim};
    project.all_weights[3] = query_weights_.span(of_queries);
    encode.weights = query_weights_.at(of_queries);
    encode.hadamard = map_hadamard(hadamards);
    encode.column_scales = reinterpret_cast<const float*>(scales);
    encode.keys.layer_norm = address_of<float>(packed(call, kLayerNorm));
  }

  void locate_inputs(ProjectParams& project, EncodeParams& encode, Call call) const {
    static const Name x("x"), q_norm("q_norm"), q_norm_scale("q_norm_scale"), cos("cos"),
        sin("sin"), slots("slots"), eps("eps");
    FinishParams& keys = encode.keys;
    keys.cos.data = call.address<uint16_t>(cos);
    keys.sin.data = call.address<uint16_t>(sin);
    keys.slots.data = call.address(slots);
    keys.eps = call.number(eps);
    project.x = x_.at(call.address(x));
    encode.q_norm = q_norm_.at(call.address(q_norm));
    encode.cos = cos_.at(keys.cos.data);
    encode.sin = sin_.at(keys.sin.data);
    encode.token_scales.data = call.address<float>(q_norm_scale);
  }

  static void locate_outputs(EncodeParams& encode, Call call) {
    static const Name q("q"), q_scale("q_scale"), head_weights("head_weights"), k_cache("k_cache"),
        k_scale_cache("k_scale_cache");
    encode.q.data = call.address<int8_t>(q);
    encode.q_scale.data = call.address<uint16_t>(q_scale);
    encode.keys.head_weights.data = call.address<uint16_t>(head_weights);
    encode.keys.k_cache.data = call.address<int8_t>(k_cache);
    encode.keys.k_scale_cache.data = call.address<uint16_t>(k_scale_cache);
  }

  ProjectParams project_;
  EncodeParams encode_;
  Kernel<ProjectParams> project_kernel_;
  Kernel<EncodeParams> encode_kernel_;
  Matrix x_, q_norm_, cos_, sin_, key_weights_, query_weights_;
  int device_;
  CurrentStream stream_;
};

py::cpp_function prepare_prolog(py::handle call, py::handle plan, float head_weight_factor,
                                bool cache_is_aligned, int device, py::object stream) {
  const ProjectParams project = describe_project(call, plan.attr("keys"));
  FinishParams keys = describe_finish(call);
  keys.parts = project.plan.parts;
  keys.head_weight_factor = head_weight_factor, keys.cache_is_aligned = cache_is_aligned;
  const EncodeParams encode = describe_encode(call, plan.attr("queries"), keys);
  const auto launch = std::make_shared<Prolog>(call, project, encode, device, stream);
  return py::cpp_function([launch](py::handle call, py::handle sums) { launch->run(call, sums); });
}

// From here on, `call` is a `TopK` of calls.py.
TopKParams describe_topk(py::handle call, py::handle plan) {
  const auto field = [&](const char* name) { return plan.attr(name).cast<int>(); };
  TopKParams p = {};
  p.plan = {field("rows"),       field("pitch"),          field("consumers"),   field("parts"),
            field("min_stages"), field("select_threads"), field("keys_in_copy")};
  p.tokens = size_of(call.attr("q"), 0), p.heads = size_of(call.attr("q"), 1);
  p.q.length = p.keys.length = size_of(call.attr("q"), 2);
  p.blocks = size_of<int64_t>(call.attr("k_cache"), 0);
  p.sequences = size_of(call.attr("block_table"), 0), p.top_k = size_of(call.attr("indices"), 1);
  p.room = field("room");
  p.page = p.room ? size_of(call.attr("k_cache"), 1) : 1;
  describe(p.q, call.attr("q"), {0, 1, 2});
  describe(p.q_scale, call.attr("q_scale"), {0, 1});
  describe(p.head_weights, call.attr("head_weights"), {0, 1});
  describe(p.keys, call.attr("k_cache"), {0, 1, 3});
  describe(p.key_scales, call.attr("k_scale_cache"), {0, 1});
  describe(p.table, call.attr("block_table"), {0, 1});
  describe(p.lengths, call.attr("seq_lens"), {0});
  describe(p.bounds, call.attr("cu_seqlens_q"), {0});
  describe(p.indices, call.attr("indices"), {0, 1});
  return p;
}

// The queries go in batches that share one scratch tensor.
class TopK {
 public:
  TopK(const TopKParams& params, int device, py::object stream)
      : params_(params),
        whole_(batch_of(params.plan.rows, device)),
        last_(batch_of((params.tokens - 1) % params.plan.rows + 1, device)),
        device_(device),
        stream_(stream) {}

  void run(py::handle call, py::handle scratch) const {
    TopKParams p = params_;
    locate(p, Call(call));
    const DeviceGuard guard(device_);
    if (p.plan.keys_in_copy) {
      p.key_map = map_matrices(p.keys.data, 1, {p.blocks, p.page, p.keys.length}, p.keys.strides[0],
                               p.keys.strides[1], p.plan.keys_in_copy);
    }
    p.radix_keys = address_of<RadixKey>(scratch);
    p.visible = reinterpret_cast<int*>(p.radix_keys + p.plan.rows * p.plan.pitch);
    const uintptr_t stream = stream_();
    for (; p.first_token < p.tokens; p.first_token += p.rows) {
      const Batch& batch = p.tokens - p.first_token > whole_.rows ? whole_ : last_;
      p.rows = batch.rows;
      batch.score.launch(p, stream);
      batch.select.launch(p, stream);
    }
  }

 private:
  struct Batch {
    int rows;
    Kernel<TopKParams> score, select;
  };

  Batch batch_of(int rows, int device) const {
    TopKParams p = params_;
    p.rows = rows;
    return {rows, score_kernel(p, device), select_kernel(p, device)};
  }

  static void locate(TopKParams& p, Call call) {
    static const Name q("q"), q_scale("q_scale"), head_weights("head_weights"), k_cache("k_cache"),
        k_scale_cache("k_scale_cache"), block_table("block_table"), seq_lens("seq_lens"),
        cu_seqlens_q("cu_seqlens_q"), indices("indices");
    p.q.data = call.address<int8_t>(q);
    p.q_scale.data = call.address<uint16_t>(q_scale);
    p.head_weights.data = call.address<uint16_t>(head_weights);
    p.keys.data = call.address<int8_t>(k_cache);
    p.key_scales.data = call.address<uint16_t>(k_scale_cache);
    p.table.data = call.address(block_table);
    p.lengths.data = call.address(seq_lens);
    p.bounds.data = call.address(cu_seqlens_q);
    p.indices.data = call.address<int>(indices);
  }

  TopKParams params_;
  Batch whole_, last_;
  int device_;
  CurrentStream stream_;
};

py::cpp_function prepare_topk(py::handle call, py::handle plan, bool q_in_vectors,
                              bool keys_in_vectors, int device, py::object stream) {
  TopKParams p = describe_topk(call, plan);
  p.q.in_vectors = q_in_vectors, p.keys.in_vectors = keys_in_vectors;
  const auto launch = std::make_shared<TopK>(p, device, stream);
  return py::cpp_function(
      [launch](py::handle call, py::handle scratch) { launch->run(call, scratch); });
}

}  // namespace

PYBIND11_MODULE(_indexer_cuda, module) {
  translate_refusals();
  define_signature_reader(module);
  module.def("prepare_prolog", &prepare_prolog, py::arg("call"), py::arg("plan"), py::kw_only(),
             py::arg("head_weight_factor"), py::arg("cache_is_aligned"), py::arg("device"),
             py::arg("stream"));
  module.def("prepare_topk", &prepare_topk, py::arg("call"), py::arg("plan"), py::kw_only(),
             py::arg("q_in_vectors"), py::arg("keys_in_vectors"), py::arg("device"),
             py::arg("stream"));
}

}  // namespace tilewright::indexer
