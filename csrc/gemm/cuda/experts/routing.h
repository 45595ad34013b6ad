// The way to the experts and back. A pair is a token and one of its `top_k` choices.
#pragma once

#include "csrc/common/cuda/host/launch.h"
#include "csrc/common/cuda/tensor_view.h"

namespace tilewright::gemm {

struct Sorting {
  TensorView<> topk_ids, expert_map;
  TensorView<int> offsets, gather, places;
  int pairs, top_k, experts, mapped_experts;
  int warps, turns;  // each of a block's first `warps` takes `turns` times 32 pairs
};

Kernel<Sorting> sorting_kernel(const Sorting& p, int blocks);

struct Combination {
  TensorView<const uint16_t> parts;
  TensorView<> places;
  TensorView<const float> weights;
  TensorView<uint16_t> out;
  int tokens, top_k, rows, columns;
};

Kernel<Combination> combination_kernel(const Combination& p, bool is_bf16);

}  // namespace tilewright::gemm
