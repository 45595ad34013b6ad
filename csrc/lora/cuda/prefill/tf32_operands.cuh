// The operands of an expand in fp16: up to `kRanks` ranks of `hidden` and of B, for tf32 MMAs.
//
// wgmma would need B widened in shared memory, so each warp multiplies its own 16 tokens instead.
// It keeps their intermediate in registers, and widens B as it reads it. Ranks are dealt to the
// lanes as in decode, which gives the same bits.
#pragma once

#include "csrc/lora/cuda/prefill/tile.cuh"

namespace tilewright::lora::prefill {

template <int kRanks>
class Tf32Operands {
  static constexpr int kGroup = rank_group(kRanks), kGroups = kRanks / kGroup;
  static constexpr int kVector = kGroup / 4;  // the ranks of a group that one lane has
  static constexpr int kQuads = kVector / 4;

 public:
  using T = fp16;
  static constexpr int kSharedRows = kSpan;
  static constexpr int kBlocksPerSm = kRanks == 64 ? 2 : 3;
  static constexpr bool kUnhoistsY = kRanks != 32;  // either way, the one that does not spill

  __device__ static int padded(int ranks) { return round_up(ranks, kGroup); }

  // B lies as [group][row][rank], so that a warp reads consecutive bytes.
  __device__ static uint32_t b_vector(int first_row, int row, int index) {
    return b_address(index * 8 / kGroup, first_row + row, index * 8 % kGroup);
  }

  __device__ void load_hidden(const Params& p, const Tile&, const int* tokens, int slice,
                              int first_rank, int ranks) {
    const auto offset = [&](int row, int rank) {
      return hidden_offset(p, tokens[row], slice, first_rank + rank);
    };
    if (!p.hidden_in_vectors) {
      return for_each_quad([&](float4& quad, int row, int rank) {
        rank = unhoisted(rank);
        quad = read_hidden<T>(p, offset(unhoisted(row), rank), ranks - rank);
      });
    }
    // All the loads go out before any is used.
    for_each_quad([&](float4& quad, int row, int rank) {
      const float* source = static_cast<const float*>(p.hidden) + offset(row, rank);
      quad = rank < ranks ? *reinterpret_cast<const float4*>(source) : float4{};
    });
    for_each_quad([&](float4& quad, int, int rank) {
      const auto kept = [&](int i, float value) { return rank + i < ranks ? value : 0.0f; };
      quad = to_intermediate<T>({quad.x, kept(1, quad.y), kept(2, quad.z), kept(3, quad.w)});
    });
  }

  __device__ static void publish(bool) {}

  __device__ void multiply(Accumulator<64>& acc, const Tile& tile, int half, int ranks) const {
    if (warp_index() * 16 >= tile.count) return;
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      if (group * kGroup >= ranks) break;
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        const Packed<kVector> b = load_b(group, 64 * half + 8 * j + lane_row());
#pragma unroll
        for (int i = 0; i < kQuads; ++i)
          expand_in_tf32(&acc[4 * j], hidden_[0][group][i], hidden_[1][group][i], b.pairs + 2 * i);
      }
    }
  }

 private:
  __device__ static uint32_t b_address(int group, int row, int rank) {
    return smem_base().address + ((group * kSpan + row) * kGroup + rank) * sizeof(T);
  }

  __device__ static Packed<kVector> load_b(int group, int row) {
    const uint32_t address = b_address(group, row, lane_part() * kVector);
    return *static_cast<const Packed<kVector>*>(__cvta_shared_to_generic(address));
  }

  // Calls `visit(quad, its row of the tile, its first rank)` for each of the lane's quads.
  template <class Visit>
  __device__ void for_each_quad(Visit visit) {
#pragma unroll
    for (int j = 0; j < 2; ++j) {
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
#pragma unroll
        for (int i = 0; i < kQuads; ++i) {
          visit(hidden_[j][group][i], warp_index() * 16 + 8 * j + lane_row(),
                group * kGroup + lane_part() * kVector + 4 * i);
        }
      }
    }
  }

  float4 hidden_[2][kGroups][kQuads];  // the lane's upper row, and its lower
};

}  // namespace tilewright::lora::prefill
