// A warpgroup's way to write 16-bit results without waiting for them: through shared memory, from
// where the copy engine takes whole lines while the warpgroup goes on.
//
// Results go in slabs of 64 x 64. A tile's last slab may be narrower, by a multiple of 8 columns.
#pragma once

#include "csrc/common/cuda/tma.cuh"
#include "csrc/common/cuda/wgmma.cuh"
#include "csrc/gemm/cuda/epilogue.cuh"

namespace tilewright::gemm {

constexpr int kSlabSide = 64;
constexpr int kSlabBytes = kSlabSide * Panel::kRowBytes;

// Where outboxes send their slabs.
struct Outlet {
  CUtensorMap whole, narrow;
  int places;      // for slabs, in each outbox; 0 if results cannot go this way
  bool is_turned;  // the output's columns are contiguous, not its rows

  static Outlet of(const Problem& p, int tile_columns, int places) {
    constexpr int64_t kLongestStride = int64_t{1} << 38;
    const bool is_turned = p.out.column_stride != 1;
    const int lines = is_turned ? p.n : p.m, length = is_turned ? p.m : p.n;
    Matrix out = p.out;
    if (is_turned) std::swap(out.row_stride, out.column_stride);
    if (!places || bytes_of(out.type) != 2 || !out.has_rows_aligned_to(16) || length % 8 ||
        tile_columns % 8 || out.row_stride < length ||
        std::max(out.row_stride, out.batch_stride) >= kLongestStride) {
      return {};
    }
    // A line of a narrow slab still takes a whole row of shared memory.
    const auto map = [&](uint32_t columns) {
      return map_tensor<3>(out.data, 2, {p.batches, lines, length},
                           {out.batch_stride, out.row_stride, 1},
                           {1, is_turned ? columns : kSlabSide, is_turned ? kSlabSide : columns},
                           CU_TENSOR_MAP_L2_PROMOTION_NONE);
    };
    const int rest = tile_columns % kSlabSide;
    return {map(kSlabSide), rest ? map(rest) : CUtensorMap{}, places, is_turned};
  }

  __device__ void prefetch(int tile_columns) const {
    if (places) prefetch_map(whole);
    if (places && tile_columns % kSlabSide) prefetch_map(narrow);
  }
};

class Outbox {
 public:
  __device__ Outbox(const Outlet& outlet, Panel first) : outlet_(outlet), first_(first) {}

  // `values` is a lane's part of a slab, as a tensor core leaves it. `corner` is the slab's.
  __device__ __forceinline__ void send(const float (&values)[2][16], Type type, MatrixCorner corner,
                                       bool is_narrow) {
    Fragment blocks[4];
    type == Type::kBf16 ? round<bf16>(blocks, values) : round<fp16>(blocks, values);
    if (used_ == outlet_.places) clear();
    const Panel slab = first_.below(used_++ * kSlabSide);
    fill(slab, blocks);
    fence_async_proxy();
    warpgroup_sync();
    if (outlet_.is_turned) corner = {corner.batch, corner.column, corner.row};
    if (leads()) store_panel(is_narrow ? outlet_.narrow : outlet_.whole, corner, slab);
  }

  // Waits until the copy engine has taken all that was sent, which a block must do before it ends.
  __device__ __forceinline__ void clear() {
    if (leads()) await_store_sources<0>();
    warpgroup_sync();
    used_ = 0;
  }

 private:
  __device__ static bool leads() { return thread_in_group() == 0; }

  template <class T>
  __device__ __forceinline__ static void round(Fragment (&blocks)[4],
                                               const float (&values)[2][16]) {
    unrolled<16>([&](int i) {
      const float* two = values[i % 2] + i / 2 * 2;
      blocks[i / 4].pairs[i % 4] = pack<T>(two[0], two[1]);
    });
  }

  __device__ __forceinline__ void fill(Panel slab, const Fragment (&blocks)[4]) const {
    const int lane = lane_index(), warp = warp_index() % 4;
    if (outlet_.is_turned) {
      const uint32_t first = slab.vector(lane / 16 * 8 + lane % 8, 2 * warp + lane / 8 % 2);
      unrolled<4>(
          [&](int i) { store_matrices<true>(first + 16 * i * Panel::kRowBytes, blocks[i]); });
    } else {
      const uint32_t first = slab.vector(16 * warp + lane % 16, lane / 16);
      unrolled<4>([&](int i) { store_matrices(first ^ 32 * i, blocks[i]); });
    }
  }

  const Outlet& outlet_;
  const Panel first_;
  int used_ = 0;
};

}  // namespace tilewright::gemm
