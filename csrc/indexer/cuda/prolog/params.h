// What the prolog's kernels are told. docs/internals/indexer.md says how they divide the op.
#pragma once

#include "csrc/common/cuda/host/launch.h"
#include "csrc/common/cuda/host/tensor_map.h"
#include "csrc/common/cuda/pipeline_shape.h"
#include "csrc/common/cuda/tensor_view.h"

namespace tilewright::indexer {

constexpr int kHeadDim = 128;
constexpr int kRope = 64;
constexpr int kMaxHeads = 64;
constexpr int kSumColumns = kHeadDim + kMaxHeads;  // a token's key, then its head weights
constexpr int kSliceColumns = kSumColumns / 3;
constexpr int kConsumers = 2;     // the warpgroups of a block that multiply
constexpr int kStageBytes = 128;  // of K
constexpr int kSumRows = 104;     // tokens times parts, that a consumer can hold
constexpr int kRunK = 256;        // of x, that the tensor cores sum by themselves
constexpr int kMTileRows = 64;    // the most tokens in one MMA

// The fields of `KeyPlan` and `QueryPlan` in cuda/schedule.py.
struct KeyPlan {
  int blocks, rows, parts, slices;
};

struct QueryPlan {
  int blocks, early_blocks, head_start, rows, double_units;
};

// A stage has `token_rows` rows of tokens, and then those of the weights.
struct OperandShape : PipelineShape {
  int token_rows;
};

struct Span {
  const char* data;
  int bytes;
};

struct ProjectParams {
  CUtensorMap x, weights;
  KeyPlan plan;
  OperandShape pipeline;
  int tokens, runs, columns, unit_columns;
  float* sums;  // [tokens, parts, kSumColumns]
  Span all_weights[4];
};

struct FinishParams {
  int tokens, heads, parts;
  int share, batch;  // a consumer's tokens: in all, and at a time
  const float* sums;
  const float* layer_norm;  // gamma, then beta
  TensorView<const uint16_t> cos, sin;
  TensorView<> slots;
  bool mixes, cache_is_aligned;
  float eps, head_weight_factor;
  int cache_slots, page;
  TensorView<int8_t> k_cache;
  TensorView<uint16_t> k_scale_cache, head_weights;
};

struct EncodeParams {
  CUtensorMap q_norm, weights, cos, sin, hadamard;
  QueryPlan plan;
  OperandShape pipeline;
  int tokens, heads, steps, m_tiles;
  TensorView<const float> token_scales;
  const float* column_scales;
  TensorView<int8_t> q;
  TensorView<uint16_t> q_scale;
  FinishParams keys;
};

// A copy brings 64 rows of the two transposed matrices, for half of K. Row 16t + 2j + e lands as
// row 8j + 2t + e, so that lane t of an MMA has 16 neighbouring columns.
inline CUtensorMap map_hadamard() {
  constexpr int kPairs = 3 * 32 + 8;  // j, which is 32 more for each 64 rows
  return map_tensor<4>(2, {kPairs, 4, 2, kHeadDim}, {2 * kHeadDim, 16 * kHeadDim, kHeadDim, 1},
                       {8, 4, 2, 64});
}

// Each also sets `pipeline`, from the rest of `p`.
Kernel<ProjectParams> project_kernel(ProjectParams& p);
Kernel<EncodeParams> encode_kernel(EncodeParams& p, bool is_neox, bool mixes);

}  // namespace tilewright::indexer
