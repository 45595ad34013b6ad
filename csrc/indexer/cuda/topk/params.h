// What the top-k's kernels are told. docs/internals/indexer_topk.md says how they divide the op.
#pragma once

#include "csrc/common/cuda/host/launch.h"
#include "csrc/common/cuda/host/tensor_map.h"
#include "csrc/common/cuda/tensor_view.h"

namespace tilewright::indexer {

// A score as a number whose order is the contract's, with `kNoKey` below them all.
using RadixKey = uint32_t;
constexpr RadixKey kNoKey = 0;

// Where a key lies in its row of radix keys. Among each 64, the first halves of the runs of eight
// come before the second, so that threads which take a run each read whole lines together.
constexpr uint32_t place_of(uint32_t key) {
  return (key & ~60u) | (key & 4) << 3 | (key & 56) >> 1;
}

// Rows of `length` codes, which lie along stride 2.
struct Codes : TensorView<const int8_t> {
  int length;
  bool in_vectors;  // of 16 bytes, whole and aligned
};

struct TopKParams {
  CUtensorMap key_map;
  int keys_in_copy;  // by TMA, or 0 if each goes by itself
  Codes q, keys;
  TensorView<const void> q_scale, head_weights, key_scales;  // fp16, or fp32 beside e4m3 codes
  TensorView<> table, lengths, bounds;
  TensorView<int> indices;
  int64_t blocks;
  int tokens, heads, sequences, page, room, top_k;
  int new_tokens;  // of each sequence, if there are no bounds
  bool return_slots;

  int first_token, rows;  // of this batch
  int pitch;
  RadixKey* radix_keys;  // [rows, pitch]
  uint16_t* marks;       // a bit for each of those, if shared memory may not hold them
  int num_sms;
};

Kernel<TopKParams> score_kernel(const TopKParams& p);
Kernel<TopKParams> select_kernel(const TopKParams& p, int cluster);

}  // namespace tilewright::indexer
