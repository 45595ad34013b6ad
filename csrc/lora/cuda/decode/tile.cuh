// The compile-time shape of the decode kernel, and what its blocks know.
#pragma once

#include "csrc/lora/cuda/operands.cuh"

namespace tilewright::lora::decode {

constexpr int kTokens = 16;
constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kMaxCluster = 16;

// A warp steps 32 values at a time along x or y: four lanes with a 16-byte vector each.
constexpr int kStep = 32;

template <class T_, int kRankStep_, Variant kVariant>
struct Config {
  using T = T_;
  using Hidden = Intermediate<T>;
  static constexpr int kRankStep = kRankStep_;  // ranks of B that a warp loads at once: 16, 32, 64
  static constexpr bool kVectorised = kVariant != Variant::kDecodeStrided;
  static constexpr bool kLeads = kVariant == Variant::kDecodeLeading;
  static constexpr bool kFastPath = kVariant == Variant::kDecodeFastPath || kLeads;

  static constexpr int kGroup = rank_group(kRankStep);  // a warp shrinks one

  // Steps whose loads a warp has in flight together: as many as 128 registers hold.
  static constexpr int kShrinkBatch = !kVectorised ? 1 : kGroup == 16 ? 4 : 3;
  static constexpr int kExpandBatch = !kVectorised ? 1 : kRankStep == 16 ? 4 : 2;
  static constexpr int kSpan = kExpandBatch * kStep;

  // Elements between rows of the intermediate. The padding spreads rows over the banks.
  static int hidden_pitch(const Params& p) {
    constexpr int kPadding = kExpandsInTf32<T> && kGroup == 32 ? 4 : kGroup;
    return round_up(p.slice_count * round_up(p.rank, kGroup), 64) + kPadding;
  }

  // Every warp of the cluster sends an equal share of its sums, rounded up and padded by one.
  static constexpr int kInboxQuads = kWarps * (kTokens * kGroup / 4 + 2 * kMaxCluster);

  // Of the most shared memory that an SM can have: room for two blocks, at all but the widest
  // ranks. A leading block shares 164 KiB with its GEMM, and needs the rest as L1.
  static constexpr int kSharedPercent = kLeads ? 71 : kRankStep == 64 ? 40 : 25;

  static int shared_bytes(const Params& p) {
    const int inbox = p.stages == Stages::kExpand ? 0 : kInboxQuads * sizeof(float4);
    return kTokens * hidden_pitch(p) * sizeof(Hidden) + inbox;
  }
};

struct Range {
  int begin, end;
};

// What each of `takers`, a power of two, gets of `total`.
__device__ __forceinline__ int share_of(int total, int takers) {
  return (total + takers - 1) >> (31 - __clz(takers));
}

struct SharedState {
  Mbarrier partials_in, hidden_in;
  int tokens[kTokens];
  int blocks;   // that the tile has
  float scale;  // read from memory in the reduction, it would wait behind the expand's first loads
};

template <class C>
struct Work : Tile {
  const Params& p;
  SharedState& shared;
  typename C::Hidden* hidden;  // [kTokens, hidden_pitch] in shared memory, slices side by side
  Ranks ranks;

  __device__ int blocks() const { return C::kFastPath ? p.blocks_per_tile : shared.blocks; }
  __device__ Stages stages() const { return C::kFastPath ? Stages::kBoth : p.stages; }
  __device__ bool accumulates() const { return C::kFastPath ? !C::kLeads : p.accumulate; }
  __device__ bool is_ordered() const { return p.sum_order.chains; }

  // The blocks that split the tile's K. Many tiles leave each only a part of a cluster.
  __device__ int team() const { return C::kFastPath ? p.cluster : min(p.cluster, blocks()); }
  __device__ int block_in_team() const { return block & (team() - 1); }
  __device__ int in_cluster(int member) const {
    return C::kFastPath ? member : (blockIdx.x & (p.cluster - team())) + member;
  }

  __device__ typename C::Hidden* hidden_at(int row, int slice, int rank) const {
    return hidden + row * p.hidden_pitch + slice * round_up(p.rank, C::kGroup) + rank;
  }

  __device__ const uint16_t* x_row(int row) const {
    return p.x + shared.tokens[row] * p.x_strides.row;
  }
  __device__ uint16_t* y_row(int row) const { return p.y + shared.tokens[row] * p.y_strides.row; }
  __device__ const uint16_t* a_row(int slice, int rank) const {
    return lora::a_row(p, adapter, ranks, slice, rank);
  }
  __device__ const uint16_t* b_row(int slice, int column) const {
    return lora::b_row(p, adapter, slice, column);
  }
};

// Loads row[first, first + kCount), with zeros from `end` on. A vector is all in or all out.
template <class C, int kCount, Reuse kReuse = Reuse::kNone>
__device__ __forceinline__ Packed<kCount> load_part(const uint16_t* row, int64_t stride, int first,
                                                    int end) {
  if constexpr (C::kVectorised) return load_vector<kCount, kReuse>(row + first, first < end);
  return load_strided<kCount>(row + first * stride, stride, end - first);
}

}  // namespace tilewright::lora::decode
