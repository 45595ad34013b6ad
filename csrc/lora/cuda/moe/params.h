// What the experts' kernels are told. lora/moe/calls.py describes the table, pairs and groups.
#pragma once

#include "csrc/common/cuda/tensor_view.h"
#include "csrc/lora/cuda/params.h"

namespace tilewright::lora::moe {

// A kernel may read the table before `pdl_wait`, unless `tiles` is `kChanging`. The CUDA sort
// writes that before it lets any later kernel start, and writes the count last.
struct Header {
  static constexpr int kChanging = -1;

  int tiles, unused, pairs;
};

struct Table {
  Header* header;
  int4* tiles;  // group, start and count
  int *groups, *order;
};

struct SortParams {
  Table table;
  TensorView<> ids, topk_ids, expert_map, adapter_enabled;
  int64_t adapter_step, expert_step;  // from one turn to the next, in 32-bit words
  int pairs, top_k, max_loras, num_experts, mapped_experts, groups;
  int pairs_per_turn;  // of all threads: a multiple of `top_k`
  int tile_bits, cluster;
};

// The rows of a matrix lie `row` values apart.
struct Weights {
  const uint16_t* data;
  int64_t adapter, expert;
  int row;
};

struct Slice {
  Weights a, b;
  int64_t offset;  // in y
  int columns;
};

struct Params {
  Table table;
  TensorView<const uint16_t> x;  // as [T, top_k, K]
  TensorView<uint16_t> y;
  TensorView<const float> scales, topk_weights;
  TensorView<const int> ranks;  // as [S, L]
  float scale;
  int pairs, top_k, num_experts, k, rank, slice_count;
  int block_slices;    // that a block takes together: 1, or 2 with few ranks and large tiles
  int cluster;         // blocks that share a tile's slice: 1, 2, 4 or 8
  int k_splits;        // as many, or 1 if each repeats the shrink
  int launched_tiles;  // that the grid has room for. It serves any table all the same
  int resident_tiles;  // that the device holds at once, which may start before they can work
  bool accumulate;
  Slice slices[kMaxSlices];
};

Kernel<SortParams> sort_kernel(const SortParams& params, int threads);

// They fit `params.cluster` to the kernel, and set `params.resident_tiles`.
Kernel<Params> bf16_kernel(Params& params, int tile_pairs);
Kernel<Params> fp16_kernel(Params& params, int tile_pairs);

}  // namespace tilewright::lora::moe
