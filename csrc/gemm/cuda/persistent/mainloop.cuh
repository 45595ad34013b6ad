// A warpgroup's MMAs over one work tile, for one M block of the tile or two. There is a loop
// for each width, and all leave their accumulators in the same registers.
//
// Every array of sums starts as zeros and is fenced before an MMA, even one that overwrites it.
// Otherwise ptxas keeps it alive across all the loops, and spills or serialises the MMAs.
#pragma once

#include <cute/atom/mma_atom.hpp>
#include <utility>

#include "csrc/gemm/cuda/persistent/tile.cuh"
#include "csrc/gemm/cuda/types.cuh"

namespace tilewright::gemm::persistent {

template <class T, class Acc>
class Mainloop {
 public:
  // A second M block's accumulators start half-way.
  static constexpr int kAccs = 128;
  using Accs = Acc[kAccs];

  static bool has_loop_for(const Tile& tile) {
    if (tile.m_blocks <= kMaxConsumers) return tile.columns <= kMaxOfOneMBlock;
    return kMinOfTwoMBlocks <= tile.columns && tile.columns <= kAccs;
  }

  __device__ Mainloop(const Tile& tile, Shared& shared, int group)
      : tile_(tile),
        state_(tile, shared.stages),
        zeros_(shared_address(&shared.zeros)),
        group_(group),
        first_a_(operand_at(group * kMBlockRows)),
        first_b_(operand_at(tile.rows())) {}

  __device__ void await_step() const { state_.stage().full.wait(state_.phase()); }

  // Only `rows` and `columns` of the tile lie within the result.
  __device__ __forceinline__ void run(Accs& acc, int rows, int columns, int steps) {
    clear(acc);
    if (rows > (group_ + kMaxConsumers) * kMBlockRows)
      return run<2, kMinOfTwoMBlocks, kAccs>(acc, columns, steps);
    run<1, kGrain, kMaxOfOneMBlock>(acc, columns, steps);
  }

 private:
  // wgmma's widths go in these steps.
  static constexpr int kGrain = std::is_integral_v<Acc> ? 16 : 8;
  static constexpr int kMinOfTwoMBlocks = 64;
  static constexpr int kMaxOfOneMBlock = kIsFp8<T> ? 208 : 2 * kAccs;  // fp8 needs room for a part

  struct Step {
    Stage* stage;
    SmemDescriptor<false> a, b;

    __device__ Step next(const Tile& tile) const {
      const int bytes = tile.stage_rows() * SmemTile::kRowBytes;
      return {stage + 1, a.advanced(bytes), b.advanced(bytes)};
    }
  };

  // ptxas would repeat zeros that it can see around every loop, which triples their code. fp8 must
  // let it: its parts take the registers of the accumulators that a width leaves unused.
  // Each load has the accumulators' own type: after a copy from plain words, ptxas serialises the
  // MMAs.
  __device__ __forceinline__ void clear(Accs& acc) const {
    unrolled<kAccs / 4>([&](int i) {
      Acc* four = acc + 4 * i;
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
    } else if constexpr (kIsFp8<T> && kMBlocks == 1 && kMax <= 128) {
      add_overlapping<kMax>(acc, steps);
    } else if constexpr (kIsFp8<T>) {
      add_alternating<kMBlocks, kMax>(acc, steps);
    } else {
      add_directly<kMBlocks, kMax>(acc, steps);
    }
  }

  // A narrow tile's steps go no faster than the inner loop, so the pipeline turns outside it.
  template <int kMBlocks, int kColumns>
  __device__ __forceinline__ void add_directly(Accs& acc, int steps) {
    Acc second[kColumns / 2] = {};
    const auto fence_acc = [&] {
      unrolled<kMBlocks>([&](int m_block) { fence_operands<kColumns>(m_block ? second : acc); });
    };
    const int meets_at = tile_.m_blocks == 2 && steps > tile_.stages ? (group_ ? kLag : 1) : 0;
    Stage* last = &state_.stage();
    int blocks = 0;  // to tell that `last` is free: none before the first step
    int left = steps;
    fence_acc();
#pragma unroll 1
    do {
      const int phase = state_.phase(), count = min(left, state_.steps_left_in_phase());
      const int after = left - count;
      Step step = take(count);
#pragma unroll 1
      do {
        if (kColumns > 128 && left == meets_at) meet();
        step.stage->full.wait(phase);
        warpgroup_arrive();
        unrolled<kMBlocks>([&](int i) { multiply<kColumns>(i ? second : acc, step, i, true); });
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

  // fp8 sums must leave the tensor cores' short accumulator after every step. Here one step's are
  // added while the next step's are made. ptxas lets no MMA run on from one turn of a loop into
  // the next, so a turn takes several steps.
  template <int kColumns>
  __device__ __forceinline__ void add_overlapping(Accs& acc, int steps) {
    constexpr int kTurn = 4;
    Acc parts[2][kColumns / 2] = {};
    const auto start_step = [&](Acc* part) {
      await_step();
      const Step step = take();
      start_part<kColumns>(part, step, 0);
      return step.stage;
    };
    const auto turn = [&](auto count) {
      Stage* stage = start_step(parts[0]);
      unrolled<decltype(count)::value>([&](int i) {
        Stage* const ended = stage;
        if (i + 1 < decltype(count)::value) {
          stage = start_step(parts[(i + 1) % 2]);
          warpgroup_wait<1>();
        } else {
          warpgroup_wait();
        }
        release(ended);
        add_part<kColumns>(acc, parts[i % 2]);
      });
    };
#pragma unroll 1
    for (; steps >= kTurn; steps -= kTurn) turn(cute::Int<kTurn>{});
#pragma unroll 1
    for (; steps > 0; --steps) turn(cute::Int<1>{});
  }

  // A larger tile has registers for one part alone, so one warpgroup adds while the other
  // multiplies. That leaves time for nothing else: each waits for the next step while its own
  // MMAs run.
  template <int kMBlocks, int kColumns>
  __device__ __forceinline__ void add_alternating(Accs& acc, int steps) {
    Acc part[kColumns / 2] = {};
    await_step();
#pragma unroll 1
    for (int left = steps; left > 0; --left) {
      const Step step = take();
      unrolled<kMBlocks>([&](int m_block) {
        const bool is_last = m_block + 1 == kMBlocks;
        start_part<kColumns>(part, step, m_block);
        if (is_last && left > 1) await_step();
        warpgroup_wait();
        if (is_last) release(step.stage);
        add_part<kColumns>(acc + m_block * kAccs / 2, part);
      });
    }
  }

  template <int kColumns>
  __device__ __forceinline__ static void start_part(Acc* part, const Step& step, int m_block) {
    fence_operands<kColumns>(part);
    warpgroup_arrive();
    multiply<kColumns>(part, step, m_block, false);
    warpgroup_commit_batch();
  }

  template <int kColumns>
  __device__ __forceinline__ static void add_part(Acc* acc, Acc* part) {
    fence_operands<kColumns>(part);
    unrolled<kColumns / 2>([&](int i) { acc[i] += part[i]; });
    fence_operands<kColumns>(acc);
  }

  // In a wide tile, the second warpgroup holds back its last steps until the first is done. Each
  // then multiplies during some of the other's epilogue.
  static constexpr int kLag = 2;

  __device__ __forceinline__ void meet() const {
    group_ ? named_barrier_sync(kLastSteps, 2 * kWarpgroupSize)
           : named_barrier_arrive(kLastSteps, 2 * kWarpgroupSize);
  }

  __device__ static SmemDescriptor<false> operand_at(int row) {
    return SmemDescriptor<false>(uniform(smem_base().below(row).address), 0);
  }

  // The first of so many `steps`, which may not pass the pipeline's end.
  __device__ __forceinline__ Step take(int steps = 1) {
    const int bytes = state_.first_row() * SmemTile::kRowBytes;
    const Step step = {&state_.stage(), first_a_.advanced(bytes), first_b_.advanced(bytes)};
    state_.advance(steps);
    return step;
  }

  template <int kColumns>
  __device__ __forceinline__ static void fence_operands(Acc* acc) {
    unrolled<kColumns / 2>([&](int i) { fence_operand(acc[i]); });
  }

  template <int kColumns>
  __device__ __forceinline__ static void multiply(Acc* target, const Step& step, int m_block,
                                                  bool adds) {
    const SmemDescriptor<false> a =
        step.a.advanced(m_block * kMaxConsumers * kMBlockRows * SmemTile::kRowBytes);
    unrolled<4>([&](int k) {
      issue(target, a.advanced(32 * k), step.b.advanced(32 * k), adds || k,
            std::make_index_sequence<kColumns / 2>{});
    });
  }

  template <size_t... kIndices>
  __device__ __forceinline__ static void issue(Acc* target, SmemDescriptor<false> a,
                                               SmemDescriptor<false> b, bool adds,
                                               std::index_sequence<kIndices...>) {
    using Shape =
        cute::Shape<cute::_64, cute::Int<2 * sizeof...(kIndices)>, cute::Int<32 / sizeof(T)>>;
    using Mma = decltype(cute::GMMA::ss_op_selector<T, T, Acc, Shape>());
    using Register = std::conditional_t<std::is_integral_v<Acc>, uint32_t, Acc>;
    Mma::fma(a.descriptor, b.descriptor, reinterpret_cast<Register&>(target[kIndices])...,
             adds ? cute::GMMA::ScaleOut::One : cute::GMMA::ScaleOut::Zero);
  }

  __device__ __forceinline__ void release(Stage* stage) const { release(stage, tile_.cluster()); }
  __device__ __forceinline__ static void release(Stage* stage, int blocks) {
    if (lane_index() < blocks) stage->empty.arrive_in(lane_index());
  }

  const Tile& tile_;
  PipelineState state_;
  const uint32_t zeros_;
  const int group_;
  const SmemDescriptor<false> first_a_, first_b_;
};

}  // namespace tilewright::gemm::persistent
