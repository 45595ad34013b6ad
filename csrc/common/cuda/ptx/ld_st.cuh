// Loads and stores: global memory, cp.async, shared memory, and distributed shared memory (DSMEM).
#pragma once

#include <cstdint>

#include "csrc/common/cuda/ptx/barrier.cuh"
#include "csrc/common/cuda/ptx/math.cuh"
#include "csrc/common/cuda/tensor_view.h"

namespace tilewright {

// The loads are volatile so that none moves above `pdl_wait`, and so that a batch of them is issued
// in the order written, ahead of its first use.

// Whether other warps of the block will read the same bytes, which makes them worth room in the L1.
enum class Reuse { kNone, kByBlock };

// Loads one aligned vector, or gives zeros if not `wanted`.
template <int kCount, Reuse kReuse = Reuse::kNone>
__device__ __forceinline__ Packed<kCount> load_vector(const void* source, bool wanted = true) {
  static_assert(kCount == 8 || (kCount == 4 && kReuse == Reuse::kNone));
  Packed<kCount> values = {};
  uint32_t* v = values.pairs;
  if (!wanted) return values;
  if constexpr (kCount == 4) {
    asm volatile("ld.global.L1::no_allocate.L2::128B.v2.b32 {%0, %1}, [%2];"
                 : "=r"(v[0]), "=r"(v[1])
                 : "l"(source));
  } else if constexpr (kReuse == Reuse::kNone) {
    asm volatile("ld.global.L1::no_allocate.L2::128B.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v[0]), "=r"(v[1]), "=r"(v[2]), "=r"(v[3])
                 : "l"(source));
  } else {
    asm volatile("ld.global.L2::128B.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v[0]), "=r"(v[1]), "=r"(v[2]), "=r"(v[3])
                 : "l"(source));
  }
  return values;
}

// Leaves `value` as it is if not `wanted`.
__device__ __forceinline__ void load_word(float& value, const float* source, bool wanted) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.f32 %0, [%1]; }"
               : "+f"(value)
               : "l"(source), "r"(int{wanted}));
}

__device__ __forceinline__ void store_vector(void* target, const Packed<8>& values,
                                             bool wanted = true) {
  const uint32_t* v = values.pairs;
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %5, 0; @p st.global.v4.b32 [%0], {%1, %2, %3, %4}; }" ::"l"(
          target),
      "r"(v[0]), "r"(v[1]), "r"(v[2]), "r"(v[3]), "r"(int{wanted}));
}

__device__ __forceinline__ void store_vector(void* target, const Packed<4>& values, bool wanted) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %3, 0; @p st.global.v2.b32 [%0], {%1, %2}; }" ::"l"(target),
      "r"(values.pairs[0]), "r"(values.pairs[1]), "r"(int{wanted}));
}

// Loads the first `count` values one by one, at any stride and alignment. The rest are zeros.
template <int kCount>
__device__ __forceinline__ Packed<kCount> load_strided(const uint16_t* source, int64_t stride,
                                                       int count) {
  Packed<kCount> values = {};
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const uint32_t value = i < count ? source[i * stride] : 0;
    values.pairs[i / 2] |= value << (i % 2 * 16);
  }
  return values;
}

template <int kCount>
__device__ __forceinline__ void store_strided(uint16_t* target, int64_t stride, int count,
                                              const Packed<kCount>& values) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (i < count) target[i * stride] = values.pairs[i / 2] >> (i % 2 * 16);
  }
}

// An entry of a vector or a matrix of int32 or int64.
__device__ __forceinline__ int64_t read_index(const TensorView<>& indices, int row,
                                              int column = 0) {
  const int64_t at = row * indices.strides[0] + column * indices.strides[1];
  return indices.is_wide ? __ldcg(static_cast<const int64_t*>(indices.data) + at)
                         : __ldcg(static_cast<const int*>(indices.data) + at);
}

// The L2 is coherent, so this is safe even while an earlier kernel still writes the line.
__device__ __forceinline__ void prefetch_line(const void* source) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(source));
}

// Starts to copy the first `bytes` of an aligned 16-byte vector. The rest of it becomes zeros.
__device__ __forceinline__ void cp_async(uint32_t target, const void* source, int bytes = 16) {
  asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(target), "l"(source),
               "r"(bytes)
               : "memory");
}

// The same for four bytes.
__device__ __forceinline__ void cp_async_word(uint32_t target, const void* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(target), "l"(source) : "memory");
}

__device__ __forceinline__ void cp_async_word(uint32_t target, const void* source, bool wanted) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.ca.shared.global [%0], [%1], 4; }" ::"r"(
          target),
      "l"(source), "r"(int{wanted})
      : "memory");
}

// Closes a group of this thread's copies.
__device__ __forceinline__ void cp_async_commit() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits until all but the latest `kPending` groups have landed.
template <int kPending>
__device__ __forceinline__ void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

__device__ __forceinline__ void cp_async_wait_all() { cp_async_commit(), cp_async_wait<0>(); }

__device__ __forceinline__ Packed<8> load_shared(uint32_t source) {
  Packed<8> values;
  uint32_t* v = values.pairs;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v[0]), "=r"(v[1]), "=r"(v[2]), "=r"(v[3])
               : "r"(source)
               : "memory");
  return values;
}

__device__ __forceinline__ void store_shared(uint32_t target, const Packed<8>& values) {
  const uint32_t* v = values.pairs;
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(target), "r"(v[0]), "r"(v[1]),
               "r"(v[2]), "r"(v[3])
               : "memory");
}

__device__ __forceinline__ void store_shared(uint32_t target, uint32_t low, uint32_t high) {
  asm volatile("st.shared.v2.b32 [%0], {%1, %2};" ::"r"(target), "r"(low), "r"(high) : "memory");
}

// Four 8 x 8 matrices, each transposed if `kTransposed`. Lane 8m + r names row r of matrix m in
// memory, and lane 4g + t holds values 2t and 2t + 1 of each one's row g.
template <bool kTransposed = false>
__device__ __forceinline__ Packed<8> ldmatrix(uint32_t row) {
  Packed<8> values;
  uint32_t* v = values.pairs;
#define TILEWRIGHT_LOAD(option)                                                             \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" option ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(v[0]), "=r"(v[1]), "=r"(v[2]), "=r"(v[3])                             \
               : "r"(row)                                                                   \
               : "memory")
  if constexpr (kTransposed) {
    TILEWRIGHT_LOAD(".trans");
  } else {
    TILEWRIGHT_LOAD("");
  }
#undef TILEWRIGHT_LOAD
  return values;
}

template <bool kTransposed = false>
__device__ __forceinline__ void stmatrix(uint32_t row, const Packed<8>& values,
                                         bool wanted = true) {
  const uint32_t* v = values.pairs;
#define TILEWRIGHT_STORE(option)                                                               \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p stmatrix.sync.aligned.m8n8.x4" option \
               ".shared.b16 [%0], {%1, %2, %3, %4}; }" ::"r"(row),                             \
               "r"(v[0]), "r"(v[1]), "r"(v[2]), "r"(v[3]), "r"(int{wanted})                    \
               : "memory")
  if constexpr (kTransposed) {
    TILEWRIGHT_STORE(".trans");
  } else {
    TILEWRIGHT_STORE("");
  }
#undef TILEWRIGHT_STORE
}

// Reads `block`'s copy of a shared-memory address.
__device__ __forceinline__ float4 ld_dsmem(int block, uint32_t address) {
  float4 value;
  asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(value.x), "=f"(value.y), "=f"(value.z), "=f"(value.w)
               : "r"(mapa(block, address)));
  return value;
}

// Writes to `block`'s copy of `target`, and counts the bytes on its copy of `barrier`.
__device__ __forceinline__ void st_async(int block, float4* target, float4 value,
                                         Mbarrier& barrier) {
  asm volatile(
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, "
      "[%5];" ::"r"(mapa(block, target)),
      "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w), "r"(mapa(block, &barrier))
      : "memory");
}

__device__ __forceinline__ void st_async(int block, void* target, uint2 value, Mbarrier& barrier) {
  asm volatile(
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.b32 [%0], {%1, %2}, [%3];" ::"r"(
          mapa(block, target)),
      "r"(value.x), "r"(value.y), "r"(mapa(block, &barrier))
      : "memory");
}

}  // namespace tilewright
