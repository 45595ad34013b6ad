// The warp that brings one operand of a persistent kernel. It runs ahead into the next unit.
#pragma once

#include "csrc/gemm/cuda/operand_map.h"
#include "csrc/gemm/cuda/persistent/ring.cuh"

namespace tilewright::gemm::persistent {

// An operand's tiles. The copy engine is slow to fill rows with zeros, and nothing reads the sums
// of absent rows, so a short last tile has a map of its own.
struct Source {
  CUtensorMap whole, last;

  static Source of(const Problem& p, const Matrix& matrix, int rows, int tile_rows) {
    const auto map = [&](int box) {
      return box && box <= rows ? map_operand(p, matrix, rows, box) : CUtensorMap{};
    };
    return {map(tile_rows), map(rows % tile_rows)};
  }
};

// The blocks of a cluster that need the same rows of an operand. They take turns to fetch a step
// for all.
class Sharers {
 public:
  __device__ Sharers(const Tile& tile, bool of_a)
      : count_(of_a ? tile.across : tile.down),
        wait_(of_a ? tile.place_across() : tile.place_down()) {
    const int first = of_a ? tile.place_down() : tile.place_across() * tile.down;
    const int gap = of_a ? tile.down : 1;
    unrolled<4>([&](int i) { blocks_ |= uint32_t{i < count_} << (first + i * gap); });
  }

  __device__ bool is_alone() const { return count_ == 1; }
  __device__ bool has_turn() const { return wait_ == 0; }
  __device__ uint32_t blocks() const { return blocks_; }
  __device__ void advance() { wait_ = (wait_ ? wait_ : count_) - 1; }

 private:
  const int count_;
  int wait_;  // the steps until this block's turn
  uint32_t blocks_ = 0;
};

// A step is `kDepth` values of K.
template <int kDepth>
class Loader {
 public:
  __device__ Loader(const Problem& p, const Tile& tile, const Source& source, bool takes_a,
                    Shared& shared)
      : p_(p),
        tile_(tile),
        source_(source),
        takes_a_(takes_a),
        shared_(shared),
        first_{uniform(first_panel().below(takes_a ? 0 : tile.rows()).address)},
        cursor_(tile, shared.stages),
        sharers_(tile, takes_a) {}

  // It finds its first unit while the cluster's barriers are made, and the kernel ahead ends.
  __device__ __forceinline__ void run(const Schedule& schedule) {
    Units units(schedule, tile_.worker());
    const int tile_rows = takes_a_ ? tile_.rows() : tile_.columns;
    const bool has_batches = takes_a_ ? p_.a.batch_stride : p_.b.batch_stride;
    uint32_t n = 0;
    do {
      const Unit unit = take(units);
      const int row = (takes_a_ ? unit.tile_m : unit.tile_n) * tile_rows;
      const int rows = min(max((takes_a_ ? p_.m : p_.n) - row, 0), tile_rows);
      const Run run = {rows == tile_rows ? source_.whole : source_.last, rows,
                       has_batches ? unit.batch : 0, row};
      if (takes_a_ && is_elected()) shared_.jobs[n % Shared::kJobs] = {unit, units.is_done()};
      if (n == 0) {
        if (takes_a_) reach_meeting(kFirstJob, kWarpSize + tile_.multiplying_threads());
        if (rows && is_elected()) {  // more steps would only hold up the copy engine
          prefetch_map(run.map);
          prefetch_panel(run.map, run.at(unit.first_step));
        }
        cluster_await_barriers();
        wait_for_predecessor();
      }
      load(run, unit);
      if (!takes_a_) {
        prefetch_vectors(p_, unit.tile_m * tile_.rows() + 8 * lane_index(), row + 8 * lane_index());
      }
      ++n;
    } while (!units.is_done());
    if (takes_a_) await_readers();
  }

 private:
  // The block's rows of the operand.
  struct Run {
    const CUtensorMap& map;
    int rows, batch, row;

    __device__ MatrixCorner at(int step) const { return {batch, row, step * kDepth}; }
  };

  // The next unit, with the block's own tile.
  __device__ __forceinline__ Unit take(Units& units) const {
    Unit unit = {};
    units.next(unit);
    unit.tile_m = unit.tile_m * tile_.down + tile_.place_down();
    unit.tile_n = unit.tile_n * tile_.across + tile_.place_across();
    return unit;
  }

  // A small tile's steps go no faster than this loop, so its choices are made outside it.
  __device__ __forceinline__ void load(const Run& run, const Unit& unit) {
    if (!run.rows) return for_each_step(run, unit, [](Panel, MatrixCorner, Barrier&) {});
    if (sharers_.is_alone()) {
      return for_each_step(run, unit, [&](Panel panel, MatrixCorner at, Barrier& landed) {
        copy_panel(panel, run.map, at, landed);
      });
    }
    for_each_step(run, unit, [&](Panel panel, MatrixCorner at, Barrier& landed) {
      if (sharers_.has_turn()) broadcast_panel(panel, run.map, at, landed, sharers_.blocks());
    });
  }

  template <class Fetch>
  __device__ __forceinline__ void for_each_step(const Run& run, const Unit& unit, Fetch fetch) {
#pragma unroll 1
    for (int step = unit.first_step; step < unit.end_step; ++step) {
      Stage& stage = cursor_.stage();
      stage.used.wait(cursor_.turn() - 1);
      if (is_elected()) {
        stage.landed.arrive_expecting(run.rows * Panel::kRowBytes);
        fetch(first_.below(cursor_.first_row()), run.at(step), stage.landed);
      }
      cursor_.advance(), sharers_.advance();
    }
  }

  // The block may not end while the others' warps can still arrive on its barriers.
  __device__ __forceinline__ void await_readers() {
#pragma unroll 1
    for (int i = 0; i < tile_.stages; ++i, cursor_.advance()) {
      cursor_.stage().used.wait(cursor_.turn() - 1);
    }
  }

  const Problem& p_;
  const Tile& tile_;
  const Source& source_;
  const bool takes_a_;
  Shared& shared_;
  const Panel first_;
  Cursor cursor_;
  Sharers sharers_;
};

}  // namespace tilewright::gemm::persistent
