// A grouped GEMM, as its binding hands it to the kernel.
#pragma once

#include <memory>

#include "csrc/common/cuda/gemm/launcher.h"
#include "csrc/common/cuda/tensor_view.h"

namespace tilewright::gemm::grouped {

// `batches` counts the groups, and b has a matrix for each. They share the `m` sorted rows, of
// which a tile takes up to `tile_m`. It has `tile_n` columns: 128, or unless the groups are
// long 64.
struct Problem : gemm::Problem {
  TensorView<> offsets;
  TensorView<> gather, scatter;     // for each sorted row, its row of a, and of out
  TensorView<const float> weights;  // for each row of out
  int a_rows, out_rows;
  bool deals_on_demand;  // or else blocks take tiles in turn
  bool copies_a;         // by cp.async; or else TMA brings it, and it is already sorted
  bool fetches_ahead;    // whether the L2 fetches two steps of b at once
  bool has_long_groups;  // in fp8, and then a and its scales are already sorted
};

template <Type kOperands>
std::unique_ptr<LauncherOf<Problem>> make_launcher(const Problem& p);

}  // namespace tilewright::gemm::grouped
