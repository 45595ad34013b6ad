// The operands of an expand in bf16: up to 64 ranks of `hidden` and of B, as smem tiles for wgmma.
#pragma once

#include "csrc/lora/cuda/prefill/tile.cuh"

namespace tilewright::lora::prefill {

// `kArranged` gives each MMA the ranks that it has in decode, where they go in groups of 32.
template <bool kArranged>
class Bf16Operands {
 public:
  using T = bf16;
  static constexpr int kSharedRows = kTokens + kSpan;
  static constexpr int kBlocksPerSm = 3;
  static constexpr bool kUnhoistsY = false;

  __device__ static int padded(int ranks) { return kArranged ? round_up(ranks, 32) : ranks; }

  __device__ static uint32_t b_vector(int first_row, int row, int index) {
    return b_smem().below(first_row).vector(row, index);
  }

  __device__ static void load_hidden(const Params& p, const Tile& tile, const int* tokens,
                                     int slice, int first_rank, int ranks) {
    for_each_vector<Bf16Operands>(tile.count, ranks, [&](int row, int index, int rank, int count) {
      const uint32_t target = hidden_smem().vector(row, index);
      const int64_t offset = hidden_offset(p, tokens[row], slice, first_rank + rank);
      if (p.hidden_in_vectors) {
        cp_async(target, static_cast<const uint16_t*>(p.hidden) + offset, 2 * count);
      } else {
        store_shared(target, read_hidden<T>(p, offset, count));
      }
    });
  }

  // Once this thread's copies have landed. A barrier must follow.
  __device__ static void publish(bool new_hidden) {
    if constexpr (kArranged) {
      __syncthreads();
      arrange_as_in_decode<32>(new_hidden ? hidden_smem() : b_smem(),
                               new_hidden ? kTokens + kSpan : kSpan);
    }
    fence_async_proxy();
  }

  __device__ static void multiply(Accumulator<64>& acc, const Tile&, int half, int ranks) {
    const SmemTile hidden = hidden_smem().below(warpgroup_index() * 64),
                   b = b_smem().below(64 * half);
#pragma unroll 1
    for (int k = 0; k * 16 < padded(ranks); ++k) {
      acc.fence_operand();
      warpgroup_arrive();
      wgmma<T>(acc, columns_of(hidden, k), columns_of(b, k));
      warpgroup_commit_batch();
      warpgroup_wait();
      acc.fence_operand();
    }
  }

 private:
  __device__ static SmemTile hidden_smem() { return smem_base(); }
  __device__ static SmemTile b_smem() { return smem_base().below(kTokens); }
};

}  // namespace tilewright::lora::prefill
