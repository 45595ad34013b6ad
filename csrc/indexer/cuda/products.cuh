// The indexer's warpgroup MMAs whose operands are both in shared memory.
#pragma once

#include "csrc/common/cuda/ptx/wgmma.cuh"

namespace tilewright::indexer {

using IntegerAccumulator = Accumulator<128, int>;

// clang-format off
#define TILEWRIGHT_INTEGER_QUAD(j) \
  "+r"(acc.quads[j][0]), "+r"(acc.quads[j][1]), "+r"(acc.quads[j][2]), "+r"(acc.quads[j][3])
#define TILEWRIGHT_INTEGER_QUADS(j) TILEWRIGHT_INTEGER_QUAD(j), TILEWRIGHT_INTEGER_QUAD(j + 1), \
  TILEWRIGHT_INTEGER_QUAD(j + 2), TILEWRIGHT_INTEGER_QUAD(j + 3)
#define TILEWRIGHT_NAMES_192 TILEWRIGHT_NAMES_128 ", " \
  "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, " \
  "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"

// sum = left[64, 32] * right[128, 32]^T in int8, plus sum if `add`.
__device__ __forceinline__ void multiply(IntegerAccumulator& acc, SmemDescriptor<false> left,
                                         SmemDescriptor<false> right, bool add = true) {
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %64, 0;"
               "wgmma.mma_async.sync.aligned.m64n128k32.s32.s8.s8"
               " {" TILEWRIGHT_NAMES_128 "}, %65, %66, add; }"
               : TILEWRIGHT_INTEGER_QUADS(0), TILEWRIGHT_INTEGER_QUADS(4),
                 TILEWRIGHT_INTEGER_QUADS(8), TILEWRIGHT_INTEGER_QUADS(12)
               : "r"(int{add}), "l"(left.descriptor), "l"(right.descriptor));
}

// sum = left[64, 16] * right[192, 16]^T in bf16, plus sum if `add`.
__device__ __forceinline__ void multiply(Accumulator<192>& acc, SmemDescriptor<false> left,
                                         SmemDescriptor<false> right, bool add) {
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %96, 0;"
               "wgmma.mma_async.sync.aligned.m64n192k16.f32.bf16.bf16"
               " {" TILEWRIGHT_NAMES_192 "}, %97, %98, add, 1, 1, 0, 0; }"
               : TILEWRIGHT_SUMS_128, TILEWRIGHT_QUADS(16), TILEWRIGHT_QUADS(20)
               : "r"(int{add}), "l"(left.descriptor), "l"(right.descriptor));
}
// clang-format on

__device__ __forceinline__ void multiply(Accumulator<64>& acc, SmemDescriptor<false> left,
                                         SmemDescriptor<false> right, bool add) {
  wgmma<bf16>(acc, left, right, add);
}

}  // namespace tilewright::indexer
