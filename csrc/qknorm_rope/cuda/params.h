// What the QK-norm + RoPE kernel is told, and how the host picks a compiled variant.
#pragma once

#include <cstdint>

#include "csrc/common/cuda/host/launch.h"
#include "csrc/common/cuda/tensor_view.h"

namespace tilewright::qknorm_rope {

enum class Format { kBf16, kFp16, kFp8 };

// Strides count elements.
struct Cache {
  void* data;
  int64_t block_stride, token_stride, head_stride, stride;
  const float* scale_tensor;  // null if the scale is `scale`
  float scale;
};

// One of q, k and v.
struct Part {
  uint16_t* data;
  int64_t token_stride, head_stride, stride;
  int heads;
  int first_group, groups;  // among a token's lane groups
  const void* weight;       // null if its heads have no norm
  int64_t weight_stride;
  bool weight_is_fp32;
  Cache cache;
};

// By token, and then by the row of the positions.
struct Indices : TensorView<> {
  int limit;  // an index is padding unless it lies below this
};

constexpr int kMaxFrequencies = 256;

// How three rows of positions share out the frequencies.
struct Sections {
  uint32_t rows[kMaxFrequencies / 16];  // two bits for each frequency: the row that drives it
  int deciding_rows;  // a bit for each row in which padding skips the token; 0 with one row
};

constexpr int kQ = 0, kK = 1, kV = 2;

struct Params {
  Part parts[3];
  Indices positions, slots;
  TensorView<> table;
  Sections sections;
  int tokens, head_dim, rope_dim;
  float eps, weight_offset;
  bool is_neox, round_norm;
  Format cache_format;
  int block_size;
  int rounds;      // the most heads that a lane group takes
  int group_bits;  // a lane group has 2^group_bits lanes
  int groups_per_token;
  float inverse_head_dim;
};

struct Variant {
  bool vectorised;  // rows are contiguous and aligned, and both widths are multiples of 16
  bool stores;
};

// These complete `params` with the shape of the launch.
Kernel<Params> bf16_kernel(Params& params, Variant variant);
Kernel<Params> fp16_kernel(Params& params, Variant variant);

}  // namespace tilewright::qknorm_rope
