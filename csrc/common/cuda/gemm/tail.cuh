// A tail fuses more work into `persistent` or `swap_ab`: further steps after those of K, through
// the same pipeline and into the same accumulators. One more warp loads them, and has all of K's
// time to find out what they are. lora/cuda/linear/ has two.
//
// A tail has the members of `NoTail`, and these:
//
//   Loader(p, tile)               of that warp, for one work tile
//   loader.load(acquire)          at least one step, and as many in each block that shares stages.
//                                 `acquire()` gives the next `TailStage`
//   add(p, acc, step)             a consumer's part of a step; returns whether it was the last
//   add_swapped(acc, smem)        the same in `swap_ab`, whose tail is one step
#pragma once

#include "csrc/common/cuda/gemm/problem.h"
#include "csrc/common/cuda/ptx/pdl.cuh"
#include "csrc/common/cuda/smem_tile.cuh"

namespace tilewright::gemm {

struct NoTail {
  using Problem = gemm::Problem;

  // Whether the kernel runs beside the one ahead of it, which must then start it only once a and b
  // are ready. The tail waits for that kernel. `persistent` leaves it half of the registers, and so
  // has tiles of up to 64 x 128.
  static constexpr bool kRunsBeside = false;
  static constexpr int kReservedBytes = 0;  // of shared memory, which `persistent` leaves alone
  static constexpr int kArrivals = 2;       // that fill a stage, in a step of the tail or of K
};

template <class Tail>
constexpr bool kHasTail = !std::is_same_v<Tail, NoTail>;

template <class Tail>
__device__ __forceinline__ void await_operands() {
  if constexpr (!Tail::kRunsBeside) pdl_wait();
}

// Of the result. It may reach past the edges.
struct Region {
  int row, rows, column, columns;
};

struct TailTile {
  Region own;
  Region shared;  // by the blocks whose stages fill and empty together
  bool is_first;  // of the blocks that add up their results for `own`
};

struct TailStage {
  int index;
  SmemTile smem;  // in `swap_ab`, only b's part
  Mbarrier& full;
};

// A stage, as a consumer of `persistent` gets it.
struct TailStep {
  int index;
  SmemTile smem;
  int m_block, consumers;
};

}  // namespace tilewright::gemm
