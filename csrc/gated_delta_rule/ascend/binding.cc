#include "csrc/common/ascend/binding.h"

#include "csrc/gated_delta_rule/ascend/params.h"

namespace tilewright::gated_delta_rule {
namespace {

Sizes sizes(const ascend::Arguments& a) {
  return {a["chunks"], a["heads"], a["key_dim"], a["value_dim"]};
}

void launch_state_pass(const pybind11::kwargs& values) {
  const ascend::Arguments a(values);
  state_pass(a.grid(), {.sizes = sizes(a),
                        .sequences = a["sequences"],
                        .first_chunk = a["first_chunk"],
                        .chunk_offsets = a["chunk_offsets"],
                        .keys = a["keys"],
                        .w = a["w"],
                        .u = a["u"],
                        .since_start = a["since_start"],
                        .between = a["between"],
                        .running = a["running"],
                        .states = a["states"],
                        .new_values = a["new_values"],
                        .scratch = a["scratch"]});
}

void launch_output(const pybind11::kwargs& values) {
  const ascend::Arguments a(values);
  output(a.grid(), {.sizes = sizes(a),
                    .scale = a["scale"],
                    .q = a["q"],
                    .k = a["k"],
                    .since_start = a["since_start"],
                    .between = a["between"],
                    .states = a["states"],
                    .new_values = a["new_values"],
                    .o = a["o"],
                    .scratch = a["scratch"]});
}

}  // namespace

PYBIND11_MODULE(TILEWRIGHT_MODULE, module) {
  module.attr("SCRATCH_BYTES") = kScratchTiles * kTile * kTile * sizeof(float);
  module.def("state_pass", launch_state_pass);
  module.def("output", launch_output);
}

}  // namespace tilewright::gated_delta_rule
