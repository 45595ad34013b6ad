// A warpgroup's MMAs over one work tile, for one M block of the tile or two. There is a loop for
// each width, and all leave their accumulators in the same registers.
//
// Every accumulator starts as zeros and is fenced before an MMA, even one that overwrites it.
// Otherwise ptxas keeps it alive across all the loops, and spills or serialises the MMAs.
#pragma once

#include "csrc/common/cuda/gemm/fp8_promotion.cuh"
#include "csrc/common/cuda/gemm/persistent/scales.cuh"

namespace tilewright::gemm::persistent {

// If `kIsSwapped`, the tile's columns are rows of a, in any number, and a warpgroup has one M
// block. So it has if `kAddsRuns`, which leaves registers for their total.
template <class T, class Acc, class Tail, bool kHasBlockScales = false, bool kIsSwapped = false,
          bool kAddsRuns = false>
class Mainloop {
 public:
  // A second M block's accumulators start half-way.
  static constexpr int kAccs = Tail::kRunsBeside || (kAddsRuns && kIsFp8<T>) ? 64
                               : kAddsRuns                                   ? 96
                                                                             : 128;
  using Accs = Accumulator<2 * kAccs, Acc>;

  // fp8 needs room for a part, and its factors.
  static constexpr int kMaxOfOneMBlock = kAddsRuns         ? 2 * kAccs
                                         : kHasBlockScales ? (kIsSwapped ? 160 : 192)
                                         : kIsFp8<T>       ? 208
                                                           : 2 * kAccs;

  static bool has_loop_for(const Tile& tile) {
    if (kHasBlockScales && tile.columns % kGrain) return false;
    if (Tail::kRunsBeside && tile.m_blocks > 1) return false;
    if (tile.m_blocks <= kMaxConsumers) return tile.columns <= kMaxOfOneMBlock;
    return kTakesTwoMBlocks && kMinOfTwoMBlocks <= tile.columns && tile.columns <= kAccs;
  }

  // The arrivals on a stage's `empty`: those of each warp in the cluster, and of this block's
  // lanes.
  __device__ static int readers(const Tile& tile) {
    const int blocks = kLanesRelease && tile.cluster() == 1 ? 0 : tile.cluster();
    return 4 * tile.consumers() * (blocks + kLanesRelease * kWarpSize);
  }

  __device__ Mainloop(const Tile& tile, Shared& shared, int group)
      : tile_(tile),
        pipeline_(pipeline_of(tile, shared)),
        zeros_(shared_address(&shared.zeros)),
        group_(group),
        first_a_(operand_at(group * kMBlockRows)),
        first_b_(operand_at(tile.rows())),
        first_scales_(kHasBlockScales ? first_scales(tile) : 0) {}

  __device__ void consumer_wait() const { pipeline_.consumer_wait(); }

  // Only `rows` and `columns` of the tile lie within the result.
  __device__ __forceinline__ void run(Accs& acc, int rows, int columns, int steps) {
    clear(acc);
    if constexpr (!kIsSwapped) {
      if constexpr (kHasBlockScales) columns = tile_.columns;  // its runs are those of this width
      if constexpr (kTakesTwoMBlocks) {
        if (rows > (group_ + kMaxConsumers) * kMBlockRows)
          return run<2, kMinOfTwoMBlocks, kAccs>(acc, columns, steps);
      }
    }
    run<1, kGrain, kMaxOfOneMBlock>(acc, columns, steps);
  }

  __device__ __forceinline__ void run_tail(const typename Tail::Problem& p, Accs& acc) {
#pragma unroll 1
    for (bool is_last = false; !is_last;) {
      consumer_wait();
      const SmemTile smem = {uniform(smem_base().below(pipeline_.first_row()).address)};
      is_last = Tail::add(p, acc, {pipeline_.index(), smem, group_, tile_.consumers()});
      __syncwarp();
      release(take().stage);
    }
  }

 private:
  // Each lane answers for its own loads of scales that TMA will overwrite.
  static constexpr bool kLanesRelease = kHasBlockScales && !kIsSwapped;
  // wgmma's widths go in these steps. Block scales would take too many registers in finer ones.
  static constexpr int kGrain = std::is_integral_v<Acc> || kHasBlockScales ? 16 : 8;
  static constexpr bool kTakesTwoMBlocks = !kHasTail<Tail> && !kAddsRuns;
  static constexpr int kMinOfTwoMBlocks = 64;
  static constexpr int kMaxOfTwoParts = kIsSwapped ? 16 : kAddsRuns ? 64 : 128;

  template <int kColumns>
  using Factors = std::conditional_t<
      !kHasBlockScales, NoFactors,
      std::conditional_t<kIsSwapped, SwappedBlockFactors<kColumns>, BlockFactors<kColumns>>>;

  struct Step {
    PipelineStage* stage;
    KMajorDescriptor a, b;

    __device__ KMajorDescriptor a_of(int m_block) const {
      return a.advanced(m_block * kMaxConsumers * kMBlockRows * SmemTile::kRowBytes);
    }
    __device__ Step next(const Tile& tile) const {
      const int bytes = tile.pipeline.stage_rows * SmemTile::kRowBytes;
      return {stage + 1, a.advanced(bytes), b.advanced(bytes)};
    }
  };

  // ptxas would repeat zeros that it can see around every loop, which triples their code. fp8 must
  // let it: its parts take the registers of the accumulators that a width leaves unused.
  // Each load has the accumulators' own type: after a copy from plain words, ptxas serialises the
  // MMAs.
  __device__ __forceinline__ void clear(Accs& acc) const {
    unrolled<kAccs / 4>([&](int i) {
      Acc* four = &acc[4 * i];
      if constexpr (kIsFp8<T>) {
        unrolled<4>([&](int j) { four[j] = 0; });
      } else if constexpr (std::is_integral_v<Acc>) {
        asm volatile("ld.volatile.shared.v4.s32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(four[0]), "=r"(four[1]), "=r"(four[2]), "=r"(four[3])
                     : "r"(zeros_));
      } else {
        asm volatile("ld.volatile.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
                     : "=f"(four[0]), "=f"(four[1]), "=f"(four[2]), "=f"(four[3])
                     : "r"(zeros_));
      }
    });
  }

  // A chain of tests lies in one place, where a tree would jump about the code.
  template <int kMBlocks, int kMin, int kMax>
  __device__ __forceinline__ void run(Accs& acc, int columns, int steps) {
    if constexpr (kMin < kMax) {
      if (columns > kMax - kGrain) return run<kMBlocks, kMax, kMax>(acc, columns, steps);
      run<kMBlocks, kMin, kMax - kGrain>(acc, columns, steps);
    } else if constexpr (kIsFp8<T> && kMBlocks == 1 && kMax <= kMaxOfTwoParts) {
      add_overlapping<kMax>(acc, steps);
    } else if constexpr (kIsFp8<T>) {
      add_alternating<kMBlocks, kMax>(acc, steps);
    } else {
      add_directly<kMBlocks, kMax>(acc, steps);
    }
  }

  // A narrow tile's steps go no faster than the inner loop, so the pipeline wraps outside it.
  template <int kMBlocks, int kColumns>
  __device__ __forceinline__ void add_directly(Accs& acc, int steps) {
    Accumulator<kColumns, Acc> second = {};
    const auto fence_acc = [&] {
      acc.template fence_operand<kColumns>();
      if constexpr (kMBlocks == 2) second.fence_operand();
    };
    const int staggers_at =
        tile_.m_blocks == 2 && steps > tile_.pipeline.stages ? (group_ ? kLag : 1) : 0;
    PipelineStage* last = &pipeline_.stage();
    int blocks = 0;  // to tell that `last` is free: none before the first step
    int left = steps;
    fence_acc();
#pragma unroll 1
    do {
      const int phase = pipeline_.phase(), count = min(left, pipeline_.steps_left_in_phase());
      const int after = left - count;
      Step step = take(count);
#pragma unroll 1
      do {
        if (kColumns > 128 && left == staggers_at) stagger();
        step.stage->full.wait(phase);
        warpgroup_arrive();
        wgmma_tiles<T, kColumns>(acc, step.a, step.b);
        if constexpr (kMBlocks == 2) wgmma_tiles<T>(second, step.a_of(1), step.b);
        warpgroup_commit_batch();
        warpgroup_wait<1>();
        release(last, blocks);
        last = step.stage, blocks = tile_.cluster();
        step = step.next(tile_);
      } while (--left != after);
    } while (left);
    warpgroup_wait();
    fence_acc();
    release(last);
    if constexpr (kMBlocks == 2) {
      // If it sees a mere copy, ptxas tries to share the registers, fails, and serialises.
      const Acc nothing = uniform(Acc(-0.0f));
      unrolled<kColumns / 2>([&](int i) { acc[kAccs / 2 + i] = plus(second[i], nothing); });
    }
  }

  // One step's part is promoted while the next step's is made. ptxas lets no MMA run on from one
  // turn of a loop into the next, so a turn takes several steps.
  template <int kColumns>
  __device__ __forceinline__ void add_overlapping(Accs& acc, int steps) {
    constexpr int kTurn = 4;
    Fp8Promotion<kColumns> parts[2];
    Factors<kColumns> factors[2];
    const auto start_step = [&](int part) {
      consumer_wait();
      if constexpr (kIsSwapped) {
        factors[part].read(scales());
      } else {
        factors[part].read(scales(), own_row(0));
      }
      const Step step = take();
      start(parts[part], step, 0);
      return step.stage;
    };
    const auto turn = [&](auto count) {
      PipelineStage* stage = start_step(0);
      unrolled<decltype(count)::value>([&](int i) {
        PipelineStage* const ended = stage;
        if (i + 1 < decltype(count)::value) {
          stage = start_step((i + 1) % 2);
          warpgroup_wait<1>();
        } else {
          warpgroup_wait();
        }
        release(ended);
        parts[i % 2].add_to(acc.values, factors[i % 2]);
      });
    };
#pragma unroll 1
    for (; steps >= kTurn; steps -= kTurn) turn(std::integral_constant<int, kTurn>{});
#pragma unroll 1
    for (; steps > 0; --steps) turn(std::integral_constant<int, 1>{});
  }

  // A larger tile has registers for one part alone, so one warpgroup adds while the other
  // multiplies. That leaves time for nothing else: each waits for the next step while its own MMAs
  // run. It reads that step's scales then too: ptxas would put a step's own loads among its MMAs,
  // which holds them up. A swapped tile has no registers for two sets.
  template <int kMBlocks, int kColumns>
  __device__ __forceinline__ void add_alternating(Accs& acc, int steps) {
    Fp8Promotion<kColumns> part;
    Factors<kColumns> factors[kMBlocks], next[kMBlocks];
    const auto await_step = [&] {
      consumer_wait();
      if constexpr (!kIsSwapped)
        unrolled<kMBlocks>([&](int i) { next[i].read(scales(), own_row(i)); });
    };
    await_step();
#pragma unroll 1
    for (int left = steps; left > 0; --left) {
      if constexpr (!kIsSwapped) unrolled<kMBlocks>([&](int i) { factors[i] = next[i]; });
      const uint32_t own_scales = scales();
      const Step step = take();
      unrolled<kMBlocks>([&](int m_block) {
        const bool is_last = m_block + 1 == kMBlocks;
        start(part, step, m_block);
        if constexpr (kIsSwapped) factors[m_block].read(own_scales);
        if (is_last && left > 1) await_step();
        warpgroup_wait();
        if (is_last) release(step.stage);
        part.add_to(&acc[m_block * kAccs / 2], factors[m_block]);
      });
    }
  }

  template <int kColumns>
  __device__ __forceinline__ static void start(Fp8Promotion<kColumns>& promotion, const Step& step,
                                               int m_block) {
    promotion.start([&](auto& part) { wgmma_tiles<T>(part, step.a_of(m_block), step.b, false); });
  }

  // Those of the step that is to be taken next.
  __device__ uint32_t scales() const {
    return first_scales_ + pipeline_.first_row() * SmemTile::kRowBytes;
  }

  // The lane's first, in one of the warpgroup's M blocks.
  __device__ int own_row(int m_block) const {
    return (group_ + m_block * kMaxConsumers) * kMBlockRows + warp_index() % 4 * 16 + lane_row();
  }

  // In a wide tile, the second warpgroup holds back its last steps until the first is done. Each
  // then multiplies during some of the other's epilogue.
  static constexpr int kLag = 2;

  __device__ __forceinline__ void stagger() const {
    group_ ? named_barrier_sync(kLastSteps, 2 * kWarpgroupSize)
           : named_barrier_arrive(kLastSteps, 2 * kWarpgroupSize);
  }

  __device__ static KMajorDescriptor operand_at(int row) {
    return KMajorDescriptor(uniform(smem_base().below(row).address), 0);
  }

  // The first of so many `steps`, which may not pass the phase's end.
  __device__ __forceinline__ Step take(int steps = 1) {
    const int bytes = pipeline_.first_row() * SmemTile::kRowBytes;
    const Step step = {&pipeline_.stage(), first_a_.advanced(bytes), first_b_.advanced(bytes)};
    pipeline_.advance(steps);
    return step;
  }

  __device__ __forceinline__ void release(PipelineStage* stage) const {
    if constexpr (!kLanesRelease) return release(stage, tile_.cluster());
    stage->empty.arrive();
    if (tile_.cluster() > 1) release(stage, tile_.cluster());
  }
  __device__ __forceinline__ static void release(PipelineStage* stage, int blocks) {
    if (lane_index() < blocks) stage->empty.arrive_in(lane_index());
  }

  const Tile& tile_;
  Pipeline<DynamicState> pipeline_;
  const uint32_t zeros_;
  const int group_;
  const KMajorDescriptor first_a_, first_b_;
  const uint32_t first_scales_;
};

}  // namespace tilewright::gemm::persistent
