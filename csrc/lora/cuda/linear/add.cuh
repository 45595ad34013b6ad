// For few tokens, where the time is that of reading the weights: the decode kernel computes the
// whole update beside the GEMM, on the same SMs, and leaves it in `out`. As the tail of a tile, the
// GEMM waits for that kernel and adds the update to its accumulators.
//
// The tail is one step. Its stage holds the tile's update in subtiles of 64 columns, with zeros in
// the rows that have no adapter.
#pragma once

#include "csrc/common/cuda/accumulator.cuh"
#include "csrc/common/cuda/gemm/tail.cuh"
#include "csrc/lora/cuda/linear/problem.h"
#include "csrc/lora/cuda/plan.cuh"

namespace tilewright::lora::linear {

// For tiles of `kRows` rows.
template <int kRows>
class Add {
  static_assert(kRows <= 64);

 public:
  using Problem = AddProblem;
  static constexpr bool kRunsBeside = true;
  static constexpr int kReservedBytes = 95 * 1024;  // for a leading block, and for its L1
  static constexpr int kArrivals = kWarpSize;

  class Loader {
   public:
    __device__ Loader(const Problem& p, const gemm::TailTile& tile) : p_(p), tile_(tile.own) {
      tile_.rows = tile.is_first ? min(kRows, p.m - tile_.row) : 0;
      const Plan plan(p.lora);
      const auto rows_from = [&](int row) {
        return __ballot_sync(kAllLanes, plan.adapter_of(tile_.row + row + lane_index()) >= 0);
      };
      has_adapter_ = (kRows > 32 ? uint64_t{rows_from(32)} << 32 : 0) | rows_from(0);
    }

    // Eight lanes take a row of a subtile.
    template <class Acquire>
    __device__ __forceinline__ void load(Acquire acquire) const {
      const gemm::TailStage stage = acquire();
      const int vector = lane_index() % 8, first = tile_.column + 8 * vector;
      const int columns = min(tile_.column + tile_.columns, p_.n) - first;
      pdl_wait();
#pragma unroll 2
      for (int row = lane_index() / 8; row < tile_.rows; row += 4) {
        const auto* source =
            static_cast<const bf16*>(p_.out.data) + (tile_.row + row) * p_.out.row_stride + first;
        const uint32_t target = stage.smem.vector(row, vector);
        const int bytes = has_adapter_ >> row & 1 ? 16 : 0;
        unrolled<2>([&](int i) {
          if (64 * i < columns) cp_async(target + i * kSubtileBytes, source + 64 * i, bytes);
        });
      }
      cp_async_commit();
      cp_async_wait<0>();
      stage.full.arrive();
    }

   private:
    const Problem& p_;
    gemm::Region tile_;
    uint64_t has_adapter_;  // a bit for each row
  };

  __device__ __forceinline__ static bool add(const Problem& p, Accumulator<128>& acc,
                                             const gemm::TailStep& step) {
    const int lane = lane_index();
    const uint32_t first = step.smem.vector(16 * (warp_index() % 4) + lane % 16, lane / 16);
    unrolled<2>([&](int subtile) {
      if (64 * subtile >= p.tile_n) return;
      unrolled<4>([&](int i) {
        add_block(acc, 4 * subtile + i, ldmatrix((first ^ 32 * i) + subtile * kSubtileBytes));
      });
    });
    return true;
  }

  // Here a warp holds 16 columns of y, and all the tile's rows.
  __device__ __forceinline__ static void add_swapped(Accumulator<kRows>& acc, SmemTile smem) {
    const int lane = lane_index(), warp = warp_index();
    const uint32_t first =
        smem.below(warp / 4 * kRows).vector(lane / 16 * 8 + lane % 8, warp % 4 * 2 + lane / 8 % 2);
    unrolled<kRows / 16>(
        [&](int i) { add_block(acc, i, ldmatrix<true>(first + 16 * i * SmemTile::kRowBytes)); });
  }

 private:
  static constexpr int kSubtileBytes = kRows * SmemTile::kRowBytes;

  template <int kColumns>
  __device__ __forceinline__ static void add_block(Accumulator<kColumns>& acc, int block,
                                                   const Fragment& update) {
    unrolled<4>([&](int i) {
      const float2 two = unpack<bf16>(update.pairs[i]);
      acc.pair(block, i)[0] += two.x, acc.pair(block, i)[1] += two.y;
    });
  }
};

}  // namespace tilewright::lora::linear
