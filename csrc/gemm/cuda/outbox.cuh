// A warp's way to write 16-bit results without waiting for them: through shared memory, from
// where the copy engine takes whole lines while the warp goes on.
#pragma once

#include "csrc/common/cuda/mma.cuh"
#include "csrc/common/cuda/tma.cuh"
#include "csrc/gemm/cuda/epilogue.cuh"

namespace tilewright::gemm {

class Outbox {
  static constexpr int kRows = 16, kSlabBytes = kRows * Panel::kRowBytes;

 public:
  static constexpr int kBytes = 2 * kSlabBytes;

  static bool serves(const Problem& p) {
    constexpr int64_t kLongestStride = int64_t{1} << 38;
    return bytes_of(p.out.type) == 2 && p.out.has_rows_aligned_to(16) && p.n % 8 == 0 &&
           p.out.row_stride >= p.n &&
           std::max(p.out.row_stride, p.out.batch_stride) < kLongestStride;
  }

  static CUtensorMap map(const Problem& p) {
    return map_matrices(p.out.data, 2, {p.batches, p.m, p.n}, p.out.batch_stride, p.out.row_stride,
                        kRows);
  }

  __device__ explicit Outbox(uint32_t address) : slab_{address}, other_(address + kSlabBytes) {}

  // `values` is a lane's part of 16 rows and 64 columns, laid out as a tensor core leaves them.
  __device__ __forceinline__ void send(const float (&values)[2][16], Type type,
                                       const CUtensorMap& map, MatrixCorner corner) {
    const int lane = lane_index();
    if (lane == 0) await_store_sources<1>();
    __syncwarp();
    if (type == Type::kBf16) {
      fill<bf16>(values);
    } else {
      fill<fp16>(values);
    }
    fence_async_proxy();
    __syncwarp();
    if (lane == 0) store_panel(map, corner, slab_);
    const uint32_t sent = slab_.address;
    slab_.address = other_, other_ = sent;
  }

  // Shared memory must outlive the copies that read it.
  __device__ void drain() const {
    if (lane_index() == 0) await_store_sources<0>();
  }

 private:
  template <class T>
  __device__ __forceinline__ void fill(const float (&values)[2][16]) const {
    unrolled<4>([&](int block) {
      Fragment fragment;
      unrolled<4>([&](int i) {
        const float* two = values[i % 2] + 4 * block + i / 2 * 2;
        fragment.pairs[i] = pack<T>(two[0], two[1]);
      });
      store_matrices(slab_.vector(lane_index() % 16, 2 * block + lane_index() / 16), fragment);
    });
  }

  Panel slab_;
  uint32_t other_;
};

}  // namespace tilewright::gemm
