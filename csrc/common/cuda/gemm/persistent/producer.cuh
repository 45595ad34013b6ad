// The warp that brings one operand of a persistent kernel. It runs ahead into the next work tile.
#pragma once

#include "csrc/common/cuda/gemm/eviction.cuh"
#include "csrc/common/cuda/gemm/persistent/tile.cuh"
#include "csrc/common/cuda/ptx/pdl.cuh"

namespace tilewright::gemm::persistent {

// An operand's tiles. TMA is slow to fill rows with zeros, and nothing reads the accumulators of
// absent rows, so a short last tile has a map of its own.
struct Source {
  CUtensorMap whole, last;

  Source(const Problem& p, const Matrix& matrix, int rows, int tile_rows) {
    const auto map = [&](int box) {
      return box && box <= rows ? map_operand(p, matrix, rows, box) : CUtensorMap{};
    };
    whole = map(tile_rows), last = map(rows % tile_rows);
  }

  void retarget(const Matrix& matrix) {
    tilewright::retarget(whole, matrix.data), tilewright::retarget(last, matrix.data);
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

// A step is `kTileK` values of K.
template <int kTileK, class Tail>
class Producer {
  using Problem = typename Tail::Problem;

 public:
  __device__ Producer(const Problem& p, const Tile& tile, const Source& source, bool takes_a,
                      Shared& shared)
      : p_(p),
        tile_(tile),
        source_(source),
        takes_a_(takes_a),
        shared_(shared),
        first_{uniform(smem_base().below(takes_a ? 0 : tile.rows()).address)},
        pipeline_(pipeline_of(tile, shared)),
        sharers_(tile, takes_a),
        policy_(eviction_policy(p, takes_a, tile.rows(), tile.columns)) {}

  // It finds its first work tile while the cluster's barriers are made, and the kernel ahead ends.
  __device__ __forceinline__ void run(const TileSchedule& schedule) {
    TileScheduler scheduler(schedule, tile_.worker());
    const int tile_rows = takes_a_ ? tile_.rows() : tile_.columns;
    const bool has_batches = takes_a_ ? p_.a.batch_stride : p_.b.batch_stride;
    uint32_t n = 0;
    do {
      const WorkTile work = take(scheduler);
      const int row = (takes_a_ ? work.tile_m : work.tile_n) * tile_rows;
      const int rows = min(max((takes_a_ ? p_.m : p_.n) - row, 0), tile_rows);
      const Run run = {rows == tile_rows ? source_.whole : source_.last, rows,
                       has_batches ? work.batch : 0, row};
      if (takes_a_ && elect_one()) shared_.jobs[n % Shared::kJobs] = {work, scheduler.is_done()};
      if (n == 0) {
        if (takes_a_) named_barrier_arrive(kFirstJob, kWarpSize + tile_.consumer_threads());
        if (rows && elect_one()) {  // more steps would only hold up TMA
          prefetch_tensor_maps(run.map);
          tma_prefetch(run.map, run.at(work.first_step));
        }
        await_init(tile_, kProducersMayStart, 2 * kWarpSize);
        await_operands<Tail>();
      }
      load(run, work);
      if (!takes_a_) {
        prefetch_vectors(p_, work.tile_m * tile_.rows() + 8 * lane_index(), row + 8 * lane_index());
      }
      if constexpr (kHasTail<Tail>) skip_tail(n);
      ++n;
    } while (!scheduler.is_done());
    if (takes_a_) producer_tail();
  }

 private:
  // The block's rows of the operand.
  struct Run {
    const CUtensorMap& map;
    int rows, batch, row;

    __device__ Coord3 at(int step) const { return {batch, row, step * kTileK}; }
  };

  // The next work tile, with the block's own tile.
  __device__ __forceinline__ WorkTile take(TileScheduler& scheduler) const {
    WorkTile work = {};
    scheduler.next(work);
    work.tile_m = work.tile_m * tile_.down + tile_.place_down();
    work.tile_n = work.tile_n * tile_.across + tile_.place_across();
    return work;
  }

  // A small tile's steps go no faster than this loop, so its choices are made outside it.
  __device__ __forceinline__ void load(const Run& run, const WorkTile& work) {
    if (!run.rows) return for_each_step(run, work, [](SmemTile, Coord3, Mbarrier&) {});
    if (sharers_.is_alone()) {
      return for_each_step(run, work, [&](SmemTile smem, Coord3 at, Mbarrier& full) {
        tma_load(smem, run.map, at, full, policy_);
      });
    }
    for_each_step(run, work, [&](SmemTile smem, Coord3 at, Mbarrier& full) {
      if (sharers_.has_turn()) tma_load_multicast(smem, run.map, at, full, sharers_.blocks());
    });
  }

  template <class Fetch>
  __device__ __forceinline__ void for_each_step(const Run& run, const WorkTile& work, Fetch fetch) {
#pragma unroll 1
    for (int step = work.first_step; step < work.end_step; ++step) {
      PipelineStage& stage = pipeline_.stage();
      stage.empty.wait(pipeline_.phase() - 1);  // `producer_acquire`, less its test for phase 0
      if (elect_one()) {
        stage.full.arrive_and_expect_tx<Tail::kArrivals / 2>(run.rows * SmemTile::kRowBytes);
        fetch(first_.below(pipeline_.first_row()), run.at(step), stage.full);
      }
      pipeline_.advance(), sharers_.advance();
    }
  }

  // A phase's parity tells a stage's state only to a warp that is at most one phase ahead.
  __device__ __forceinline__ void skip_tail(uint32_t n) {
    shared_.tail.empty.arrive();
    shared_.tail.full.wait(n);
    pipeline_.skip(uniform(shared_.tail_steps));
  }

  // The block may not end while the others' warps can still arrive on its barriers.
  __device__ __forceinline__ void producer_tail() {
#pragma unroll 1
    for (int i = 0; i < tile_.pipeline.stages; ++i, pipeline_.advance())
      pipeline_.producer_acquire();
  }

  const Problem& p_;
  const Tile& tile_;
  const Source& source_;
  const bool takes_a_;
  Shared& shared_;
  const SmemTile first_;
  Pipeline<DynamicState> pipeline_;
  Sharers sharers_;
  const uint64_t policy_;  // for rows that no other block shares
};

// The warp that brings the tail of each work tile.
template <class Tail>
__device__ __forceinline__ void load_tails(const typename Tail::Problem& p, const Tile& tile,
                                           const TileSchedule& schedule, Shared& shared) {
  Pipeline<DynamicState> pipeline = pipeline_of(tile, shared);
  TileScheduler scheduler(schedule, tile.worker());
  await_operands<Tail>();
  uint32_t n = 0;
  for (WorkTile work; scheduler.next(work); ++n) {
    const int rows = tile.down * tile.rows(), columns = tile.across * tile.columns;
    const Region all = {work.tile_m * rows, rows, work.tile_n * columns, columns};
    const Region own = {all.row + tile.place_down() * tile.rows(), tile.rows(),
                        all.column + tile.place_across() * tile.columns, tile.columns};
    const typename Tail::Loader loader(p, {own, all, true});
    pipeline.skip(work.steps());
    shared.tail.empty.wait(n);
    int steps = 0;
    loader.load([&] {
      const TailStage stage = {pipeline.index(), smem_base().below(pipeline.first_row()),
                               pipeline.producer_acquire()};
      pipeline.advance(), ++steps;
      return stage;
    });
    if (lane_index() == 0) shared.tail_steps = steps;
    shared.tail.full.arrive();
  }
}

}  // namespace tilewright::gemm::persistent
