// Python fills in a `Params` once per signature, and then passes only addresses and floats.
#include "csrc/common/cuda/binding.h"

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <vector>

#include "csrc/common/cuda/signature.h"
#include "csrc/qknorm_rope/cuda/params.h"

namespace tilewright::qknorm_rope {
namespace {

namespace py = pybind11;

class Launch {
 public:
  Launch(Params params, bool is_bf16, bool vectorised, bool stores, int device)
      : params_(params),
        kernel_((is_bf16 ? bf16_kernel : fp16_kernel)(params_, {vectorised, stores}, device)) {}

  void rotate(uintptr_t stream, uintptr_t q, uintptr_t k, uintptr_t q_weight, uintptr_t k_weight,
              uintptr_t table, uintptr_t positions, float eps, float weight_offset) const {
    kernel_.launch(rotating(q, k, q_weight, k_weight, table, positions, eps, weight_offset),
                   stream);
  }

  // A scale's tensor is 0 if the scale is a float.
  void store(uintptr_t stream, uintptr_t q, uintptr_t k, uintptr_t q_weight, uintptr_t k_weight,
             uintptr_t table, uintptr_t positions, float eps, float weight_offset, uintptr_t v,
             uintptr_t k_cache, uintptr_t v_cache, uintptr_t slots, float k_scale,
             uintptr_t k_scale_tensor, float v_scale, uintptr_t v_scale_tensor) const {
    Params p = rotating(q, k, q_weight, k_weight, table, positions, eps, weight_offset);
    p.parts[kV].data = pointer<uint16_t>(v);
    p.slots.data = pointer<void>(slots);
    locate(p.parts[kK].cache, k_cache, k_scale, k_scale_tensor);
    locate(p.parts[kV].cache, v_cache, v_scale, v_scale_tensor);
    kernel_.launch(p, stream);
  }

 private:
  Params rotating(uintptr_t q, uintptr_t k, uintptr_t q_weight, uintptr_t k_weight, uintptr_t table,
                  uintptr_t positions, float eps, float weight_offset) const {
    Params p = params_;
    p.parts[kQ].data = pointer<uint16_t>(q);
    p.parts[kK].data = pointer<uint16_t>(k);
    p.parts[kQ].weight = pointer<void>(q_weight);
    p.parts[kK].weight = pointer<void>(k_weight);
    p.table.data = pointer<void>(table);
    p.positions.data = pointer<void>(positions);
    p.eps = eps;
    p.weight_offset = weight_offset;
    return p;
  }

  static void locate(Cache& cache, uintptr_t data, float scale, uintptr_t scale_tensor) {
    cache.data = pointer<void>(data);
    cache.scale = scale;
    cache.scale_tensor = pointer<float>(scale_tensor);
  }

  Params params_;
  Kernel<Params> kernel_;
};

}  // namespace

PYBIND11_MODULE(_qknorm_rope_cuda, module) {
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

  py::class_<Launch>(module, "Launch", py::module_local())
      .def(py::init<Params, bool, bool, bool, int>(), py::arg("params"), py::kw_only(),
           py::arg("is_bf16"), py::arg("vectorised"), py::arg("stores"), py::arg("device"))
      .def("rotate", &Launch::rotate)
      .def("store", &Launch::store);
}

}  // namespace tilewright::qknorm_rope
