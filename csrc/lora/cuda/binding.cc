// Python fills in a `Params` once per signature, and then passes only addresses.
#include "csrc/common/cuda/host/binding.h"

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <utility>
#include <vector>

#include "csrc/common/cuda/host/signature.h"
#include "csrc/lora/cuda/params.h"

namespace tilewright::lora {
namespace {

namespace py = pybind11;

// Where the parts of the plan's table start, in elements.
struct Layout {
  int64_t small_tiles, large_tiles, ids, order;
};

// The kernels of one call, in order.
class Launch {
 public:
  Launch(std::vector<Slice> slices, Layout layout, bool is_bf16, int device)
      : slices_(std::move(slices)),
        layout_(layout),
        select_(is_bf16 ? bf16_kernel : fp16_kernel),
        device_(device) {
    if (slices_.size() > kMaxSlices) throw std::length_error("tilewright: too many slices");
  }

  // Throws `DoesNotFit` if the device cannot hold the kernel.
  void add(Params params, Variant variant, int64_t tiles) {
    std::copy(slices_.begin(), slices_.end(), params.slices);
    params.slice_count = static_cast<int>(slices_.size());
    const Kernel<Params> kernel = select_(params, variant, tiles, device_);
    steps_.push_back({params, kernel});
  }

  // An address that the stages do not use is 0, and such a list is empty.
  void run(uintptr_t stream, uintptr_t table, uintptr_t x, const py::list& a, uintptr_t hidden,
           const py::list& b, uintptr_t y, float scale, uintptr_t scales, uintptr_t ranks) const {
    for (auto [p, kernel] : steps_) {
      p.header = pointer<int4>(table);
      p.tiles[kSmallTile] = pointer<int4>(table + layout_.small_tiles * sizeof(int));
      p.tiles[kLargeTile] = pointer<int4>(table + layout_.large_tiles * sizeof(int));
      p.ids = pointer<int>(table) + layout_.ids;
      p.order = pointer<int>(table) + layout_.order;
      p.x = pointer<uint16_t>(x);
      p.hidden = pointer<void>(hidden);
      p.y = pointer<uint16_t>(y);
      p.scale = scale;
      p.scales = pointer<float>(scales);
      p.ranks = pointer<int>(ranks);
      for (int s = 0; s < p.slice_count; ++s) {
        if (p.stages != Stages::kExpand) p.slices[s].a = pointer<uint16_t>(a[s].cast<uintptr_t>());
        if (p.stages != Stages::kShrink) p.slices[s].b = pointer<uint16_t>(b[s].cast<uintptr_t>());
      }
      kernel.launch(p, stream);
    }
  }

 private:
  struct Step {
    Params params;
    Kernel<Params> kernel;
  };

  std::vector<Slice> slices_;
  Layout layout_;
  decltype(&bf16_kernel) select_;
  int device_;
  std::vector<Step> steps_;
};

}  // namespace

PYBIND11_MODULE(_lora_cuda, module) {
  translate_refusals();
  define_signature_reader(module);

  py::enum_<Stages>(module, "Stages", py::module_local())
      .value("SHRINK", Stages::kShrink)
      .value("EXPAND", Stages::kExpand)
      .value("BOTH", Stages::kBoth);

  py::enum_<Variant>(module, "Variant", py::module_local())
      .value("DECODE_FAST_PATH", Variant::kDecodeFastPath)
      .value("DECODE", Variant::kDecode)
      .value("DECODE_STRIDED", Variant::kDecodeStrided)
      .value("PREFILL_SHRINK", Variant::kPrefillShrink)
      .value("PREFILL_EXPAND", Variant::kPrefillExpand)
      .value("CLEAR_PADDING", Variant::kClearPadding);

  py::class_<Strides>(module, "Strides", py::module_local())
      .def(py::init<int64_t, int64_t, int64_t>());

  py::class_<Layout>(module, "Layout", py::module_local())
      .def(py::init<int64_t, int64_t, int64_t, int64_t>());

  py::class_<Predicate>(module, "Predicate", py::module_local())
      .def(py::init<int, int, int, int>());

  py::class_<SumOrder>(module, "SumOrder", py::module_local()).def(py::init<int, int, int>());

  py::class_<Slice>(module, "Slice", py::module_local())
      .def(py::init<>())
      .def_readwrite("a_strides", &Slice::a_strides)
      .def_readwrite("b_strides", &Slice::b_strides)
      .def_readwrite("y_offset", &Slice::y_offset)
      .def_readwrite("columns", &Slice::columns);

  py::class_<Params>(module, "Params", py::module_local())
      .def(py::init<>())
      .def_readwrite("x_strides", &Params::x_strides)
      .def_readwrite("y_strides", &Params::y_strides)
      .def_readwrite("hidden_strides", &Params::hidden_strides)
      .def_readwrite("ranks_slice_stride", &Params::ranks_slice_stride)
      .def_readwrite("ranks_adapter_stride", &Params::ranks_adapter_stride)
      .def_readwrite("scales_stride", &Params::scales_stride)
      .def_readwrite("tokens", &Params::tokens)
      .def_readwrite("k", &Params::k)
      .def_readwrite("rank", &Params::rank)
      .def_readwrite("stages", &Params::stages)
      .def_readwrite("accumulate", &Params::accumulate)
      .def_readwrite("hidden_is_fp32", &Params::hidden_is_fp32)
      .def_readwrite("hidden_in_vectors", &Params::hidden_in_vectors)
      .def_readwrite("predicate", &Params::predicate)
      .def_readwrite("sum_order", &Params::sum_order)
      .def_readwrite("cluster", &Params::cluster)
      .def_readwrite("blocks", &Params::blocks)
      .def_readwrite("blocks_per_tile", &Params::blocks_per_tile)
      .def_readwrite("useful_blocks", &Params::useful_blocks)
      .def_readwrite("prefetches", &Params::prefetches)
      .def_readwrite("balances", &Params::balances)
      .def_readwrite("narrow", &Params::narrow)
      .def_readwrite("spans_per_block", &Params::spans_per_block);

  py::class_<Launch>(module, "Launch", py::module_local())
      .def(py::init<std::vector<Slice>, Layout, bool, int>(), py::arg("slices"), py::arg("layout"),
           py::kw_only(), py::arg("is_bf16"), py::arg("device"))
      .def("add", &Launch::add)
      .def("run", &Launch::run);
}

}  // namespace tilewright::lora
