// What the prefill of Kimi delta attention is told.
#pragma once

#include "csrc/gated_delta_rule/cuda/prefill/params.h"

namespace tilewright::gated_delta_rule::kda {

struct Record;  // see record.cuh
constexpr int kRecordBytes = 2 * kChunk * (3 * kDim + 2 * kChunk) + 4 * (kDim + 2 * kChunk);

// It cuts nothing, and maps no states.
struct KdaParams : PrefillParams {
  CUtensorMap g_map;  // of 256 16-bit values for each head, if g is fp32
  int long_above;     // a sequence of more tokens has its records prepared ahead
  Record* records;    // those, for each slot and head
  int splits;         // the blocks for each head of a sequence: 1 or 2
  int split_above;    // at least 0. The first takes a sequence of up to so many tokens alone
};

Kernel<KdaParams> prepare_kernel(const Params& params, int blocks);
Kernel<KdaParams> scan_kernel(const Params& params, int blocks);

}  // namespace tilewright::gated_delta_rule::kda
