// What the LoRA kernels are told, and how the host picks a compiled variant.
#pragma once

#include <cstdint>

#include "csrc/common/cuda/launch.h"

namespace tilewright::lora {

constexpr int kMaxSlices = 4;

// What the whole call does, which may take a prefill shrink and a prefill expand.
enum class Stages { kShrink, kExpand, kBoth };

// Strides count elements. `outer` steps over adapters in weights, and over slices in `hidden`.
struct Strides {
  int64_t outer, row, column;
};

struct Slice {
  const uint16_t* a;
  const uint16_t* b;
  Strides a_strides, b_strides;
  int64_t y_offset;  // of the slice's first column
  int columns;
};

struct Params {
  const int4* tiles;  // (adapter, start, count, unused)
  const int* order;
  const uint16_t* x;
  uint16_t* y;
  void* hidden;
  const int* ranks;     // null if all are `rank`
  const float* scales;  // null if all are `scale`
  Strides x_strides, y_strides, hidden_strides;
  int64_t ranks_slice_stride, ranks_adapter_stride, scales_stride;
  float scale;
  int depth, rank, slice_count;
  Stages stages;
  bool accumulate, hidden_is_fp32;
  bool hidden_in_vectors;  // 16-bit, and in rows of whole aligned vectors
  int cluster;  // blocks that split a tile's depth; in decode 2, 4, 8 or 16, or 1 with no shrink
  int blocks_per_tile;  // in decode, each cluster repeats the shrink, and all split the columns
  int prefetch_bytes;   // what a decode block asks of the L2 while the kernel ahead still runs
  int spans_per_block;  // of a prefill expand
  Slice slices[kMaxSlices];
};

// All but kDecodeStrided need rows that are contiguous, and start and end on vector boundaries.
enum class Variant { kDecode, kDecodeStrided, kPrefillShrink, kPrefillExpand };

// The prefill variants set `params.blocks_per_tile`.
Kernel<Params> bf16_kernel(Params& params, Variant variant, int64_t tiles, int device);
Kernel<Params> fp16_kernel(Params& params, Variant variant, int64_t tiles, int device);

}  // namespace tilewright::lora
