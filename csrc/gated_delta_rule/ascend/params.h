// The arguments of the delta rule's Ascend kernels.
//
// All matrices are contiguous fp32, and K and V are padded with zeros to multiples of kTile. States
// and values have V first, so that the rows of each product's operands run along its summed axis.
#pragma once

#include "csrc/common/ascend/grid.h"

namespace tilewright::gated_delta_rule {

using ascend::Address;

constexpr int kTile = 64;  // the tokens of a chunk, and the side of every product
constexpr int kMaxKeyTiles = 4;
constexpr int kScratchTiles = 2 * (2 + kMaxKeyTiles);  // for each block, in either kernel

// A launch covers a window of the call's chunks.
struct Sizes {
  int32_t chunks, heads, key_dim, value_dim;
};

struct StatePassParams {
  Sizes sizes;
  int32_t sequences, first_chunk;
  Address chunk_offsets;  // int32 [sequences + 1]: the plan's
  Address keys;           // [chunks, heads, K, 64]
  Address w;              // [chunks, heads, 64, K]
  Address u;              // [chunks, heads, V, 64]
  Address since_start;    // [chunks, heads, 64]: the decay from the chunk's start to each token
  Address between;        // [chunks, heads, 64, 64]: that from token j to token i
  Address running;        // [sequences, heads, V, K], advanced in place
  Address states;         // [chunks, heads, V, K], written: what each chunk starts from
  Address new_values;     // [chunks, heads, V, 64], written
  Address scratch;
};

struct OutputParams {
  Sizes sizes;
  float scale;
  Address q, k;  // [chunks, heads, 64, K]
  Address since_start, between, states, new_values;
  Address o;  // [chunks, heads, 64, V], written
  Address scratch;
};

void state_pass(ascend::Grid grid, const StatePassParams& params);
void output(ascend::Grid grid, const OutputParams& params);

}  // namespace tilewright::gated_delta_rule
