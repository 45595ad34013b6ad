// Block scales: in each step of 128 fp8 values, one for each row of a, and one for each 128 rows of
// b. Warps of their own copy them into the stage, from any strides. `Fp8Promotion` multiplies each
// sum by a factor, the product of two of them.
//
// In shared memory a step has the scales of the tile's columns, one for each run of them, and then
// those of its rows.
#pragma once

#include "csrc/common/cuda/accumulator.cuh"
#include "csrc/common/cuda/gemm/tail.cuh"
#include "csrc/common/cuda/ptx/tma.cuh"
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

// The copies for one tile, step after step. Each instruction that copies or arrives takes a warp
// about 50 ns, which a narrow tile's step cannot spare often. So two warps share them. One has TMA
// bring the whole vectors of a's scales, if there are many. In the other each lane copies a word:
// first the runs, and then the rows that are left.
constexpr int kScaleWarps = 2;
constexpr int kScaleArrivals = 1 + kWarpSize;  // on a stage's `full`

class ScaleCopier {
  static constexpr int kRowLanes = kWarpSize - kMaxScaleRuns;

 public:
  __device__ ScaleCopier(const Problem& p, int batch, const Region& tile, int first_step)
      : a_(p.a_scales), rows_(min(tile.rows, p.m - tile.row)) {
    const Matrix& b = p.b_scales;
    of_a_ = static_cast<const float*>(a_.data) + tile.row * a_.row_stride +
            first_step * a_.column_stride;
    const bool in_vectors = a_.row_stride == 1 && a_.column_stride % 4 == 0 &&
                            reinterpret_cast<uintptr_t>(a_.data) % 16 == 0;
    bulk_rows_ = in_vectors && rows_ > kRowLanes ? rows_ / 4 * 4 : 0;
    if (const int lane = lane_index(); lane < kMaxScaleRuns) {
      const int ahead = lane * scale_run(tile.columns);
      has_word_ = ahead < min(tile.columns, p.n - tile.column);
      word_ = static_cast<const float*>(b.data) + batch * b.batch_stride +
              (tile.column + ahead) / kScaleBlock * b.row_stride + first_step * b.column_stride;
      word_stride_ = b.column_stride, word_offset_ = sizeof(float) * lane;
    } else {
      const int row = bulk_rows_ + lane - kMaxScaleRuns;
      has_word_ = row < rows_;
      word_ = of_a_ + row * a_.row_stride;
      word_stride_ = a_.column_stride, word_offset_ = scale_offset(row);
    }
  }

  // `for_each_step(copy)` calls `copy(target, full)` for each step, once its stage is empty.
  template <class ForEachStep>
  __device__ __forceinline__ void run(bool takes_vectors, ForEachStep for_each_step) {
    if (takes_vectors) {
      return for_each_step([&](uint32_t target, Mbarrier& full) {
        const int bytes = sizeof(float) * bulk_rows_;
        if (elect_one()) {
          full.arrive_and_expect_tx(bytes);
          if (bytes) tma_load_1d(target + scale_offset(0), of_a_, bytes, full);
        }
        of_a_ += a_.column_stride;
      });
    }
    const auto copy_word = [&](uint32_t target, Mbarrier& full) {
      cp_async_word(target + word_offset_, word_, has_word_);
      full.arrive_after_cp_async();
      word_ += word_stride_;
    };
    if (bulk_rows_ + kRowLanes >= rows_) return for_each_step(copy_word);
    for_each_step([&](uint32_t target, Mbarrier& full) {
#pragma unroll 1
      for (int row = kRowLanes + lane_index(); row < rows_; row += kWarpSize)
        cp_async_word(target + scale_offset(row), of_a_ + row * a_.row_stride);
      of_a_ += a_.column_stride;
      copy_word(target, full);
    });
  }

  // Asks the L2 for the next step, which is safe ahead of `pdl_wait`.
  __device__ void prefetch() const {
    if (has_word_) prefetch_line(word_);
    if (8 * lane_index() < bulk_rows_) prefetch_line(of_a_ + 8 * lane_index());
  }

 private:
  const Matrix& a_;
  const int rows_;
  int bulk_rows_;
  const float *of_a_, *word_;
  int64_t word_stride_;
  int word_offset_;
  bool has_word_;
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
    unrolled<2>([&](int i) { of_rows_[i] = of_a[8 * i]; });
    unrolled<kRuns>([&](int i) { of_runs_[i] = of_b[i]; });
  }

  __device__ float operator[](int i) const { return of_rows_[i / 2 % 2] * of_runs_[2 * i / kRun]; }

 private:
  float of_rows_[2], of_runs_[kRuns];
};

// The same where the accumulator's columns are `kRows` rows of a, and its rows share b's scale.
template <int kRows>
class SwappedBlockFactors {
 public:
  __device__ __forceinline__ void read(uint32_t step) {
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
