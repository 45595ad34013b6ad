// The scales and the bias of a warp's 16 rows and `kSubtiles` subtiles of 64 columns, read all at
// once so that the warp waits for memory once. A lane holds its own rows' values, and those of two
// columns in each subtile.
//
// An absent scale counts as 1 and an absent bias as -0, which change no bit of any value.
#pragma once

#include "csrc/common/cuda/gemm/epilogue.cuh"
#include "csrc/common/cuda/ptx/mma.cuh"

namespace tilewright::gemm {

template <int kSubtiles>
class HeldVectors {
 public:
  __device__ __forceinline__ HeldVectors(const Problem& p, int first_row, int first_column) {
    const auto row = [&](int i) { return min(first_row + lane_row() + 8 * i, p.m - 1); };
    const auto column = [&](int i) {
      return min(first_column + i / 2 * 64 + 2 * lane_index() + i % 2, p.n - 1);
    };
    read<float>(row_scales_, p.row_scale, 1.0f, row);
    read<float>(column_scales_, p.column_scale, 1.0f, column);
    read_bias(row_biases_, p.row_bias, row);
    read_bias(column_biases_, p.column_bias, column);
  }

  // Each takes the next subtile, and does as `Epilogue` does.
  __device__ __forceinline__ void scale(float (&values)[2][16]) {
    visit_next(values, column_scales_,
               [&](float& x, int i, float scale) { x = times(x, times(row_scales_[i], scale)); });
  }
  __device__ __forceinline__ void add_bias(float (&values)[2][16]) {
    visit_next(values, column_biases_,
               [&](float& x, int i, float bias) { x = plus(plus(x, bias), row_biases_[i]); });
  }

 private:
  template <class Visit>
  __device__ __forceinline__ static void visit_next(float (&values)[2][16],
                                                    float (&held)[2 * kSubtiles], Visit visit) {
    unrolled<16>([&](int j) {
      const float own = __shfl_sync(kAllLanes, held[j % 2], j / 2 * 4 + lane_part());
      unrolled<2>([&](int i) { visit(values[i][j], i, own); });
    });
    unrolled<2 * kSubtiles - 2>([&](int i) { held[i] = held[i + 2]; });
  }

  template <class T, int kCount, class Index>
  __device__ __forceinline__ static void read(float (&target)[kCount], const Vector& vector,
                                              float absent, Index index) {
    const T* data = static_cast<const T*>(vector.data);
    unrolled<kCount>([&](int i) {
      target[i] = data ? float(data[int64_t{index(i)} * int(vector.stride)]) : absent;
    });
  }

  template <int kCount, class Index>
  __device__ __forceinline__ static void read_bias(float (&target)[kCount], const Vector& vector,
                                                   Index index) {
    with_type<float>(vector.data, vector.type, [&](auto* data) {
      read<std::remove_pointer_t<decltype(data)>>(target, vector, -0.0f, index);
    });
  }

  float row_scales_[2], row_biases_[2], column_scales_[2 * kSubtiles],
      column_biases_[2 * kSubtiles];
};

}  // namespace tilewright::gemm
