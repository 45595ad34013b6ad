// The shape of a kernel instance, and its shared memory.
#pragma once

#include <algorithm>

#include "csrc/lora/cuda/moe/params.h"
#include "csrc/lora/cuda/operands.cuh"

namespace tilewright::lora::moe {

constexpr int kWarps = 4;
constexpr int kSpan = 32;                   // values of K, or columns: a vector for each lane part
constexpr int kOctetBytes = 8 * kSpan * 2;  // a span of eight rows: a vector for each lane

template <class Element, int kTilePairs, int kMaxRank, int kBlockSlices = 1>
struct Config {
  using T = Element;
  static constexpr int kPairs = kTilePairs, kRanks = kMaxRank, kGroup = rank_group(kRanks);
  static constexpr int kSlices = kBlockSlices;  // that share one reading of x
  static constexpr int kPairOctets = kPairs / 8, kRankOctets = kRanks / 8;
  static constexpr int kQuads = kRanks / 16;  // of ranks, which a lane holds for each of its pairs

  // What a warp takes at a time. It sets the order of sums, and so depends on the ranks alone.
  static constexpr int kSpans = kRanks <= 32 ? 2 : 1, kStep = kSpans * kSpan;

  static constexpr int kBlocksPerSm = kPairs == 16 && kRanks == 16 ? 4 : 2;
  static constexpr int kOctetsAtOnce = std::min(kPairOctets, 128 / kRanks);  // of a sum
  using Quads = float4[kQuads][kWarpSize];                                   // of an octet

  static constexpr int kWeightOctets = kSlices * kRankOctets;
  static constexpr int kSpanBytes = (kWeightOctets + kPairOctets) * kOctetBytes;
  static constexpr int kSlotBytes = kSpans * kSpanBytes;
  // Of an SM's 228 KiB, the system takes one for each block. The end of `Shared` takes 128 bytes.
  static constexpr int kRoom =
      (228 / kBlocksPerSm - 1) * 1024 - 128 - kWarps * kOctetsAtOnce * sizeof(Quads);
  static constexpr int kSlots = std::min(kRoom / (kWarps * kSlotBytes), 6);
  static constexpr int kRingBytes = kSlots * kSlotBytes;
};

// Only the smallest tiles are so few that they need clusters.
template <class C>
__host__ __device__ int cluster_of(const Params& p) {
  return C::kPairs == 16 ? p.cluster : 1;
}

template <class C>
__device__ int k_splits_of(const Params& p) {
  return C::kPairs == 16 ? p.k_splits : 1;
}

// Where a block is in the table.
struct Place {
  int group, start, count;  // what is left of a tile
  int index, tiles;
};

template <class C>
struct alignas(128) Shared {
  using BlockSum = typename C::Quads[C::kPairOctets];

  typename C::Quads parts[kWarps][C::kOctetsAtOnce];
  char rings[kWarps][C::kRingBytes];
  Place places[kWarps];  // for want of registers
  Mbarrier inbox_is_full;

  // In a cluster, a sum for each block follows.
  __device__ BlockSum* inbox() { return reinterpret_cast<BlockSum*>(this + 1); }
  static int bytes(int cluster) {
    return sizeof(Shared) + (cluster > 1) * cluster * sizeof(BlockSum);
  }
};

}  // namespace tilewright::lora::moe
