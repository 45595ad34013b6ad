// What the top-k's kernels are told. docs/internals/indexer_topk.md says how they divide the op.
#pragma once

#include "csrc/common/cuda/host/launch.h"
#include "csrc/common/cuda/host/tensor_map.h"
#include "csrc/common/cuda/pipeline_shape.h"
#include "csrc/common/cuda/tensor_view.h"

namespace tilewright::indexer {

constexpr int kMaxScoredHeads = 64;
constexpr int kStageKeys = 128;
constexpr int kConsumerColumns = 128;  // queries times heads, that a warpgroup scores

// A score as a number whose order is the contract's, with `kNoKey` below them all.
using RadixKey = uint32_t;
constexpr RadixKey kNoKey = 0;

// `Plan` in topk/cuda.py explains these.
struct TopKPlan {
  int rows, pitch, consumers, parts, min_stages, select_threads, keys_in_copy;
};

// Rows of `length` codes, which lie along stride 2.
struct Codes : TensorView<const int8_t> {
  int length;
  bool in_vectors;  // of 16 bytes, whole and aligned
};

struct TopKParams {
  CUtensorMap key_map;
  TopKPlan plan;
  Codes q, keys;
  TensorView<const uint16_t> q_scale, head_weights, key_scales;
  TensorView<> table, lengths, bounds;
  TensorView<int> indices;
  int64_t blocks;
  int tokens, heads, sequences, page, room, top_k;
  int first_token, rows;  // of this batch
  RadixKey* radix_keys;   // [rows, pitch]
  int* visible;           // how many keys each row sees
};

Kernel<TopKParams> score_kernel(const TopKParams& p);
Kernel<TopKParams> select_kernel(const TopKParams& p);

}  // namespace tilewright::indexer
