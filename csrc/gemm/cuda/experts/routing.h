// The way to the experts and back. A pair is a token and one of its `top_k` choices.
#pragma once

#include "csrc/common/cuda/host/launch.h"
#include "csrc/common/cuda/tensor_view.h"

namespace tilewright::gemm {

constexpr int kFewPairs = 256;  // one for each thread of a block

struct Sorting {
  TensorView<> topk_ids, expert_map;
  bool has_map;                             // an empty one has no address
  TensorView<int> offsets, gather, places;  // `gather` is optional
  int pairs, top_k, experts, mapped_experts;
};

Kernel<Sorting> sorting_kernel(const Sorting& p);

struct Combination {
  TensorView<const uint16_t> parts;
  TensorView<> places;
  TensorView<const float> weights;
  TensorView<uint16_t> out;
  int tokens, top_k, rows, columns;
};

Kernel<Combination> combination_kernel(const Combination& p, bool is_bf16);

}  // namespace tilewright::gemm
