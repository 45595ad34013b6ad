// A record is all that the state needs of a chunk and head, but for v.
//
// G is the running sum of the log decay, for each channel. n normalises k, and m normalises and
// scales q. A token's write is counted along u k, where the power of two u gives that a length
// near 1: the triangular system then fits fp16 wherever the rule is stable. For tokens j <= i, with
// d = exp(G_i - G_j):
//
//   N[j, i] = -(beta n / u)_i n_i u_j sum(k_j d k_i) for j < i
//   W = diag(beta n / u) (I - N)^-1
//   P[j, i] = u_j sum(k_j d q_i)
#pragma once

#include "csrc/gated_delta_rule/cuda/kda/params.h"
#include "csrc/gated_delta_rule/cuda/prefill/stages.cuh"

namespace tilewright::gated_delta_rule::kda {

using prefill::kBlocks, prefill::kTileBytes, prefill::PerToken;

// The smem tiles of a record. Each of the first three has its second half two tiles on.
enum Tile {
  kReadKeys = 0,     // k exp(G)
  kQueries = 1,      // q exp(G)
  kWrittenKeys = 4,  // u k exp(G of the last token - G)
  kW = 5,
  kP = 7,
  kTiles = 8
};

struct RecordFactors {
  PerToken decays[kDim / kChunk];   // exp(G of the last token), for each channel
  PerToken key_reads, query_reads;  // -n and m
};

// In scratch it has the layout of shared memory, swizzle included, so plain copies move it.
struct Record {
  char tiles[kTiles][kTileBytes];
  RecordFactors factors;
};
static_assert(sizeof(Record) == kRecordBytes && kRecordBytes % SmemTile::kAlignment == 0);

// One of those at the start of a block's shared memory.
struct StagedRecord {
  uint32_t address;

  __device__ explicit StagedRecord(int stage)
      : address(smem_base().address + stage * kRecordBytes) {}
  __device__ SmemTile tile(int tile) const { return {address + tile * kTileBytes}; }
  __device__ RecordFactors& factors() const {
    extern __shared__ uint8_t dynamic_bytes[];
    return reinterpret_cast<Record*>(dynamic_bytes + (address - shared_address(dynamic_bytes)))
        ->factors;
  }
};

// A chunk's q, k and g arrive where its record will be: k in the place of the read keys. If g is
// fp32, the second half of each 64 channels has tiles of its own.
constexpr Tile kGates = kWrittenKeys, kWideGates = kW;

// What comes with them.
struct Inputs {
  static constexpr int kPrepared = 0, kEnd = -1;

  Mbarrier loaded;
  int tokens;  // to the sequence's end, or one of the above
  float rate;  // exp(A_log), and never 0
  alignas(16) float biases[kDim / 4][4];
  float betas[kChunk];
};

// Some tokens of one head: those of a sequence, or those that are left of it.
struct Run {
  int batch, token, head, tokens;

  __device__ int chunks() const { return ceil_div(tokens, kChunk); }
  __device__ Run from_chunk(int chunk) const {
    return {batch, token + chunk * kChunk, head, tokens - chunk * kChunk};
  }

  __device__ bf16* place_in(const TensorView<>& view, int row) const {
    return static_cast<bf16*>(view.data) + offset_of(view, batch, token + row, head);
  }
};

// Padding has no tokens.
__device__ __forceinline__ Run run_of(const prefill::Sequence& sequence, int head) {
  return {sequence.batch, sequence.begin, head,
          sequence.row < 0 ? 0 : sequence.end - sequence.begin};
}

// The slots of a long sequence's chunks start here. That leaves a few empty, and needs no table.
__device__ __forceinline__ int first_slot(const KdaParams& p, const Run& sequence) {
  const int before = sequence.batch * p.tokens + sequence.token;
  return before / kChunk + before / p.long_above;
}

}  // namespace tilewright::gated_delta_rule::kda
