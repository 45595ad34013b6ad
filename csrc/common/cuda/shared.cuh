// Tiles in shared memory: their layout, asynchronous copies into them, and fragment moves.
#pragma once

#include <cstdint>

#include "csrc/common/cuda/numeric.cuh"
#include "csrc/common/cuda/sync.cuh"

namespace tilewright {

// Rows of 64 16-bit values, from a 1024-byte boundary. Each row's eight vectors are permuted by the
// row's index, as the tensor cores expect, so that neither a row nor a column has bank conflicts.
struct Panel {
  static constexpr int kColumns = 64;
  static constexpr int kRowBytes = 128;
  static constexpr int kAlignment = 1024;

  uint32_t address;

  __device__ uint32_t vector(int row, int index) const {
    return address + row * kRowBytes + ((index ^ row) & 7) * 16;
  }
  // The panel that starts `rows` rows on, a multiple of 8.
  __device__ Panel below(int rows) const { return {address + rows * kRowBytes}; }
};

// The first panel of the block's dynamic shared memory, which needs `Panel::kAlignment` spare
// bytes.
__device__ __forceinline__ Panel first_panel() {
  extern __shared__ uint8_t dynamic_bytes[];
  return {(shared_address(dynamic_bytes) + Panel::kAlignment - 1) & ~(Panel::kAlignment - 1u)};
}

// Starts to copy the first `bytes` of an aligned 16-byte vector. The rest of it becomes zeros.
__device__ __forceinline__ void copy_async(uint32_t target, const void* source, int bytes = 16) {
  asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(target), "l"(source),
               "r"(bytes)
               : "memory");
}

// Closes a group of this thread's copies.
__device__ __forceinline__ void commit_copies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits until all but the latest `kPending` groups have landed.
template <int kPending>
__device__ __forceinline__ void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Lets the tensor cores and the copy engine see this thread's writes to shared memory. A barrier
// must follow.
__device__ __forceinline__ void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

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

// Four 8 x 8 matrices, each transposed if `kTransposed`. Lane 8m + r names row r of matrix m in
// memory, and lane 4g + t holds values 2t and 2t + 1 of each one's row g.
template <bool kTransposed = false>
__device__ __forceinline__ Packed<8> load_matrices(uint32_t row) {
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
__device__ __forceinline__ void store_matrices(uint32_t row, const Packed<8>& values,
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

}  // namespace tilewright
