// Python fills in a `Params` once per signature, and a launch reads only addresses and floats.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <vector>

#include "csrc/common/cuda/host/call.h"
#include "csrc/common/cuda/host/signature.h"
#include "csrc/qknorm_rope/cuda/params.h"

namespace tilewright::qknorm_rope {
namespace {

namespace py = pybind11;

class Launch {
 public:
  Launch(Params params, bool is_bf16, bool vectorised, bool stores, int device, py::object stream)
      : params_(params),
        kernel_((is_bf16 ? bf16_kernel : fp16_kernel)(params_, {vectorised, stores}, device)),
        stores_(stores),
        stream_(stream) {}

  // `call` is a `Rotate` or a `Store` of calls.py.
  void run(py::handle call) const {
    Params p = params_;
    locate_rotation(p, Call(call));
    if (stores_) locate_store(p, Call(call));
    kernel_.launch(p, stream_());
  }

 private:
  static void locate_rotation(Params& p, Call call) {
    static const Name q("q"), k("k"), q_weight("q_weight"), k_weight("k_weight"),
        table("cos_sin_cache"), positions("positions"), eps("eps"), offset("weight_offset");
    p.parts[kQ].data = call.address<uint16_t>(q);
    p.parts[kK].data = call.address<uint16_t>(k);
    p.parts[kQ].weight = call.address(q_weight);
    p.parts[kK].weight = call.address(k_weight);
    p.table.data = call.address(table);
    p.positions.data = call.address(positions);
    p.eps = call.number(eps);
    p.weight_offset = call.number(offset);
  }

  static void locate_store(Params& p, Call call) {
    static const Name v("v"), slots("slots");
    static const Name k_cache[] = {Name("k_cache"), Name("k_scale"), Name("k_scale_tensor")};
    static const Name v_cache[] = {Name("v_cache"), Name("v_scale"), Name("v_scale_tensor")};
    const auto locate = [&](Cache& cache, const Name(&fields)[3]) {
      cache.data = call.address(fields[0]);
      cache.scale = call.number(fields[1], 1);
      cache.scale_tensor = call.address<float>(fields[2]);
    };
    p.parts[kV].data = call.address<uint16_t>(v);
    p.slots.data = call.address(slots);
    locate(p.parts[kK].cache, k_cache);
    locate(p.parts[kV].cache, v_cache);
  }

  Params params_;
  Kernel<Params> kernel_;
  bool stores_;
  CurrentStream stream_;
};

py::cpp_function prepare(Params params, bool is_bf16, bool vectorised, bool stores, int device,
                         py::object stream) {
  return py::cpp_function([launch = Launch(params, is_bf16, vectorised, stores, device, stream)](
                              py::handle call) { launch.run(call); });
}

}  // namespace

PYBIND11_MODULE(_qknorm_rope_cuda, module) {
  translate_refusals();
  define_signature_reader(module);

  py::enum_<Format>(module, "Format", py::module_local())
      .value("BF16", Format::kBf16)
      .value("FP16", Format::kFp16)
      .value("FP8", Format::kFp8);

  py::class_<Cache>(module, "Cache", py::module_local())
      .def_readwrite("block_stride", &Cache::block_stride)
      .def_readwrite("token_stride", &Cache::token_stride)
      .def_readwrite("head_stride", &Cache::head_stride)
      .def_readwrite("stride", &Cache::stride);

  py::class_<Part>(module, "Part", py::module_local())
      .def_readwrite("token_stride", &Part::token_stride)
      .def_readwrite("head_stride", &Part::head_stride)
      .def_readwrite("stride", &Part::stride)
      .def_readwrite("heads", &Part::heads)
      .def_readwrite("weight_stride", &Part::weight_stride)
      .def_readwrite("weight_is_fp32", &Part::weight_is_fp32)
      .def_readwrite("cache", &Part::cache);

  py::class_<Indices>(module, "Indices", py::module_local())
      .def_readwrite("row_stride", &Indices::row_stride)
      .def_readwrite("stride", &Indices::stride)
      .def_readwrite("is_int64", &Indices::is_int64)
      .def_readwrite("limit", &Indices::limit);

  py::class_<Table>(module, "Table", py::module_local())
      .def_readwrite("row_stride", &Table::row_stride)
      .def_readwrite("stride", &Table::stride)
      .def_readwrite("is_fp32", &Table::is_fp32);

  py::class_<Sections>(module, "Sections", py::module_local())
      .def(py::init([](const std::vector<uint32_t>& row_of_frequency, int deciding_rows) {
        Sections sections = {{}, deciding_rows};
        for (size_t i = 0; i < std::min<size_t>(row_of_frequency.size(), kMaxFrequencies); ++i) {
          sections.rows[i / 16] |= row_of_frequency[i] << (i % 16 * 2);
        }
        return sections;
      }));

  py::class_<Params>(module, "Params", py::module_local())
      .def(py::init<>())
      .def_property_readonly("q", [](Params& p) -> Part& { return p.parts[kQ]; })
      .def_property_readonly("k", [](Params& p) -> Part& { return p.parts[kK]; })
      .def_property_readonly("v", [](Params& p) -> Part& { return p.parts[kV]; })
      .def_readwrite("positions", &Params::positions)
      .def_readwrite("slots", &Params::slots)
      .def_readwrite("table", &Params::table)
      .def_readwrite("sections", &Params::sections)
      .def_readwrite("tokens", &Params::tokens)
      .def_readwrite("head_dim", &Params::head_dim)
      .def_readwrite("rope_dim", &Params::rope_dim)
      .def_readwrite("is_neox", &Params::is_neox)
      .def_readwrite("round_norm", &Params::round_norm)
      .def_readwrite("cache_format", &Params::cache_format)
      .def_readwrite("block_size", &Params::block_size)
      .def_readwrite("rounds", &Params::rounds);

  module.def("prepare", &prepare, py::arg("params"), py::kw_only(), py::arg("is_bf16"),
             py::arg("vectorised"), py::arg("stores"), py::arg("device"), py::arg("stream"));
}

}  // namespace tilewright::qknorm_rope
