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

  __device__ explicit operator bool() const { return queries; }
};

template <class C>
class Schedule {
  static constexpr int kTileQueries = kConsumers * C::kConsumerQueries;
  static constexpr int kStartCost = 4 * kStageKeys;
  static constexpr int kWarps = kScoreThreads / kWarpSize;

  // What is left of the block's piece, which counts from the start of this sequence.
  struct Piece {
    int sequence;
    int begin, end;
    int tile;  // the next
  };

 public:
  struct Memory {
    uint32_t warp_costs[kWarps];
    Piece piece;
    Rows rows[kScoreThreads];  // of the first sequences, as a load is slow while keys stream in
  };

  // For the whole block. The scratch memory's size keeps all costs below 2^30.
  __device__ Schedule(const TopKParams& p, Memory& memory) : p_(p), memory_(memory) {
    const int share = ceil_div(p.sequences, kScoreThreads);
    const int first = threadIdx.x * share, last = min(first + share, p.sequences);
    const bool takes_part = uniform(first < last ? 1 : 0);
    Rows rows = {};
    uint32_t own = 0, through = 0;
#pragma unroll 1
    for (int sequence = last - 1; sequence >= first; --sequence) {
      own += cost(rows = rows_of_sequence(p, sequence));
      if (sequence < kScoreThreads) memory.rows[sequence] = rows;
    }
    if (takes_part) through = running_sum(own);
    if (lane_index() == kWarpSize - 1) memory.warp_costs[warp_index()] = through;
    if (threadIdx.x == 0) memory.piece = {};
    __syncthreads();

    if (takes_part) {
      const uint32_t of_warp = lane_index() < kWarps ? memory.warp_costs[lane_index()] : 0;
      const uint32_t length = __reduce_add_sync(kAllLanes, of_warp) / gridDim.x + 1;
      const uint32_t before =
          __reduce_add_sync(kAllLanes, lane_index() < warp_index() ? of_warp : 0) + through - own;
      const uint32_t begin = blockIdx.x * length - before;
      // Sequences that overlap could wrap the sums, and bring two threads here.
      if (begin < own && !atomicExch(&memory.piece.end, 1))
        memory.piece = {first, int(begin), int(begin + length), tile_at(rows, begin)};
    }
    __syncthreads();
    piece_ = uniform(memory.piece);
  }

  // Whether one consumer holds all of a tile's queries. The consumers then share out its keys.
  __device__ static bool is_narrow(int queries) { return queries <= C::kConsumerQueries; }

  // For whole warps. After the last task, it gives an empty one.
  __device__ Task next() {
#pragma unroll 1
    while (piece_.end > 0) {
      const Rows rows =
          uniform(piece_.sequence < kScoreThreads ? memory_.rows[piece_.sequence]
                                                  : rows_of_sequence(p_, piece_.sequence));
      const int start = cost(rows, piece_.tile), done = piece_.tile++ * kTileQueries;
      if (start >= piece_.end) break;
      if (done >= rows.count) {
        if (++piece_.sequence == p_.sequences) break;
        piece_.begin -= start, piece_.end -= start, piece_.tile = 0;
        continue;
      }
      const int queries = min(rows.count - done, kTileQueries);
      const int length = rows.visible + done + queries - 1;
      const auto stage_at = [&](int place) {
        const int keys = ((place - start) >> !is_narrow(queries)) - kStartCost;
        return ceil_div(max(min(keys, length), 0), kStageKeys);
      };
      const int begin = stage_at(piece_.begin), end = stage_at(piece_.end);
      if (begin < end) return {piece_.sequence, rows.first + done, queries, length, begin, end};
    }
    return {};
  }

 private:
  __device__ static int tiles(const Rows& rows) { return ceil_div(rows.count, kTileQueries); }

  // Of the first `count` tiles, each taken as full. A narrow one waits for memory, and a wide one
  // twice as long for the tensor cores. Only the last can be narrow.
  __device__ static int cost(const Rows& rows, int count) {
    const int shared = kStartCost + rows.visible;
    const bool ends_narrow = count && is_narrow(rows.count - (count - 1) * kTileQueries);
    return count * (2 * shared + (count + 1) * kTileQueries) -
           (ends_narrow ? shared + count * kTileQueries : 0);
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
  Piece piece_;
};

}  // namespace tilewright::indexer::topk
