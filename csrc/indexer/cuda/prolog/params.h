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
constexpr int kGroupSteps = 4;    // of e4m3, that overlap with each other's scaling

// The fields of `KeyPlan` and `QueryPlan` in cuda/schedule.py.
struct KeyPlan {
  int blocks, rows, parts, slices;
};

struct QueryPlan {
  int blocks, early_blocks, head_start, rows, double_units, pipelines;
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

// In int8, a row of `kRope` bf16 values for each token. In fp8, tables with a row of half as many
// for each position.
struct Rope {
  TensorView<const char> cos, sin;  // with strides in bytes
  TensorView<> positions;
  int length;  // of the tables
  bool is_neox;
};

// Rows of int8 codes with fp16 scales, or of e4m3 codes with fp32 scales. Two strides lead to each.
struct Quantised {
  TensorView<uint8_t> codes;
  TensorView<> scales;
};

struct Cache : Quantised {
  TensorView<> slots;
  int size, page;
  bool is_aligned;
};

// What all that follows the products needs.
struct FinishParams {
  int tokens, heads;
  const float* layer_norm;  // gamma, then beta
  Rope rope;
  bool mixes_queries, mixes_keys, power_of_two;
  float eps, head_weight_factor;
  Cache cache;
  Quantised queries;                  // in fp8, their scales lie in place of the head weights
  TensorView<uint16_t> head_weights;  // in int8
};

// In int8, one for each token and one for each column. In e4m3, those of a token or of a head
// come in `blocks`, one for each stage.
struct OperandScales {
  TensorView<const float> of_tokens;
  const float* of_weights;
  int blocks;
};

struct EncodeParams : FinishParams {
  CUtensorMap q_norm, weights, cos, sin, hadamard;
  QueryPlan plan;
  OperandShape pipeline;
  OperandScales scales;
  int steps, m_tiles, parts;
  const float* sums;  // the first kernel's
  int share, batch;   // the keys that a consumer finishes: in all, and at a time
};

constexpr int kPartSteps = 4;  // the stages of K in a part, where tokens are few
static_assert(kPartSteps * kStageBytes == 2 * kRunK);

// One of the two products of a few tokens.
struct FewProduct {
  CUtensorMap tokens, weights;
  int parts, columns;
  float* sums;  // [tokens, parts, columns], and int32 for int8
};

struct FewParams : FinishParams {
  FewProduct of_x, of_q_norm;
  OperandScales scales;
  const uint16_t* hadamards;
  bool weights_are_final;  // so no kernel ahead writes them
  bool is_ordered;         // so every sum is added as `project` and `encode` add it
};

// A copy brings 64 rows of the two transposed matrices, for half of K. Row 16t + 2j + e lands as
// row 8j + 2t + e, so that lane t of an MMA has 16 neighbouring columns.
inline CUtensorMap map_hadamard() {
  constexpr int kPairs = 3 * 32 + 8;  // j, which is 32 more for each 64 rows
  return map_tensor<4>(2, {kPairs, 4, 2, kHeadDim}, {2 * kHeadDim, 16 * kHeadDim, kHeadDim, 1},
                       {8, 4, 2, 64});
}

// The type of `q_norm` and `w_qb`. The first makes the int8 format, and the others the fp8 one.
enum class Operands { kInt8, kE4m3, kBf16 };

// Each also sets `pipeline`, from the rest of `p`.
Kernel<ProjectParams> project_kernel(ProjectParams& p);
Kernel<EncodeParams> encode_kernel(EncodeParams& p, Operands operands);

// These take up to 32 tokens, and no bf16 operands. In order, they take up to 8 parts of e4m3.
Kernel<FewParams> multiply_few_kernel(const FewParams& p, Operands operands);
Kernel<FewParams> finish_few_kernel(const FewParams& p, Operands operands);

}  // namespace tilewright::indexer
