// The asynchronous MMA of a warpgroup, which is four warps.
#pragma once

#include "csrc/common/cuda/accumulator.cuh"
#include "csrc/common/cuda/ptx/wgmma_shapes.cuh"
#include "csrc/common/cuda/smem_tile.cuh"

namespace tilewright {

// An operand in shared memory, with 32 bytes of K. That runs along its rows, unless `kIsMnMajor`.
template <bool kIsMnMajor>
struct SmemDescriptor {
  uint64_t descriptor;

  __device__ SmemDescriptor(uint32_t address, int leading_bytes) {
    constexpr uint64_t kSwizzle128 = uint64_t{1} << 62, kEightRows = uint64_t{1024 / 16} << 32;
    descriptor = kSwizzle128 | kEightRows | (leading_bytes / 16 << 16 | (address & 0x3ffff) / 16);
  }

  __device__ SmemDescriptor advanced(int bytes) const {
    SmemDescriptor next = *this;
    next.descriptor = descriptor >> 32 << 32 | (static_cast<uint32_t>(descriptor) + bytes / 16);
    return next;
  }
};

using KMajorDescriptor = SmemDescriptor<false>;
using MnMajorDescriptor = SmemDescriptor<true>;

// Bytes 32 * step to 32 * step + 31 of the rows of an smem tile.
__device__ __forceinline__ KMajorDescriptor columns_of(SmemTile smem, int step = 0) {
  return KMajorDescriptor(smem.address, 0).advanced(32 * step);
}

// Rows 16 * step to 16 * step + 15 of an smem tile. If they are 128 wide, they go on `rows_apart`
// below.
__device__ __forceinline__ MnMajorDescriptor rows_of(SmemTile smem, int step, int rows_apart = 0) {
  return MnMajorDescriptor(smem.address, rows_apart * SmemTile::kRowBytes)
      .advanced(16 * SmemTile::kRowBytes * step);
}

// MMAs go between these two, and their results may be read after `warpgroup_wait`.
__device__ __forceinline__ void warpgroup_arrive() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}
__device__ __forceinline__ void warpgroup_commit_batch() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kPending = 0>
__device__ __forceinline__ void warpgroup_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

template <class T>
constexpr bool kIsHalf = std::is_same_v<T, bf16> || std::is_same_v<T, fp16>;

// acc = a[64, K] * b[N, K]^T, plus acc if `add`. K is 32 bytes. N is `kN`, or all of `acc`.
template <class T, int kN = 0, int kColumns, class Acc>
__device__ __forceinline__ void wgmma(Accumulator<kColumns, Acc>& acc, KMajorDescriptor a,
                                      KMajorDescriptor b, bool add = true) {
  static_assert(kIsHalf<T> || std::is_same_v<T, e4m3> || std::is_same_v<T, int8_t>);
  wgmma_shapes::Ss<kN ? kN : kColumns>::template issue<T>(acc.values, a.descriptor, b.descriptor,
                                                          add);
}

// The same with `a` in registers, which must stay as they are until the MMA has ended.
template <class T, int kColumns, bool kIsMnMajor>
__device__ __forceinline__ void wgmma(Accumulator<kColumns>& acc, const Fragment& a,
                                      SmemDescriptor<kIsMnMajor> b, bool add = true) {
  static_assert(kIsHalf<T>);
  wgmma_shapes::Rs<kColumns>::template issue<T, kIsMnMajor>(acc.values, a.pairs, b.descriptor, add);
}

// The same over all the K of two smem tiles, whose first columns `a` and `b` describe.
template <class T, int kN = 0, int kColumns, class Acc>
__device__ __forceinline__ void wgmma_tiles(Accumulator<kColumns, Acc>& acc, KMajorDescriptor a,
                                            KMajorDescriptor b, bool add = true) {
  unrolled<4>([&](int k) { wgmma<T, kN>(acc, a.advanced(32 * k), b.advanced(32 * k), add || k); });
}

// Sets how many registers each thread of this warpgroup has. Raising waits for others to lower.
template <int kCount>
__device__ __forceinline__ void warpgroup_reg_dealloc() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}
template <int kCount>
__device__ __forceinline__ void warpgroup_reg_alloc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

__device__ __forceinline__ void warpgroup_sync() {
  asm volatile("bar.sync %0, %1;" ::"r"(1 + warpgroup_index()), "n"(kWarpgroupSize) : "memory");
}

}  // namespace tilewright
