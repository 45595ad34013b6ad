// What the LoRA kernel is told, and how the host picks a compiled variant.
#pragma once

#include <cstdint>

#include "csrc/common/cuda/launch.h"

namespace tilewright::lora {

constexpr int kMaxSlices = 4;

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
  int cluster;         // blocks that split a tile's depth: 2, 4, 8 or 16, or 1 with no shrink
  int blocks_per_tile; // whole clusters: each repeats the shrink, and all split the columns
  int prefetch_bytes;  // what a block asks of the L2 while the kernel ahead still runs
  int ahead;
  Slice slices[kMaxSlices];
};

struct Variant {
  int tile_tokens;  // 16 or 64
  bool vectorised;  // rows are contiguous, and start and end on vector boundaries
};

Kernel<Params> bf16_kernel(const Params& params, Variant variant, int64_t tiles, int device);
Kernel<Params> fp16_kernel(const Params& params, Variant variant, int64_t tiles, int device);

}  // namespace tilewright::lora
