// The asynchronous MMA of a warpgroup, which is four warps.
#pragma once

#include "csrc/common/cuda/ptx/mma.cuh"
#include "csrc/common/cuda/smem_tile.cuh"

namespace tilewright {

// Keeps the compiler from moving what writes or reads a value across this point.
__device__ __forceinline__ void fence_operand(float& value) {
  asm volatile("" : "+f"(value)::"memory");
}
__device__ __forceinline__ void fence_operand(int& value) {
  asm volatile("" : "+r"(value)::"memory");
}

// A 64 x `kColumns` matrix. Warp w holds rows 16w to 16w + 15. Its lane 4g + t holds, in quad
// j, columns 8j + 2t and 8j + 2t + 1: first of row g, then of row g + 8.
template <int kColumns, class Acc = float>
struct Accumulator {
  Acc quads[kColumns / 8][4];

  // Pair `i` of the warp's 16 x 16 block `block`, in the order of a `Fragment`.
  __device__ Acc* pair(int block, int i) { return quads[2 * block + i / 2] + i % 2 * 2; }
  __device__ const Acc* pair(int block, int i) const {
    return quads[2 * block + i / 2] + i % 2 * 2;
  }

  // Keeps the compiler from moving accesses across the start or the end of an MMA.
  __device__ void fence_operand() {
#pragma unroll  // by index: a loop over references is not always unrolled
    for (int i = 0; i < kColumns / 2; ++i) tilewright::fence_operand(quads[i / 4][i % 4]);
  }
};

// The warp's 16 x 16 block `block`, in 16 bits.
template <class T, int kColumns>
__device__ __forceinline__ Fragment rounded(const Accumulator<kColumns>& acc, int block) {
  Fragment fragment;
#pragma unroll
  for (int i = 0; i < 4; ++i)
    fragment.pairs[i] = pack<T>(acc.pair(block, i)[0], acc.pair(block, i)[1]);
  return fragment;
}

// An operand in shared memory, 16 deep. It is `kTransposed` if K runs down its rows.
template <bool kTransposed>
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

// Columns 16 * step to 16 * step + 15 of an smem tile.
__device__ __forceinline__ SmemDescriptor<false> columns_of(SmemTile smem, int step) {
  return SmemDescriptor<false>(smem.address, 0).advanced(32 * step);
}

// Rows 16 * step to 16 * step + 15 of an smem tile. If they are 128 wide, they go on `rows_apart`
// below.
__device__ __forceinline__ SmemDescriptor<true> rows_of(SmemTile smem, int step,
                                                        int rows_apart = 0) {
  return SmemDescriptor<true>(smem.address, rows_apart * SmemTile::kRowBytes)
      .advanced(16 * SmemTile::kRowBytes * step);
}

// GEMMs go between these two, and their results may be read after `warpgroup_wait`.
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

// clang-format off
#define TILEWRIGHT_QUAD(j) \
  "+f"(acc.quads[j][0]), "+f"(acc.quads[j][1]), "+f"(acc.quads[j][2]), "+f"(acc.quads[j][3])
#define TILEWRIGHT_QUADS(j) \
  TILEWRIGHT_QUAD(j), TILEWRIGHT_QUAD(j + 1), TILEWRIGHT_QUAD(j + 2), TILEWRIGHT_QUAD(j + 3)
#define TILEWRIGHT_SUMS_64 TILEWRIGHT_QUADS(0), TILEWRIGHT_QUADS(4)
#define TILEWRIGHT_SUMS_128 TILEWRIGHT_SUMS_64, TILEWRIGHT_QUADS(8), TILEWRIGHT_QUADS(12)
#define TILEWRIGHT_NAMES_64 \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define TILEWRIGHT_NAMES_128 TILEWRIGHT_NAMES_64 ", " \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define TILEWRIGHT_WGMMA_OF(type, n, rest, ...) \
  asm volatile("{ .reg .pred add; setp.ne.b32 add, " rest("wgmma.mma_async.sync.aligned.m64n" #n \
               "k16.f32." type "." type " {" TILEWRIGHT_NAMES_##n "}, ") "; }" \
               : TILEWRIGHT_SUMS_##n : "r"(int{add}), __VA_ARGS__)
#define TILEWRIGHT_WGMMA(n, rest, ...) \
  if constexpr (kColumns == n && std::is_same_v<T, bf16>) \
    TILEWRIGHT_WGMMA_OF("bf16", n, rest, __VA_ARGS__); \
  if constexpr (kColumns == n && std::is_same_v<T, fp16>) \
    TILEWRIGHT_WGMMA_OF("f16", n, rest, __VA_ARGS__)
#define TILEWRIGHT_SHARED_64(start) "%32, 0;" start "%33, %34, add, 1, 1, 0, 0"
#define TILEWRIGHT_SHARED_128(start) "%64, 0;" start "%65, %66, add, 1, 1, 0, 0"
#define TILEWRIGHT_HELD_64(start) "%32, 0;" start "{%33, %34, %35, %36}, %37, add, 1, 1, %38"
#define TILEWRIGHT_HELD_128(start) "%64, 0;" start "{%65, %66, %67, %68}, %69, add, 1, 1, %70"
// clang-format on

// acc = left[64, 16] * right[kColumns, 16]^T, plus acc if `add`.
template <class T, int kColumns>
__device__ __forceinline__ void wgmma(Accumulator<kColumns>& acc, SmemDescriptor<false> left,
                                      SmemDescriptor<false> right, bool add = true) {
  static_assert(kColumns == 64 || kColumns == 128);
  TILEWRIGHT_WGMMA(64, TILEWRIGHT_SHARED_64, "l"(left.descriptor), "l"(right.descriptor));
  TILEWRIGHT_WGMMA(128, TILEWRIGHT_SHARED_128, "l"(left.descriptor), "l"(right.descriptor));
}

// The same with `left` in registers, which must stay as they are until the MMA has ended.
template <class T, int kColumns, bool kTransposed>
__device__ __forceinline__ void wgmma(Accumulator<kColumns>& acc, const Fragment& left,
                                      SmemDescriptor<kTransposed> right, bool add = true) {
  static_assert(kColumns == 64 || kColumns == 128);
  const uint32_t* l = left.pairs;
#define TILEWRIGHT_INPUTS \
  "r"(l[0]), "r"(l[1]), "r"(l[2]), "r"(l[3]), "l"(right.descriptor), "n"(int{kTransposed})
  TILEWRIGHT_WGMMA(64, TILEWRIGHT_HELD_64, TILEWRIGHT_INPUTS);
  TILEWRIGHT_WGMMA(128, TILEWRIGHT_HELD_128, TILEWRIGHT_INPUTS);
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
