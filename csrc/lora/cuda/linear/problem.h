// What the GEMMs of `lora_linear` are told, and how the host picks one.
#pragma once

#include <memory>

#include "csrc/common/cuda/gemm/launcher.h"
#include "csrc/lora/cuda/params.h"

namespace tilewright::lora::linear {

// A `Variant::kDecodeLeading` ahead leaves the update in `out`.
struct AddProblem : gemm::Problem {
  Params lora;
};

// A shrink ahead leaves `hidden` in bf16. A box is some ranks of a tile's rows, or of its columns.
struct ExpandProblem : AddProblem {
  static constexpr int kMaxAdapters = 64;

  CUtensorMap hidden_map, b_maps[kMaxSlices];
  int unfused_spread;  // from which on it leaves the expand to the kernels that follow
  int box_ranks;       // no more than the MMAs need, as TMA is slow to fill in zeros
};

template <class Problem>
using Launcher = std::unique_ptr<gemm::LauncherOf<Problem>>;

Launcher<AddProblem> add_launcher(const AddProblem& p, bool swaps);
Launcher<ExpandProblem> expand_launcher(const ExpandProblem& p);

}  // namespace tilewright::lora::linear
