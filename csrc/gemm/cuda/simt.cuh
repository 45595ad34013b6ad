// GEMMs without tensor cores, for any strides and alignment, and for exact fp32.
//
// Operands become `Acc`s on their way to shared memory, so one kernel serves every pair of types.
// 16 x 16 threads share a tile, and fetch the next step into registers while they multiply.
#pragma once

#include "csrc/common/cuda/gemm/types.cuh"
#include "csrc/common/cuda/ptx/pdl.cuh"
#include "csrc/common/cuda/smem_tile.cuh"
#include "csrc/gemm/cuda/pinned_launcher.cuh"

namespace tilewright::gemm {

constexpr int kSimtSide = 16, kSimtThreads = kSimtSide * kSimtSide;

// A thread's share of `kRows` rows and `kTileK` columns of an operand. Neighbouring threads go
// along whichever axis has the shorter stride.
template <class Acc, int kRows, int kTileK>
class Fetcher {
  static constexpr int kCount = kRows * kTileK / kSimtThreads;

 public:
  using Tile = Acc[kTileK][kRows + 4];

  __device__ Fetcher(const Matrix& matrix, int batch, int first_row, int rows, int k)
      : matrix_(matrix),
        start_(batch * matrix.batch_stride + first_row * matrix.row_stride),
        rows_left_(rows - first_row),
        k_(k),
        is_k_major_(matrix.column_stride <= matrix.row_stride) {}

  __device__ __forceinline__ void fetch(int step) {
    with_type<Acc, true>(matrix_.data, matrix_.type, [&](const auto* data) {
      unrolled<kCount>([&](int i) {
        const int k = step * kTileK + column(i);
        const int64_t offset = start_ + row(i) * matrix_.row_stride + k * matrix_.column_stride;
        values_[i] = row(i) < rows_left_ && k < k_ ? Acc(data[offset]) : 0;
      });
    });
  }

  __device__ __forceinline__ void put(Tile& tile) const {
    unrolled<kCount>([&](int i) { tile[column(i)][row(i)] = values_[i]; });
  }

 private:
  __device__ static uint32_t index(int i) { return threadIdx.x + i * kSimtThreads; }
  __device__ int row(int i) const { return is_k_major_ ? index(i) / kTileK : index(i) % kRows; }
  __device__ int column(int i) const { return is_k_major_ ? index(i) % kTileK : index(i) / kRows; }

  const Matrix& matrix_;
  const int64_t start_;
  const int rows_left_, k_;
  const bool is_k_major_;
  Acc values_[kCount];
};

template <class D>
class SimtDesign {
  using Acc = typename D::Acc;
  using FetcherA = Fetcher<Acc, D::kTileM, D::kTileK>;
  using FetcherB = Fetcher<Acc, D::kTileN, D::kTileK>;

  static constexpr int kRows = D::kTileM / kSimtSide, kColumns = D::kTileN / kSimtSide;
  static constexpr int kWarps = kSimtThreads / kWarpSize;
  using Places = Patch<1, 0, kColumns / 2, 2 * kSimtSide>;

  struct Stage {
    typename FetcherA::Tile a;
    typename FetcherB::Tile b;
  };

 public:
  // Left alone, ptxas may squeeze a small tile into registers for three blocks, which is slower.
  static constexpr int kMinBlocks = kRows * kColumns * sizeof(Acc) <= 128 ? 2 : 0;
  static constexpr Blueprint kBlueprint = {{D::kTileM, D::kTileN, D::kTileK, kWarps, sizeof(Acc)},
                                           kSimtThreads,
                                           2 * sizeof(Stage) + SmemTile::kAlignment};

  __device__ __forceinline__ static void run(const PinnedParams& params) {
    const Problem& p = params.problem;
    const TileSchedule& schedule = params.schedule;
    pdl_launch_dependents();
    pdl_wait();
    TileScheduler scheduler(schedule, blockIdx.x);
    for (WorkTile work; scheduler.next(work); __syncthreads()) {
      Acc acc[kRows * kColumns] = {};
      multiply(acc, p, work);
      if (!take_turn<Acc, kRows * kColumns>(schedule, work, warp_index(), kWarps, acc)) continue;
#pragma unroll 1
      for (int i = 0; i < kRows; ++i) {
        Acc values[1][kColumns];
        unrolled<kRows>([&](int known) {
          if (known != 0 && known != i) return;
          unrolled<kColumns>([&](int j) { values[0][j] = acc[known * kColumns + j]; });
        });
        finish(p, places(work.out_batch, work.tile_m * D::kTileM + i, work.tile_n * D::kTileN),
               values);
      }
    }
  }

 private:
  // The thread's first row, in a tile with this coord.
  __device__ static Places places(int batch, int row, int column) {
    const int thread = threadIdx.x;
    return {batch, row + thread / kSimtSide * kRows, column + thread % kSimtSide * 2};
  }

  __device__ __forceinline__ static void multiply(Acc (&acc)[kRows * kColumns], const Problem& p,
                                                  const WorkTile& work) {
    Stage* stages = static_cast<Stage*>(__cvta_shared_to_generic(smem_base().address));
    FetcherA a(p.a, work.batch, work.tile_m * D::kTileM, p.m, p.k);
    FetcherB b(p.b, work.batch, work.tile_n * D::kTileN, p.n, p.k);
    const Places own = places(0, 0, 0);
    a.fetch(work.first_step), b.fetch(work.first_step);
    for (int step = work.first_step; step < work.end_step; ++step) {
      Stage& stage = stages[step % 2];
      a.put(stage.a), b.put(stage.b);
      __syncthreads();
      if (step + 1 < work.end_step) a.fetch(step + 1), b.fetch(step + 1);
#pragma unroll 8
      for (int k = 0; k < D::kTileK; ++k) {
        unrolled<kRows * kColumns>([&](int i) {
          acc[i] += stage.a[k][own.first_row + i / kColumns] * stage.b[k][own.column(i % kColumns)];
        });
      }
    }
  }
};

template <class D>
using Simt = Pinned<SimtDesign<D>>;

}  // namespace tilewright::gemm
