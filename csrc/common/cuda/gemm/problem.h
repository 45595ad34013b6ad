// A GEMM as the tile scheduler and the epilogue see it.
#pragma once

#include "csrc/common/cuda/host/tensor_map.h"

namespace tilewright::gemm {

enum class Type { kF64, kF32, kBf16, kF16, kE4m3, kE5m2, kI8, kU8, kI32 };

// In the order of `ACTIVATIONS` in ops/gemm/calls.py.
enum class Activation { kNone, kRelu, kGelu, kSilu };

enum class SplitMode { kSerial, kParallel, kStreamK };

constexpr int bytes_of(Type type) {
  constexpr int kBytes[] = {8, 4, 2, 2, 1, 1, 1, 1, 4};
  return kBytes[static_cast<int>(type)];
}

// Strides count values. `data` is null if there is no such argument.
struct Matrix {
  void* data;
  int64_t batch_stride, row_stride, column_stride;
  Type type;

  // Whether each row is contiguous, and starts on a multiple of `bytes`.
  bool has_rows_aligned_to(int bytes) const {
    const int64_t starts = (batch_stride | row_stride) * bytes_of(type);
    return column_stride == 1 && (starts | reinterpret_cast<intptr_t>(data)) % bytes == 0;
  }
};

struct Vector {
  const void* data;
  int64_t stride;
  Type type;
};

// out = activation(alpha * row_scale * column_scale * (a @ b^T) + beta * c + either bias)
struct Problem {
  // Whether `out` may have 8 bits. A derived problem that says no has shorter kernels.
  static constexpr bool kHasByteResults = true;

  int batches, m, n, k;
  Matrix a, b;  // [m, k] and [n, k]
  Matrix c, out;
  Vector row_scale, column_scale, row_bias, column_bias;
  double alpha, beta;
  Activation activation;
  bool writes_pairs;   // two neighbours in a row of `out` take one access
  bool is_transposed;  // so a has the weights, not b

  // With a parallel split, part s of batch i is written as batch `s * batches + i`.
  int splits;
  SplitMode split_mode;
  int runs;  // of K that a block adds up apart, if it is not split: see runs.cuh

  // For a kernel that takes its tile at run time.
  int tile_m, tile_n, cluster_m, cluster_n;

  // For a kernel with block scales: fp32 [m, k / 128] and [n / 128, k / 128].
  Matrix a_scales, b_scales;
};

#ifndef __CUDACC_RTC__
// For a K-major operand of `rows` rows. A copy brings one step of `box_rows` of them.
inline CUtensorMap map_operand(const Problem& p, const Matrix& matrix, int rows, int box_rows) {
  return map_matrices(bytes_of(matrix.type), {matrix.batch_stride ? p.batches : 1, rows, p.k},
                      matrix.batch_stride, matrix.row_stride, box_rows);
}
#endif

}  // namespace tilewright::gemm
