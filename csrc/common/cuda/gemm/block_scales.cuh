// Block scales: in each step of 128 fp8 values, one for each row of a, and one for each 128 rows of
// b. A warp of its own copies them into the stage word by word, so they may have any strides. The
// consumers multiply them in pairs while the step's MMAs run, and `Fp8Promotion` applies these
// factors.
//
// In shared memory a step has the scales of the tile's columns, one for each run of them, and then
// those of its rows.
#pragma once

#include "csrc/common/cuda/accumulator.cuh"
#include "csrc/common/cuda/gemm/problem.h"
#include "csrc/common/cuda/ptx/ld_st.cuh"
#include "csrc/common/cuda/warp.cuh"

namespace tilewright::gemm {

constexpr int kScaleBlock = 128;
constexpr int kMaxScaleRuns = 12;

// So many neighbouring columns share a scale, in every tile of this width.
constexpr int scale_run(int tile_columns) {
  return std::min(tile_columns & -tile_columns, +kScaleBlock);
}

// Where a row's scale lies in a step, and so also the size of a step of so many rows.
constexpr int scale_offset(int row) { return sizeof(float) * (kMaxScaleRuns + row); }

// A warp's copies for one tile, step after step. Each lane arrives once on a stage's `full`.
class ScaleCopier {
 public:
  __device__ ScaleCopier(const Problem& p, int batch, int column, int tile_columns, int first_step)
      : p_(p) {
    const int ahead = lane_index() * scale_run(tile_columns);
    has_run_ = ahead < min(tile_columns, p.n - column);
    of_a_ = static_cast<const float*>(p.a_scales.data) + first_step * p.a_scales.column_stride;
    of_b_ = static_cast<const float*>(p.b_scales.data) + first_step * p.b_scales.column_stride +
            batch * p.b_scales.batch_stride +
            (column + ahead) / kScaleBlock * p.b_scales.row_stride;
  }

  // The tile has `rows` rows within the result, and its row i is row `row_of(i)` of a.
  template <int kMaxRows = 256, class RowOf>
  __device__ __forceinline__ void copy_step(uint32_t target, Mbarrier& full, int rows,
                                            RowOf row_of) {
    cp_async_word(target + sizeof(float) * lane_index(), of_b_, has_run_);
    const int lane = unhoisted(lane_index());
#pragma unroll
    for (int first = 0; first < kMaxRows; first += kWarpSize) {
      if (first % 64 == 0 && first && first >= rows) break;
      const int row = first + lane;
      cp_async_word(target + scale_offset(row), of_a_ + row_of(row) * p_.a_scales.row_stride,
                    row < rows);
    }
    full.arrive_after_cp_async();
    of_a_ += p_.a_scales.column_stride, of_b_ += p_.b_scales.column_stride;
  }

  // Asks the L2 for the start of the next step, which is safe ahead of `pdl_wait`.
  __device__ void prefetch(int row) const {
    if (has_run_) prefetch_line(of_b_);
    if (row < p_.m) prefetch_line(of_a_ + row * p_.a_scales.row_stride);
  }

 private:
  const Problem& p_;
  const float *of_a_, *of_b_;
  bool has_run_;
};

__device__ __forceinline__ const float* scales_at(uint32_t address) {
  return static_cast<const float*>(__cvta_shared_to_generic(address));
}

// A step's factor for each of a lane's values in an `Accumulator<kColumns>`.
template <int kColumns>
class BlockFactors {
  static constexpr int kRun = scale_run(kColumns), kRuns = kColumns / kRun;
  static_assert(kRuns <= kMaxScaleRuns);

 public:
  // `row` is the lane's first in the tile.
  __device__ __forceinline__ void read(uint32_t step, int row) {
    const float* of_b = static_cast<const float*>(__builtin_assume_aligned(scales_at(step), 16));
    const float* of_a = scales_at(step + scale_offset(row));
    unrolled<2 * kRuns>([&](int i) { factors_[i] = of_a[i % 2 * 8] * of_b[i / 2]; });
    unrolled<2 * kRuns>([&](int i) { fence_operand(factors_[i]); });
  }

  __device__ float operator[](int i) const { return factors_[2 * i / kRun * 2 + i / 2 % 2]; }

 private:
  float factors_[2 * kRuns];
};

// The same where the accumulator's columns are `kRows` rows of a, and its rows share b's scale.
template <int kRows>
class SwappedBlockFactors {
 public:
  __device__ __forceinline__ void read(uint32_t step, int /*row*/ = 0) {
    const float of_b = *scales_at(step);
    const auto* of_a = reinterpret_cast<const float2*>(scales_at(step + scale_offset(0)));
    unrolled<kRows / 8>([&](int i) {
      const float2 two = of_a[4 * i + lane_part()];
      factors_[2 * i] = two.x * of_b, factors_[2 * i + 1] = two.y * of_b;
    });
    unrolled<kRows / 4>([&](int i) { fence_operand(factors_[i]); });
  }

  __device__ float operator[](int i) const { return factors_[i / 4 * 2 + i % 2]; }

 private:
  float factors_[kRows / 4];
};

}  // namespace tilewright::gemm
