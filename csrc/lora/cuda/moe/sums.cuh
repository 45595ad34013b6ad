// The intermediate of a tile, and how the warps that have each shrunk a part of K add it up.
//
// A block adds its warps in their order, and a cluster then adds its blocks in theirs. Every warp
// ends with the whole sum, in the registers where it began.
#pragma once

#include "csrc/lora/cuda/moe/tile.cuh"

namespace tilewright::lora::moe {

template <class C>
struct Sums {
  float acc[C::kPairOctets / 2][C::kRankOctets][4] = {};

  // Four consecutive ranks of the lane's pair in an octet.
  __device__ float4 quad(int octet, int q) const {
    const auto &low = acc[octet / 2][2 * q], &high = acc[octet / 2][2 * q + 1];
    const int c = octet % 2 * 2;
    return {low[c], low[c + 1], high[c], high[c + 1]};
  }

  __device__ void set_quad(int octet, int q, float4 sum) {
    auto &low = acc[octet / 2][2 * q], &high = acc[octet / 2][2 * q + 1];
    const int c = octet % 2 * 2;
    low[c] = sum.x, low[c + 1] = sum.y, high[c] = sum.z, high[c + 1] = sum.w;
  }
};

template <class C>
class Adder {
 public:
  // The whole cluster makes one, and then calls `get_ready`.
  __device__ Adder(const Params& p, Shared<C>& shared)
      : shared_(shared), cluster_(k_splits_of<C>(p)) {
    if (cluster_ == 1) return;
    if (threadIdx.x == 0) shared.inbox_is_full.init(1);
    cluster_arrive_after_init();
  }

  // Before each sum.
  __device__ void get_ready() const { cluster_ > 1 ? cluster_wait() : __syncthreads(); }

  // After each sum but the last.
  __device__ void release() const {
    if (cluster_ > 1) cluster_arrive_after_init();
  }

  __device__ void add(const Tile<C>& tile, Sums<C>& sums) {
    add_warps(tile, sums);
    if (cluster_ > 1) add_blocks(tile, sums);
  }

 private:
  template <class Visit>
  __device__ static void for_each_quad(const Tile<C>& tile, int first, int octets, Visit visit) {
#pragma unroll
    for (int octet = first; octet < first + octets; ++octet) {
      if (tile.has_octet(octet)) unrolled<C::kQuads>([&](int q) { visit(octet, q); });
    }
  }

  __device__ void add_warps(const Tile<C>& tile, Sums<C>& sums) const {
#pragma unroll
    for (int first = 0; first < C::kPairOctets; first += C::kOctetsAtOnce) {
      if (!tile.has_octet(first)) break;
      const auto part = [&](int warp, int octet, int q) -> float4& {
        return shared_.parts[warp][octet - first][q][lane_index()];
      };
      if (first) __syncthreads();
      for_each_quad(tile, first, C::kOctetsAtOnce,
                    [&](int octet, int q) { part(warp_index(), octet, q) = sums.quad(octet, q); });
      __syncthreads();
      for_each_quad(tile, first, C::kOctetsAtOnce, [&](int octet, int q) {
        float4 sum = part(0, octet, q);
        unrolled<kWarps - 1>([&](int warp) { sum = sum + part(warp + 1, octet, q); });
        sums.set_quad(octet, q, sum);
      });
    }
  }

  __device__ void add_blocks(const Tile<C>& tile, Sums<C>& sums) {
    auto* const inbox = shared_.inbox();
    const int bytes = cluster_ * (1 + tile.has_octet(1)) * sizeof(inbox[0][0]);
    if (threadIdx.x == 0) shared_.inbox_is_full.arrive_and_expect_tx(bytes);
#pragma unroll 1
    for (int block = warp_index(); block < cluster_; block += kWarps) {
      for_each_quad(tile, 0, C::kPairOctets, [&](int octet, int q) {
        float4* target = &inbox[blockIdx.x & (cluster_ - 1)][octet][q][lane_index()];
        st_async(block, target, sums.quad(octet, q), shared_.inbox_is_full);
      });
    }
    shared_.inbox_is_full.wait_for_peers(phase_++);
    sums = {};
#pragma unroll 1
    for (int block = 0; block < cluster_; block += 2) {
      for_each_quad(tile, 0, C::kPairOctets, [&](int octet, int q) {
        const auto part = [&](int i) { return inbox[block + i][octet][q][lane_index()]; };
        sums.set_quad(octet, q, sums.quad(octet, q) + part(0) + part(1));
      });
    }
  }

  Shared<C>& shared_;
  const int cluster_;  // or 1, if each block has all of K
  int phase_ = 0;
};

}  // namespace tilewright::lora::moe
