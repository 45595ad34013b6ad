// A warpgroup's way to write 16-bit results without waiting for them: through shared memory, from
// where TMA takes whole lines while the warpgroup goes on.
//
// Results go in subtiles of 64 x 64. A tile's last subtile may be narrower, by a multiple of 8
// columns.
#pragma once

#include "csrc/common/cuda/gemm/epilogue.cuh"
#include "csrc/common/cuda/ptx/tma.cuh"
#include "csrc/common/cuda/ptx/wgmma.cuh"

namespace tilewright::gemm {

constexpr int kSubtileSide = 64;
constexpr int kSubtileBytes = kSubtileSide * SmemTile::kRowBytes;

// Where store buffers send their subtiles.
struct alignas(128) TmaStoreDescriptor {  // as tensor maps are since CUDA 13
  CUtensorMap whole, narrow;
  int places;          // for subtiles, in each store buffer; 0 if results cannot go this way
  bool is_transposed;  // the output's columns are contiguous, not its rows

#ifndef __CUDACC_RTC__
  static TmaStoreDescriptor of(const Problem& p, int tile_columns, int places) {
    constexpr int64_t kLongestStride = int64_t{1} << 38;
    const bool is_transposed = p.out.column_stride != 1;
    const int lines = is_transposed ? p.n : p.m, length = is_transposed ? p.m : p.n;
    Matrix out = p.out;
    if (is_transposed) std::swap(out.row_stride, out.column_stride);
    if (!places || bytes_of(out.type) != 2 || !out.has_rows_aligned_to(16) || length % 8 ||
        tile_columns % 8 || out.row_stride < length ||
        std::max(out.row_stride, out.batch_stride) >= kLongestStride) {
      return {};
    }
    // A line of a narrow subtile still takes a whole row of shared memory.
    const auto map = [&](uint32_t columns) {
      return map_tensor<3>(
          2, {p.batches, lines, length}, {out.batch_stride, out.row_stride, 1},
          {1, is_transposed ? columns : kSubtileSide, is_transposed ? kSubtileSide : columns},
          CU_TENSOR_MAP_L2_PROMOTION_NONE);
    };
    const int rest = tile_columns % kSubtileSide;
    return {map(kSubtileSide), rest ? map(rest) : CUtensorMap{}, places, is_transposed};
  }

  void retarget(const Matrix& out) {
    tilewright::retarget(whole, out.data), tilewright::retarget(narrow, out.data);
  }
#endif

  __device__ void prefetch(int tile_columns) const {
    if (places) prefetch_tensor_maps(whole);
    if (places && tile_columns % kSubtileSide) prefetch_tensor_maps(narrow);
  }
};

// `values` is a lane's part of a subtile, as a tensor core leaves it.
__device__ __forceinline__ void round_subtile(Fragment (&blocks)[4], const float (&values)[2][16],
                                              Type type) {
  const auto round = [&](auto zero) {
    unrolled<16>([&](int i) {
      const float* two = values[i % 2] + i / 2 * 2;
      blocks[i / 4].pairs[i % 4] = pack<decltype(zero)>(two[0], two[1]);
    });
  };
  type == Type::kBf16 ? round(bf16{}) : round(fp16{});
}

class TmaStoreBuffer {
 public:
  __device__ TmaStoreBuffer(const TmaStoreDescriptor& store, SmemTile first)
      : store_(store), first_(first) {}

  // `coord` is the subtile's.
  __device__ __forceinline__ void send(const float (&values)[2][16], Type type, Coord3 coord,
                                       bool is_narrow) {
    Fragment blocks[4];
    round_subtile(blocks, values, type);
    if (used_ == store_.places) clear();
    const SmemTile subtile = first_.below(used_++ * kSubtileSide);
    fill(subtile, blocks);
    fence_async_proxy();
    warpgroup_sync();
    if (store_.is_transposed) coord = {coord.batch, coord.column, coord.row};
    if (leads()) tma_store(is_narrow ? store_.narrow : store_.whole, coord, subtile);
  }

  // Waits until TMA has taken all that was sent, which a block must do before it ends.
  __device__ __forceinline__ void clear() {
    if (leads()) tma_store_wait<0>();
    warpgroup_sync();
    used_ = 0;
  }

 private:
  __device__ static bool leads() { return thread_in_group() == 0; }

  __device__ __forceinline__ void fill(SmemTile subtile, const Fragment (&blocks)[4]) const {
    const int lane = lane_index(), warp = warp_index() % 4;
    if (store_.is_transposed) {
      const uint32_t first = subtile.vector(lane / 16 * 8 + lane % 8, 2 * warp + lane / 8 % 2);
      unrolled<4>([&](int i) { stmatrix<true>(first + 16 * i * SmemTile::kRowBytes, blocks[i]); });
    } else {
      const uint32_t first = subtile.vector(16 * warp + lane % 16, lane / 16);
      unrolled<4>([&](int i) { stmatrix(first ^ 32 * i, blocks[i]); });
    }
  }

  const TmaStoreDescriptor& store_;
  const SmemTile first_;
  int used_ = 0;
};

}  // namespace tilewright::gemm
