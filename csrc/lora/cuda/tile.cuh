// The compile-time shape of the LoRA kernel, and what a block knows of its tile.
#pragma once

#include "csrc/common/cuda/memory.cuh"
#include "csrc/common/cuda/numeric.cuh"
#include "csrc/common/cuda/sync.cuh"
#include "csrc/lora/cuda/params.h"

namespace tilewright::lora {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kMaxCluster = 16;

// A warp steps 32 values at a time along x or y: four lanes with a 16-byte vector each.
constexpr int kStep = 32;

template <class T_, int kTokens_, int kRankStep_, bool kVectorised_>
struct Config {
  using T = T_;
  static constexpr int kTokens = kTokens_;      // 16 or 64
  static constexpr int kRankStep = kRankStep_;  // ranks of B that a warp loads at once: 16, 32, 64
  static constexpr bool kVectorised = kVectorised_;

  static constexpr int kBands = kTokens / 16;  // a band is the 16 tokens of one product

  // Ranks go in groups. A warp shrinks one group, and a lane's vector of B is a quarter of one.
  static constexpr int kGroup = kRankStep == 16 ? 16 : 32;

  // Steps whose loads a warp has in flight together: as many as 128 registers hold.
  static constexpr int kShrinkBatch = !kVectorised ? 1 : kBands > 1 ? (kGroup == 16 ? TW_SB4_16 : TW_SB4_32) : kGroup == 16 ? 4 : 3;
  static constexpr int kExpandBatch = !kVectorised ? 1 : kBands > 1 ? (kRankStep == 16 ? TW_EB4_16 : TW_EB4_32) : kRankStep == 16 ? 4 : 2;
  static constexpr int kSpan = kExpandBatch * kStep;

  // Elements between rows of the intermediate. The extra group spreads rows over the banks.
  __host__ __device__ static int hidden_pitch(const Params& p) {
    return round_up(p.slice_count * round_up(p.rank, kGroup), 64) + kGroup;
  }

  // Every warp of the cluster sends an equal share of its sums, rounded up and padded by one.
  static constexpr int kInboxQuads = kWarps * (kTokens * kGroup / 4 + 2 * kMaxCluster);

  static int shared_bytes(const Params& p) {
    return kTokens * hidden_pitch(p) * 2 + (p.stages == Stages::kExpand ? 0 : kInboxQuads * 16);
  }
};

struct Range {
  int begin, end;
};

// An adapter's true rank in each slice, 16 bits apiece so that indexing needs no memory.
class Ranks {
 public:
  __device__ Ranks(const Params& p, int adapter) {
#pragma unroll
    for (int s = 0; s < kMaxSlices; ++s) {
      int rank = s < p.slice_count && adapter >= 0 ? p.rank : 0;
      if (p.ranks && rank) {
        const volatile int* entry =
            p.ranks + s * p.ranks_slice_stride + adapter * p.ranks_adapter_stride;
        rank = min(max(*entry, 0), rank);
      }
      fields_ |= static_cast<uint64_t>(rank) << (16 * s);
    }
  }

  __device__ int operator[](int slice) const { return (fields_ >> (16 * slice)) & 0xffff; }

 private:
  uint64_t fields_ = 0;
};

// Rows past the tile's last token repeat it, so that loads need no bounds.
template <int kTokens>
struct SharedState {
  Barrier partials_in, hidden_in;
  int tokens[kTokens];
  int64_t x_rows[kTokens], y_rows[kTokens];  // offsets in elements
};

template <class C>
struct Tile {
  const Params& p;
  SharedState<C::kTokens>& shared;
  uint16_t* hidden;  // [kTokens, hidden_pitch] in shared memory, slices side by side
  int adapter, count;
  int block;  // among the tile's blocks
  Ranks ranks;

  __device__ int block_in_cluster() const { return block & (p.cluster - 1); }

  __device__ uint16_t* hidden_at(int token, int slice, int rank) const {
    return hidden + token * C::hidden_pitch(p) + slice * round_up(p.rank, C::kGroup) + rank;
  }

  // The offset of one value in the caller's `hidden`.
  __device__ int64_t hidden_offset(int token, int slice, int rank) const {
    const Strides& strides = p.hidden_strides;
    return slice * strides.outer + shared.tokens[token] * strides.row + rank * strides.column;
  }

  // With several bands the offsets would take 16 registers, so they are read anew at each use.
  __device__ static int64_t row_offset(const int64_t& offset) {
    if constexpr (C::kBands > 1) return static_cast<const volatile int64_t&>(offset);
    return offset;
  }
  __device__ const uint16_t* x_row(int token) const {
    return p.x + row_offset(shared.x_rows[token]);
  }
  __device__ uint16_t* y_row(int token) const { return p.y + row_offset(shared.y_rows[token]); }

  __device__ const uint16_t* a_row(int slice, int rank) const {
    const Slice& s = p.slices[slice];
    return s.a + adapter * s.a_strides.outer + rank * s.a_strides.row;
  }
  __device__ const uint16_t* b_row(int slice, int column) const {
    const Slice& s = p.slices[slice];
    return s.b + adapter * s.b_strides.outer + column * s.b_strides.row;
  }
};

// The place of a lane in a tensor-core product: see `mma`.
__device__ __forceinline__ int lane_row() { return threadIdx.x % kWarpSize / 4; }
__device__ __forceinline__ int lane_part() { return threadIdx.x % 4; }
__device__ __forceinline__ int warp_index() { return threadIdx.x / kWarpSize; }

// Loads row[first, first + kCount), with zeros from `end` on. A vector is all in or all out.
template <class C, int kCount, Reuse kReuse = Reuse::kNone>
__device__ __forceinline__ Packed<kCount> load_part(const uint16_t* row, int64_t stride, int first,
                                                    int end) {
  if constexpr (C::kVectorised) return load_vector<kCount, kReuse>(row + first, first < end);
  return load_strided<kCount>(row + first * stride, stride, end - first);
}

}  // namespace tilewright::lora
