// Products without tensor cores, for any strides and alignment, and for exact fp32.
//
// Operands become `Sum`s on their way to shared memory, so one kernel serves every pair of types.
// 16 x 16 threads share a tile, and fetch the next step into registers while they multiply.
#pragma once

#include "csrc/common/cuda/shared.cuh"
#include "csrc/gemm/cuda/schedule.cuh"
#include "csrc/gemm/cuda/types.cuh"

namespace tilewright::gemm {

constexpr int kSimtSide = 16, kSimtThreads = kSimtSide * kSimtSide;

template <class Design>
__global__ void __launch_bounds__(kSimtThreads)
    simt_kernel(const __grid_constant__ typename Design::Params params) {
  Design::run(params.problem, params.schedule);
}

// A thread's share of `kRows` rows and `kDepth` columns of an operand. Neighbouring threads go
// along whichever axis has the shorter stride.
template <class Sum, int kRows, int kDepth>
class Fetcher {
  static constexpr int kCount = kRows * kDepth / kSimtThreads;

 public:
  using Tile = Sum[kDepth][kRows + 4];

  __device__ Fetcher(const Matrix& matrix, int batch, int first_row, int rows, int depth)
      : matrix_(matrix),
        start_(batch * matrix.batch_stride + first_row * matrix.row_stride),
        rows_left_(rows - first_row),
        depth_(depth),
        is_k_major_(matrix.column_stride <= matrix.row_stride) {}

  __device__ __forceinline__ void fetch(int step) {
    with_type<Sum, true>(matrix_.data, matrix_.type, [&](const auto* data) {
      unrolled<kCount>([&](int i) {
        const int k = step * kDepth + column(i);
        const int64_t offset = start_ + row(i) * matrix_.row_stride + k * matrix_.column_stride;
        values_[i] = row(i) < rows_left_ && k < depth_ ? Sum(data[offset]) : 0;
      });
    });
  }

  __device__ __forceinline__ void put(Tile& tile) const {
    unrolled<kCount>([&](int i) { tile[column(i)][row(i)] = values_[i]; });
  }

 private:
  __device__ static uint32_t index(int i) { return threadIdx.x + i * kSimtThreads; }
  __device__ int row(int i) const { return is_k_major_ ? index(i) / kDepth : index(i) % kRows; }
  __device__ int column(int i) const { return is_k_major_ ? index(i) % kDepth : index(i) / kRows; }

  const Matrix& matrix_;
  const int64_t start_;
  const int rows_left_, depth_;
  const bool is_k_major_;
  Sum values_[kCount];
};

template <class D>
class SimtDesign {
  using Sum = typename D::Sum;
  using FetcherA = Fetcher<Sum, D::kTileM, D::kTileK>;
  using FetcherB = Fetcher<Sum, D::kTileN, D::kTileK>;

  static constexpr int kRows = D::kTileM / kSimtSide, kColumns = D::kTileN / kSimtSide;
  static constexpr int kWarps = kSimtThreads / kWarpSize;
  using Places = Patch<1, 0, kColumns / 2, 2 * kSimtSide>;

  struct Stage {
    typename FetcherA::Tile a;
    typename FetcherB::Tile b;
  };

 public:
  struct Params {
    Problem problem;
    Schedule schedule;
  };

  static constexpr Footprint kFootprint = {D::kTileM, D::kTileN, D::kTileK, kWarps, sizeof(Sum)};

  static Kernel<Params> kernel(int workers, int device) {
    return {simt_kernel<SimtDesign>,
            {workers, kSimtThreads, 2 * sizeof(Stage) + Panel::kAlignment},
            device};
  }

  static Params describe(const Problem& p, const Schedule& schedule, int) { return {p, schedule}; }

  __device__ __forceinline__ static void run(const Problem& p, const Schedule& schedule) {
    release_successor();
    wait_for_predecessor();
    Units units(schedule, blockIdx.x);
    for (Unit unit; units.next(unit); __syncthreads()) {
      Sum sums[kRows * kColumns] = {};
      multiply(sums, p, unit);
      if (!take_turn<Sum, kRows * kColumns>(schedule, unit, warp_index(), kWarps, sums)) continue;
#pragma unroll 1
      for (int i = 0; i < kRows; ++i) {
        Sum values[1][kColumns];
        unrolled<kRows>([&](int known) {
          if (known != 0 && known != i) return;
          unrolled<kColumns>([&](int j) { values[0][j] = sums[known * kColumns + j]; });
        });
        finish(p, places(unit.out_batch, unit.tile_m * D::kTileM + i, unit.tile_n * D::kTileN),
               values);
      }
    }
  }

 private:
  // The thread's first row, in a tile with this corner.
  __device__ static Places places(int batch, int row, int column) {
    const int thread = threadIdx.x;
    return {batch, row + thread / kSimtSide * kRows, column + thread % kSimtSide * 2};
  }

  __device__ __forceinline__ static void multiply(Sum (&sums)[kRows * kColumns], const Problem& p,
                                                  const Unit& unit) {
    Stage* stages = static_cast<Stage*>(__cvta_shared_to_generic(first_panel().address));
    FetcherA a(p.a, unit.batch, unit.tile_m * D::kTileM, p.m, p.k);
    FetcherB b(p.b, unit.batch, unit.tile_n * D::kTileN, p.n, p.k);
    const Places own = places(0, 0, 0);
    a.fetch(unit.first_step), b.fetch(unit.first_step);
    for (int step = unit.first_step; step < unit.end_step; ++step) {
      Stage& stage = stages[step % 2];
      a.put(stage.a), b.put(stage.b);
      __syncthreads();
      if (step + 1 < unit.end_step) a.fetch(step + 1), b.fetch(step + 1);
#pragma unroll 8
      for (int k = 0; k < D::kTileK; ++k) {
        unrolled<kRows * kColumns>([&](int i) {
          sums[i] +=
              stage.a[k][own.first_row + i / kColumns] * stage.b[k][own.column(i % kColumns)];
        });
      }
    }
  }
};

template <class D>
using Simt = Scheduled<SimtDesign<D>>;

}  // namespace tilewright::gemm
