// The end of a tile whose K the blocks of a cluster have split, with the operands swapped. Each
// lays its accumulators over its stages. After a `cluster_sync`, all add them in order.
#pragma once

#include "csrc/common/cuda/accumulator.cuh"
#include "csrc/common/cuda/gemm/epilogue.cuh"
#include "csrc/common/cuda/ptx/tma.cuh"

namespace tilewright::gemm {

// For `kM` rows and `kN` columns of the output.
template <class Acc, int kM, int kN>
class ClusterSum {
  static constexpr int kStride = kN + 4;  // free of bank conflicts

 public:
  static constexpr int kBytes = kM * kStride * sizeof(Acc);
  static constexpr int kMaxSplits = 8;

  // Writes a warp's 16 columns from `column` on, as rows of the output.
  __device__ __forceinline__ static void lay_out(const Accumulator<kM, Acc>& acc, int column) {
    Acc* own = static_cast<Acc*>(__cvta_shared_to_generic(smem_base().address)) +
               2 * lane_part() * kStride + column + lane_row();
    unrolled<kM / 2>([&](int i) { own[(i / 4 * 8 + i % 2) * kStride + i / 2 % 2 * 8] = acc[i]; });
  }

  // All threads of the cluster share the tile at `at`, four neighbours of `kRows` rows at a time.
  template <int kThreads, int kRows = 1, class P>
  __device__ __forceinline__ static void add_and_finish(const P& p, int block, Coord3 at) {
    constexpr int kQuadsAcross = kN / 4;
    const int quads = ceil_div(min(kM, p.m - at.row), kRows) * kQuadsAcross;
#pragma unroll 1
    for (int quad = block * kThreads + threadIdx.x; quad < quads; quad += p.splits * kThreads) {
      const int row = quad / kQuadsAcross * kRows, column = quad % kQuadsAcross * 4;
      const uint32_t address = smem_base().address + (row * kStride + column) * sizeof(Acc);
      Acc total[kRows][4];
      add(total, address, p.splits);
      finish(p, Patch<kRows, 1, 2, 2>{at.batch, at.row + row, at.column + column}, total);
    }
  }

 private:
  // Eight loads are in flight at a time.
  template <int kRows>
  __device__ __forceinline__ static void add(Acc (&total)[kRows][4], uint32_t address, int splits) {
    constexpr int kAtOnce = kMaxSplits / kRows;
#pragma unroll
    for (int first = 0; first < kMaxSplits; first += kAtOnce) {
      if (first && first >= splits) return;
      float4 parts[kAtOnce][kRows];
      for_each(parts, [&](float4& part, int i, int row) {
        if (first + i < splits) part = ld_dsmem(first + i, address + row * kStride * sizeof(Acc));
      });
      for_each(parts, [&](const float4& part, int i, int row) {
        Acc four[4];
        memcpy(four, &part, sizeof(four));
        if (first + i >= splits) return;
        unrolled<4>(
            [&](int j) { total[row][j] = first + i ? plus(total[row][j], four[j]) : four[j]; });
      });
    }
  }
};

}  // namespace tilewright::gemm
