// Describes an operand that is contiguous along K to the copy engine.
#pragma once

#include "csrc/common/cuda/tensor_map.h"
#include "csrc/gemm/cuda/problem.h"

namespace tilewright::gemm {

// `matrix` has `rows` rows, and a copy brings one step of `box_rows` of them.
inline CUtensorMap map_operand(const Problem& p, const Matrix& matrix, int rows, int box_rows) {
  return map_matrices(matrix.data, bytes_of(matrix.type),
                      {matrix.batch_stride ? p.batches : 1, rows, p.k}, matrix.batch_stride,
                      matrix.row_stride, box_rows);
}

}  // namespace tilewright::gemm
