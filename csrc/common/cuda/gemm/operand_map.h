// Describes an operand that is K-major to TMA.
#pragma once

#include "csrc/common/cuda/gemm/problem.h"
#include "csrc/common/cuda/host/tensor_map.h"

namespace tilewright::gemm {

// `matrix` has `rows` rows, and a copy brings one step of `box_rows` of them.
inline CUtensorMap map_operand(const Problem& p, const Matrix& matrix, int rows, int box_rows) {
  return map_matrices(bytes_of(matrix.type), {matrix.batch_stride ? p.batches : 1, rows, p.k},
                      matrix.batch_stride, matrix.row_stride, box_rows);
}

}  // namespace tilewright::gemm
