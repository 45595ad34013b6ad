// Deals a batch's scoring out to the blocks in equal shares, by the lengths on the device.
//
// A sequence's rows make tiles, and each tile meets the keys that it sees. Laid end to end, those
// make one line of work, on which a key costs 1 or 2 and the start of a tile `kStartCost` keys.
// A block takes the stages that begin in its piece of that line.
#pragma once

#include "csrc/indexer/cuda/topk/sequence.cuh"
#include "csrc/indexer/cuda/topk/stage.cuh"

namespace tilewright::indexer::topk {

// Some stages of a sequence's keys, for one tile of its queries.
struct Task {
  int sequence;
  int first_row, queries;
  int length;  // what the last query sees
  int begin, end;
};

template <class C>
class Schedule {
  static constexpr int kTileQueries = kConsumers * C::kConsumerQueries;
  static constexpr int kStartCost = 2 * kStageKeys;
  static constexpr int kWarps = kScoreThreads / kWarpSize;

  // What is left of the block's piece, which counts from the start of this sequence.
  struct Piece {
    int sequence;
    Rows rows;
    int begin, end;
  };

 public:
  struct Memory {
    uint32_t warp_costs[kWarps];
    Piece piece;
  };

  // For the whole block. The scratch memory's size keeps all costs below 2^30.
  __device__ Schedule(const TopKParams& p, Memory& memory) : p_(p), memory_(memory) {
    const int share = ceil_div(p.sequences, kScoreThreads);
    const int first = threadIdx.x * share, last = min(first + share, p.sequences);
    Rows rows = {};
    uint32_t own = 0;
#pragma unroll 1
    for (int sequence = last - 1; sequence >= first; --sequence)
      own += cost(rows = rows_of_sequence(p, sequence));
    const uint32_t through = running_sum(own);
    if (lane_index() == kWarpSize - 1) memory.warp_costs[warp_index()] = through;
    if (threadIdx.x == 0) memory.piece = {};
    __syncthreads();

    const uint32_t of_warp = lane_index() < kWarps ? memory.warp_costs[lane_index()] : 0;
    const uint32_t length = __reduce_add_sync(kAllLanes, of_warp) / gridDim.x + 1;
    const uint32_t before = __reduce_add_sync(kAllLanes, lane_index() < warp_index() ? of_warp : 0);
    const uint32_t begin = blockIdx.x * length - (before + through - own);
    // Sequences that overlap could wrap the sums, and bring two threads here.
    if (begin < own && !atomicExch(&memory.piece.end, 1))
      memory.piece = {first, rows, int(begin), int(begin + length)};
    __syncthreads();
  }

  // Whether one consumer holds all of a tile's queries. The consumers then share out its keys.
  __device__ static bool is_narrow(int queries) { return queries <= C::kConsumerQueries; }

  // For whole warps.
  template <class Visit>
  __device__ void for_each_task(Visit visit) const {
    Piece piece = uniform(memory_.piece);
#pragma unroll 1
    while (piece.end > 0) {
      const Rows& rows = piece.rows;
#pragma unroll 1
      for (int tile = tile_at(rows, piece.begin); tile < tiles(rows); ++tile) {
        const int start = cost(rows, tile), done = tile * kTileQueries;
        if (start >= piece.end) return;
        const int queries = min(rows.count - done, kTileQueries);
        const int length = rows.visible + done + queries - 1;
        const auto stage_at = [&](int place) {
          const int keys = ((place - start) >> doubling(rows)) - kStartCost;
          return ceil_div(max(min(keys, length), 0), kStageKeys);
        };
        const int begin = stage_at(piece.begin), end = stage_at(piece.end);
        if (begin < end)
          visit(Task{piece.sequence, rows.first + done, queries, length, begin, end});
      }
      piece.begin -= cost(rows), piece.end -= cost(rows);
      if (piece.end <= 0 || ++piece.sequence == p_.sequences) return;
      piece.rows = uniform(rows_of_sequence(p_, piece.sequence));
    }
  }

 private:
  // Narrow tiles wait for memory, and wide ones twice as long for the tensor cores.
  __device__ static int doubling(const Rows& rows) { return !is_narrow(rows.count); }
  __device__ static int tiles(const Rows& rows) { return ceil_div(rows.count, kTileQueries); }

  // Of the first `count` tiles, each taken as full.
  __device__ static int cost(const Rows& rows, int count) {
    return count * (kStartCost + rows.visible + (count + 1) * (kTileQueries / 2)) << doubling(rows);
  }
  __device__ static int cost(const Rows& rows) { return cost(rows, tiles(rows)); }

  __device__ static int tile_at(const Rows& rows, int place) {
    int tile = 0;
#pragma unroll 1
    for (int beyond = tiles(rows); beyond - tile > 1;) {
      const int middle = (tile + beyond) / 2;
      (cost(rows, middle) <= place ? tile : beyond) = middle;
    }
    return tile;
  }

  const TopKParams& p_;
  const Memory& memory_;
};

}  // namespace tilewright::indexer::topk
