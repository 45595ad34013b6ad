#include "csrc/common/ascend/binding.h"

#include "csrc/indexer/ascend/params.h"

namespace tilewright::indexer {
namespace {

void launch_prolog(const pybind11::kwargs& values) {
  const ascend::Arguments a(values);
  prolog(a.grid(), {.tokens = a["tokens"],
                    .heads = a["heads"],
                    .head_dim = a["head_dim"],
                    .rope = a["rope"],
                    .rank = a["rank"],
                    .hidden = a["hidden"],
                    .eps = a["eps"],
                    .head_weight_factor = a["head_weight_factor"],
                    .x = a["x"],
                    .q_norm = a["q_norm"],
                    .q_norm_scale = a["q_norm_scale"],
                    .cos = a["cos"],
                    .sin = a["sin"],
                    .slots = a["slots"],
                    .query_panels = a["query_panels"],
                    .hidden_panels = a["hidden_panels"],
                    .hadamards = a["hadamards"],
                    .column_scales = a["column_scales"],
                    .layer_norm = a["layer_norm"],
                    .partners = a["partners"],
                    .signs = a["signs"],
                    .q = a["q"],
                    .q_scale = a["q_scale"],
                    .head_weights = a["head_weights"],
                    .k_cache = a["k_cache"],
                    .k_scale_cache = a["k_scale_cache"],
                    .cache_slots = a["cache_slots"],
                    .page = a["page"],
                    .code_block_stride = a["code_block_stride"],
                    .code_row_stride = a["code_row_stride"],
                    .scale_block_stride = a["scale_block_stride"],
                    .scale_row_stride = a["scale_row_stride"],
                    .scratch = a["scratch"]});
}

}  // namespace

PYBIND11_MODULE(TILEWRIGHT_MODULE, module) {
  module.attr("ROWS") = kRows;
  module.attr("WIDTH") = kWidth;
  module.attr("RANK_STEP") = kRankStep;
  module.attr("HIDDEN_STEP") = kHiddenStep;
  module.attr("SCRATCH_BYTES") = kScratchTiles * kTokens * kWidth * sizeof(float);
  module.def("prolog", launch_prolog);
}

}  // namespace tilewright::indexer
