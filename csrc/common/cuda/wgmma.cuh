// The asynchronous tensor-core product of a warpgroup, which is four warps.
#pragma once

#include "csrc/common/cuda/numeric.cuh"
#include "csrc/common/cuda/shared.cuh"

namespace tilewright {

constexpr int kWarpgroupSize = 4 * kWarpSize;

// A 64 x 64 fp32 matrix. Warp w holds rows 16w to 16w + 15. Its lane 4g + t holds, in quad j,
// columns 8j + 2t and 8j + 2t + 1: first of row g, then of row g + 8.
struct Accumulator {
  float quads[8][4];

  // Keeps the compiler from moving accesses across the start or the end of a product.
  __device__ void pin() {
#pragma unroll
    for (auto& quad : quads) {
      asm volatile("" : "+f"(quad[0]), "+f"(quad[1]), "+f"(quad[2]), "+f"(quad[3])::"memory");
    }
  }
};

// Columns 16 * step to 16 * step + 15 of 64 rows of a panel.
__device__ __forceinline__ uint64_t columns_of(Panel panel, int step) {
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62, kEightRows = uint64_t{1024 / 16} << 32;
  return kSwizzle128 | kEightRows | (((panel.address & 0x3ffff) >> 4) + 2 * step);
}

// Products go between these two, and their results may be read after `await_products`.
__device__ __forceinline__ void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kPending = 0>
__device__ __forceinline__ void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

#define TILEWRIGHT_QUAD(q) "+f"(q[0]), "+f"(q[1]), "+f"(q[2]), "+f"(q[3])
#define TILEWRIGHT_QUADS(q)                                                                    \
  TILEWRIGHT_QUAD(q[0]), TILEWRIGHT_QUAD(q[1]), TILEWRIGHT_QUAD(q[2]), TILEWRIGHT_QUAD(q[3]), \
      TILEWRIGHT_QUAD(q[4]), TILEWRIGHT_QUAD(q[5]), TILEWRIGHT_QUAD(q[6]), TILEWRIGHT_QUAD(q[7])
#define TILEWRIGHT_WGMMA_64(type)                                                     \
  "wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type                         \
  " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17," \
  " %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, "

// sum += left[64, 16] * right[64, 16]^T.
template <class T>
__device__ __forceinline__ void wgmma(Accumulator& sum, uint64_t left, uint64_t right) {
  if constexpr (std::is_same_v<T, bf16>) {
    asm volatile(TILEWRIGHT_WGMMA_64("bf16") "%32, %33, 1, 1, 1, 0, 0;"
                 : TILEWRIGHT_QUADS(sum.quads)
                 : "l"(left), "l"(right));
  } else {
    asm volatile(TILEWRIGHT_WGMMA_64("f16") "%32, %33, 1, 1, 1, 0, 0;"
                 : TILEWRIGHT_QUADS(sum.quads)
                 : "l"(left), "l"(right));
  }
}

}  // namespace tilewright
