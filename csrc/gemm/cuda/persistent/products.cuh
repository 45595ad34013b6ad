// A warpgroup's products over one unit, for one strip of the tile or two. There is a loop for each
// width, and all leave their sums in the same registers.
//
// Every array of sums starts as zeros and is pinned before a product, even one that overwrites it.
// Otherwise ptxas keeps it alive across all the loops, and spills or serialises the products.
#pragma once

#include <cute/atom/mma_atom.hpp>
#include <utility>

#include "csrc/gemm/cuda/persistent/ring.cuh"
#include "csrc/gemm/cuda/types.cuh"

namespace tilewright::gemm::persistent {

template <class T, class Sum>
class Products {
 public:
  // A second strip's sums start half-way.
  static constexpr int kSums = 128;
  using Sums = Sum[kSums];

  static bool has_loop_for(const Tile& tile) {
    if (tile.strips <= kMaxGroups) return tile.columns <= kMaxOfOneStrip;
    return kMinOfTwoStrips <= tile.columns && tile.columns <= kSums;
  }

  __device__ Products(const Tile& tile, Shared& shared, int group)
      : tile_(tile),
        cursor_(tile, shared.stages),
        zeros_(shared_address(&shared.zeros)),
        group_(group),
        first_a_(operand_at(group * kStripRows)),
        first_b_(operand_at(tile.rows())) {}

  __device__ void await_step() const { cursor_.stage().landed.wait(cursor_.turn()); }

  // Only `rows` and `columns` of the tile lie within the result.
  __device__ __forceinline__ void run(Sums& sums, int rows, int columns, int steps) {
    clear(sums);
    if (rows > (group_ + kMaxGroups) * kStripRows)
      return run<2, kMinOfTwoStrips, kSums>(sums, columns, steps);
    run<1, kGrain, kMaxOfOneStrip>(sums, columns, steps);
  }

 private:
  // wgmma's widths go in these steps.
  static constexpr int kGrain = std::is_integral_v<Sum> ? 16 : 8;
  static constexpr int kMinOfTwoStrips = 64;
  static constexpr int kMaxOfOneStrip = kIsFp8<T> ? 208 : 2 * kSums;  // fp8 needs room for a part

  struct Step {
    Stage* stage;
    Operand<false> a, b;

    __device__ Step next(const Tile& tile) const {
      const int bytes = tile.stage_rows() * Panel::kRowBytes;
      return {stage + 1, a.advanced(bytes), b.advanced(bytes)};
    }
  };

  // ptxas would repeat zeros that it can see around every loop, which triples their code. fp8 must
  // let it: its parts take the registers of the sums that a width leaves unused.
  // Each load has the sums' own type: after a copy from plain words, ptxas serialises the products.
  __device__ __forceinline__ void clear(Sums& sums) const {
    unrolled<kSums / 4>([&](int i) {
      Sum* four = sums + 4 * i;
      if constexpr (kIsFp8<T>) {
        unrolled<4>([&](int j) { four[j] = 0; });
      } else if constexpr (std::is_integral_v<Sum>) {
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
  template <int kStrips, int kMin, int kMax>
  __device__ __forceinline__ void run(Sums& sums, int columns, int steps) {
    if constexpr (kMin < kMax) {
      if (columns > kMax - kGrain) return run<kStrips, kMax, kMax>(sums, columns, steps);
      run<kStrips, kMin, kMax - kGrain>(sums, columns, steps);
    } else if constexpr (kIsFp8<T> && kStrips == 1 && kMax <= 128) {
      add_overlapping<kMax>(sums, steps);
    } else if constexpr (kIsFp8<T>) {
      add_alternating<kStrips, kMax>(sums, steps);
    } else {
      add_directly<kStrips, kMax>(sums, steps);
    }
  }

  // A narrow tile's steps go no faster than the inner loop, so the ring turns outside it.
  template <int kStrips, int kColumns>
  __device__ __forceinline__ void add_directly(Sums& sums, int steps) {
    Sum second[kColumns / 2] = {};
    const auto pin_sums = [&] {
      unrolled<kStrips>([&](int strip) { pin_all<kColumns>(strip ? second : sums); });
    };
    const int meets_at = tile_.strips == 2 && steps > tile_.stages ? (group_ ? kLag : 1) : 0;
    Stage* last = &cursor_.stage();
    int blocks = 0;  // to tell that `last` is free: none before the first step
    int left = steps;
    pin_sums();
#pragma unroll 1
    do {
      const int turn = cursor_.turn(), count = min(left, cursor_.steps_left_in_turn());
      const int after = left - count;
      Step step = take(count);
#pragma unroll 1
      do {
        if (kColumns > 128 && left == meets_at) meet();
        step.stage->landed.wait(turn);
        begin_products();
        unrolled<kStrips>([&](int i) { multiply<kColumns>(i ? second : sums, step, i, true); });
        commit_products();
        await_products<1>();
        release(last, blocks);
        last = step.stage, blocks = tile_.cluster();
        step = step.next(tile_);
      } while (--left != after);
    } while (left);
    await_products();
    pin_sums();
    release(last);
    if constexpr (kStrips == 2) {
      // If it sees a mere copy, ptxas tries to share the registers, fails, and serialises.
      const Sum nothing = uniform(Sum(-0.0f));
      unrolled<kColumns / 2>([&](int i) { sums[kSums / 2 + i] = plus(second[i], nothing); });
    }
  }

  // fp8 sums must leave the tensor cores' short accumulator after every step. Here one step's are
  // added while the next step's are made. ptxas lets no product run on from one turn of a loop into
  // the next, so a turn takes several steps.
  template <int kColumns>
  __device__ __forceinline__ void add_overlapping(Sums& sums, int steps) {
    constexpr int kTurn = 4;
    Sum parts[2][kColumns / 2] = {};
    const auto start_step = [&](Sum* part) {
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
          await_products<1>();
        } else {
          await_products();
        }
        release(ended);
        add_part<kColumns>(sums, parts[i % 2]);
      });
    };
#pragma unroll 1
    for (; steps >= kTurn; steps -= kTurn) turn(cute::Int<kTurn>{});
#pragma unroll 1
    for (; steps > 0; --steps) turn(cute::Int<1>{});
  }

  // A larger tile has registers for one part alone, so one warpgroup adds while the other
  // multiplies. That leaves time for nothing else: each waits for the next step while its own
  // products run.
  template <int kStrips, int kColumns>
  __device__ __forceinline__ void add_alternating(Sums& sums, int steps) {
    Sum part[kColumns / 2] = {};
    await_step();
#pragma unroll 1
    for (int left = steps; left > 0; --left) {
      const Step step = take();
      unrolled<kStrips>([&](int strip) {
        const bool is_last = strip + 1 == kStrips;
        start_part<kColumns>(part, step, strip);
        if (is_last && left > 1) await_step();
        await_products();
        if (is_last) release(step.stage);
        add_part<kColumns>(sums + strip * kSums / 2, part);
      });
    }
  }

  template <int kColumns>
  __device__ __forceinline__ static void start_part(Sum* part, const Step& step, int strip) {
    pin_all<kColumns>(part);
    begin_products();
    multiply<kColumns>(part, step, strip, false);
    commit_products();
  }

  template <int kColumns>
  __device__ __forceinline__ static void add_part(Sum* sums, Sum* part) {
    pin_all<kColumns>(part);
    unrolled<kColumns / 2>([&](int i) { sums[i] += part[i]; });
    pin_all<kColumns>(sums);
  }

  // In a wide tile, the second warpgroup holds back its last steps until the first is done. Each
  // then multiplies during some of the other's epilogue.
  static constexpr int kLag = 2;

  __device__ __forceinline__ void meet() const {
    group_ ? await_meeting(kLastSteps, 2 * kWarpgroupSize)
           : reach_meeting(kLastSteps, 2 * kWarpgroupSize);
  }

  __device__ static Operand<false> operand_at(int row) {
    return Operand<false>(uniform(first_panel().below(row).address), 0);
  }

  // The first of so many `steps`, which may not pass the ring's end.
  __device__ __forceinline__ Step take(int steps = 1) {
    const int bytes = cursor_.first_row() * Panel::kRowBytes;
    const Step step = {&cursor_.stage(), first_a_.advanced(bytes), first_b_.advanced(bytes)};
    cursor_.advance(steps);
    return step;
  }

  template <int kColumns>
  __device__ __forceinline__ static void pin_all(Sum* sums) {
    unrolled<kColumns / 2>([&](int i) { pin(sums[i]); });
  }

  template <int kColumns>
  __device__ __forceinline__ static void multiply(Sum* target, const Step& step, int strip,
                                                  bool adds) {
    const Operand<false> a = step.a.advanced(strip * kMaxGroups * kStripRows * Panel::kRowBytes);
    unrolled<4>([&](int k) {
      issue(target, a.advanced(32 * k), step.b.advanced(32 * k), adds || k,
            std::make_index_sequence<kColumns / 2>{});
    });
  }

  template <size_t... kIndices>
  __device__ __forceinline__ static void issue(Sum* target, Operand<false> a, Operand<false> b,
                                               bool adds, std::index_sequence<kIndices...>) {
    using Shape =
        cute::Shape<cute::_64, cute::Int<2 * sizeof...(kIndices)>, cute::Int<32 / sizeof(T)>>;
    using Mma = decltype(cute::GMMA::ss_op_selector<T, T, Sum, Shape>());
    using Register = std::conditional_t<std::is_integral_v<Sum>, uint32_t, Sum>;
    Mma::fma(a.descriptor, b.descriptor, reinterpret_cast<Register&>(target[kIndices])...,
             adds ? cute::GMMA::ScaleOut::One : cute::GMMA::ScaleOut::Zero);
  }

  __device__ __forceinline__ void release(Stage* stage) const { release(stage, tile_.cluster()); }
  __device__ __forceinline__ static void release(Stage* stage, int blocks) {
    if (lane_index() < blocks) stage->used.arrive_in(lane_index());
  }

  const Tile& tile_;
  Cursor cursor_;
  const uint32_t zeros_;
  const int group_;
  const Operand<false> first_a_, first_b_;
};

}  // namespace tilewright::gemm::persistent
