// The tile sizes and the arguments of the indexer's prolog on Ascend.
#pragma once

#include "csrc/common/ascend/grid.h"

namespace tilewright::indexer {

using ascend::Address;

// The whole configuration. Sizes that do not fit a core's memories do not compile.
constexpr int kTokens = 32;       // of a unit of work
constexpr int kWidth = 128;       // of a unit of work: one head, padded with zeros
constexpr int kRankStep = 256;    // of the int8 product's K
constexpr int kHiddenStep = 128;  // of the bf16 products' K

constexpr int kRows = kTokens / ascend::kVectorCores;
constexpr int kScratchTiles = 6;  // for each block, of [kTokens, kWidth] fp32

// All is contiguous but for the caches' first two axes. `rank` and `hidden` are whole steps.
struct PrologParams {
  int32_t tokens, heads, head_dim, rope, rank, hidden;
  float eps, head_weight_factor;
  Address x, q_norm, q_norm_scale, cos, sin;
  Address slots;  // int64

  // Each panel is kWidth columns of a weight, as `Fractals`.
  Address query_panels;   // int8: one for each head
  Address hidden_panels;  // bf16: the key's, and then those of the head weights
  Address hadamards;      // bf16: the queries' panel, and the key's
  Address column_scales;  // fp32 [heads, kWidth]
  Address layer_norm;     // fp32 [2, kWidth]: gamma, and beta

  Address partners;  // int32 [kRows, kWidth]: where in a tile each value's partner in RoPE lies
  Address signs;     // fp32 [kWidth]: and its sign

  Address q, q_scale, head_weights, k_cache, k_scale_cache;
  int64_t cache_slots, page;
  int64_t code_block_stride, code_row_stride, scale_block_stride, scale_row_stride;
  Address scratch;
};

void prolog(ascend::Grid grid, const PrologParams& params);

}  // namespace tilewright::indexer
