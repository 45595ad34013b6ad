// The warp that brings one operand of a linear kernel. It runs ahead into the next unit.
#pragma once

#include <cute/arch/cluster_sm90.hpp>

#include "csrc/gemm/cuda/linear/ring.cuh"

namespace tilewright::gemm::linear {

// An operand's tiles. The copy engine is slow to fill rows with zeros, and nothing reads the sums
// of absent rows, so a short last tile has a map of its own.
struct Source {
  CUtensorMap whole, last;
  int rows, tile_rows;
  bool has_batches;

  static Source of(const Problem& p, const Matrix& matrix, int rows, int tile_rows) {
    const auto map = [&](int box) {
      if (!box || box > rows) return CUtensorMap{};
      return map_matrices(matrix.data, bytes_of(matrix.type),
                          {matrix.batch_stride ? p.batches : 1, rows, p.k}, matrix.batch_stride,
                          matrix.row_stride, box);
    };
    return {map(tile_rows), map(rows % tile_rows), rows, tile_rows, matrix.batch_stride != 0};
  }
};

// A step is `kDepth` values of K.
template <int kDepth>
class Loader {
  static constexpr int kEarlySteps = 4;

 public:
  __device__ Loader(const Problem& p, const Tile& tile, const Source& source, bool takes_a,
                    Shared& shared)
      : p_(p),
        tile_(tile),
        source_(source),
        takes_a_(takes_a),
        shared_(shared),
        cursor_(tile, shared.stages) {}

  // It finds its first unit while the cluster's barriers are made, and the kernel ahead ends.
  __device__ __forceinline__ void run(const Schedule& schedule) {
    Units units(p_, schedule, blockIdx.x / kPair);
    uint32_t n = 0;
    do {
      const Unit unit = take(units);
      const int row = (takes_a_ ? unit.tile_m : unit.tile_n) * source_.tile_rows;
      const int rows = min(max(source_.rows - row, 0), source_.tile_rows);
      const Run run = {rows == source_.tile_rows ? source_.whole : source_.last, rows,
                       source_.has_batches ? unit.batch : 0, row};
      if (n == 0) {
        if (rows && cute::elect_one_sync()) prefetch(run, unit);
        cluster_await_barriers();
        wait_for_predecessor();
      }
      if (cute::elect_one_sync()) {  // always the same lane
        if (takes_a_) shared_.jobs[n % Shared::kJobs] = {unit, units.is_done()};
        load(run, unit);
        if (takes_a_ && units.is_done()) await_readers();
      }
      __syncwarp();
      if (!takes_a_) {
        prefetch_vectors(p_, unit.tile_m * tile_.rows() + 4 * lane_index(), row + 8 * lane_index());
      }
      ++n;
    } while (!units.is_done());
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
    if (tile_.shares_a) unit.tile_n = unit.tile_n * kPair + rank();
    if (!tile_.shares_a) unit.tile_m = unit.tile_m * kPair + rank();
    return unit;
  }

  __device__ __forceinline__ void prefetch(const Run& run, const Unit& unit) const {
    prefetch_map(run.map);
    if (takes_a_ != (p_.m > p_.n)) return;  // the weights are the larger operand
#pragma unroll 1
    for (int i = 0; i < min(unit.steps(), kEarlySteps); ++i) {
      prefetch_panel(run.map, run.at(unit.first_step + i));
    }
  }

  __device__ __forceinline__ void load(const Run& run, const Unit& unit) {
    const Panel first = first_panel().below(takes_a_ ? 0 : tile_.rows());
#pragma unroll 1
    for (int step = unit.first_step; step < unit.end_step; ++step, cursor_.advance()) {
      Stage& stage = cursor_.stage();
      const Panel panel = first.below(cursor_.first_row());
      stage.used.wait(cursor_.turn() - 1);
      stage.landed.arrive_expecting(run.rows * Panel::kRowBytes);
      if (takes_a_ != tile_.shares_a) {
        if (run.rows) copy_panel(panel, run.map, run.at(step), stage.landed);
      } else if ((step & 1) == rank()) {
        broadcast_panel(panel, run.map, run.at(step), stage.landed, 0b11);
      }
    }
  }

  // The block may not end while the other's warps can still arrive on its barriers.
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
  Cursor cursor_;
};

}  // namespace tilewright::gemm::linear
