// What the LoRA kernels are told, and how the host picks a compiled variant.
#pragma once

#include <cstdint>

#include "csrc/common/cuda/host/launch.h"

namespace tilewright::lora {

constexpr int kMaxSlices = 4;

enum TileSize { kSmallTile, kLargeTile, kTileSizes };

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
  int packed_before;  // slices that lie ahead of this one in `a`, each at the adapter's true rank
};

// The best schedule depends on how the tokens are grouped, which only the device knows. So a call
// may launch several, and each works only on the plans that its predicate lets through.
//
// A plan is dense if its small tiles number `bias` plus `slope` quarters of its large ones, or
// more. The prefill kernels take dense plans and the decode kernel the others, if they have from
// `least` to `most` tiles of the kernel's own size, and at least so much `spread`.
struct Predicate {
  int slope, bias, least, most, spread;
};

// An order of summation that the decode and prefill kernels can both follow, for the same bits.
//
// K is cut into `chains` runs of `chain_k` values, and the tensor cores sum each from zero. Chain i
// then goes to bundle i % `bundles`. A bundle adds its chains to zero one by one, and the bundles
// are added as a balanced tree. Each MMA takes the 16 values that it does in decode.
struct SumOrder {
  int chains;   // a multiple of the cluster, or 0 to let each kernel take its fastest order
  int chain_k;  // a multiple of 64
  int bundles;  // up to 8, and in prefill one or two for each block of the cluster
};

// What differs between the launches of a call.
struct Step {
  Predicate predicate;
  SumOrder sum_order;
  int cluster;  // the most blocks that split a tile's K; in decode 2 to 16, or 1 with no shrink
  int blocks;   // the most that decode keeps busy by dealing, or that a prefill expand has
  int blocks_per_tile;  // in decode, the least. Each team repeats the shrink, and all split y
  int useful_blocks;    // a decode tile with so many gains nothing from more
  bool prefetches;      // whether decode warps ask the L2 for their first loads before they wait
  bool balances;        // see `Kernel::Shape`
  bool narrow;          // whether a prefill shrink gives each 64 ranks a cluster of their own
  int spans_per_block;  // of a prefill expand
  int hidden_pitch, spans[kMaxSlices];  // see `decode::Config`
};

// Where the first blocks of a GEMM start to read its weights: at `runs` places in each of `rows`.
struct WeightRuns {
  const uint16_t* data;
  int64_t row_stride;
  uint32_t rows, runs, run_k, last;  // the last is of a row's values
};

struct Params : Step {
  // The parts of the plan, as lora/table.py describes it.
  const int4* header;
  const int4* tiles[kTileSizes];
  const int *ids, *order;
  const uint16_t* x;
  uint16_t* y;
  void* hidden;
  const int* ranks;     // null if all are `rank`
  const float* scales;  // null if all are `scale`
  Strides x_strides, y_strides, hidden_strides;
  int64_t ranks_slice_stride, ranks_adapter_stride, scales_stride;
  float scale;
  int tokens, k, rank, slice_count;
  Stages stages;
  bool accumulate, hidden_is_fp32;
  bool hidden_in_vectors;  // of the `Intermediate` type, and in rows of whole aligned vectors
  Slice slices[kMaxSlices];
  WeightRuns weight_runs;  // for kDecodeLeading
};

// All but kDecodeStrided and kClearPadding need contiguous rows of whole aligned vectors.
// kDecodeFastPath runs both stages in one pass, with no predicate or added clusters: even code that
// is skipped shows in the shortest calls. kDecodeLeading is the same but overwrites y, and
// a GEMM runs beside it: that starts only once the kernels ahead of this one have ended.
enum class Variant {
  kDecodeFastPath,
  kDecode,
  kDecodeStrided,
  kDecodeLeading,
  kPrefillShrink,
  kPrefillExpand,
  kClearPadding
};

// The prefill variants set `params.blocks_per_tile`. The decode ones fit `params.blocks` to the
// grid, and set `hidden_pitch` and `spans`.
Kernel<Params> bf16_kernel(Params& params, Variant variant, int64_t tiles);
Kernel<Params> fp16_kernel(Params& params, Variant variant, int64_t tiles);

}  // namespace tilewright::lora
