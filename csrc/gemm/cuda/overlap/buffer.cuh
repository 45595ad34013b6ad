// Where a warp's rows of a tile wait in shared memory, in 16 bits, on their way to out.
#pragma once

#include "csrc/common/cuda/gemm/tma_store.cuh"
#include "csrc/gemm/cuda/overlap/jobs.cuh"

namespace tilewright::gemm::overlap {

// A lane's values in half of a tile's columns.
using Half = float[2][16];
constexpr int kHalves = kSide / SmemTile::kColumns;

class WarpBuffer {
 public:
  static constexpr int kSmemRows = kHalves * kWarpRows;

  __device__ WarpBuffer(SmemTile smem) : smem_(smem) {}

  __device__ __forceinline__ void fill(int half, const Half& values, Type type) const {
    if (half == 0) wait();
    const int lane = lane_index(unhoisted(thread_in_group()));
    const uint32_t first = smem_.below(half * kWarpRows).vector(lane % kWarpRows, lane / kWarpRows);
    Fragment blocks[4];
    round_subtile(blocks, values, type);
    unrolled<4>([&](int i) { stmatrix(first ^ 32 * i, blocks[i]); });
  }

  // Once it is full, and before it is sent or read.
  __device__ __forceinline__ static void publish() { fence_async_proxy(), __syncwarp(); }

  __device__ __forceinline__ void send(const CUtensorMap& map, Coord3 at) const {
    if (!elect_one()) return;
    unrolled<kHalves>([&](int i) {
      tma_store(map, Coord3{at.batch, at.row, at.column + i * SmemTile::kColumns},
                smem_.below(i * kWarpRows));
    });
  }

  // Until TMA has taken what was sent, which a block must do before it ends.
  __device__ __forceinline__ static void wait() { tma_store_wait<0>(), __syncwarp(); }

  // The eight values from `column` on.
  __device__ __forceinline__ Packed<8> read(int row, int column) const {
    return load_shared(
        smem_.below(column / SmemTile::kColumns * kWarpRows).vector(row, column / 8));
  }

 private:
  const SmemTile smem_;
};

}  // namespace tilewright::gemm::overlap
