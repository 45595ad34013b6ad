// A warpgroup's products over one unit. There is a loop for each width of a tile, and all leave
// their sums in the same registers.
//
// Every array of sums starts as zeros and is pinned before a product, even one that overwrites it.
// Otherwise ptxas keeps it alive across all the loops, and spills or serialises the products.
#pragma once

#include <cute/atom/mma_atom.hpp>
#include <utility>

#include "csrc/gemm/cuda/linear/ring.cuh"
#include "csrc/gemm/cuda/types.cuh"

namespace tilewright::gemm::linear {

template <class T, class Sum>
class Products {
 public:
  static constexpr int kMostColumns = 256;
  using Sums = Sum[kMostColumns / 2];

  __device__ Products(const Tile& tile, Stage* stages, int group)
      : tile_(tile), cursor_(tile, stages), group_(group), first_(first_panel()) {}

  __device__ void await_unit() const { cursor_.stage().landed.wait(cursor_.turn()); }

  // `sums` start as zeros. Only the first `columns` columns are wanted.
  template <int kLeast = 16, int kMost = kMostColumns>
  __device__ __forceinline__ void run(Sums& sums, int columns, int steps) {
    if constexpr (kLeast < kMost) {
      constexpr int kMiddle = (kLeast + kMost) / 32 * 16;
      if (columns <= kMiddle) return run<kLeast, kMiddle>(sums, columns, steps);
      run<kMiddle + 16, kMost>(sums, columns, steps);
    } else if constexpr (!kIsFp8<T>) {
      add_directly<kMost>(sums, steps);
    } else if constexpr (kMost > 128) {
      add_by_halves<kMost>(sums, steps);
    } else {
      add_by_steps<kMost>(sums, steps);
    }
  }

 private:
  // In a wide tile, the second warpgroup holds back its last steps until the first is done. Each
  // then multiplies during some of the other's epilogue.
  static constexpr int kLag = 2;

  __device__ __forceinline__ void meet() const {
    if (group_) asm volatile("bar.sync 4, %0;" ::"n"(2 * kWarpgroupSize) : "memory");
    if (!group_) asm volatile("bar.arrive 4, %0;" ::"n"(2 * kWarpgroupSize) : "memory");
  }

  template <int kColumns>
  __device__ __forceinline__ void add_directly(Sums& sums, int steps) {
    const bool staggers = kColumns > 128 && tile_.groups == 2 && steps > tile_.stages;
    const int meets_at = !staggers ? 0 : group_ ? kLag : 1;
    unrolled<kColumns / 2>([&](int i) { pin(sums[i]); });
    Stage* last = start_next<kColumns>(sums, true);
#pragma unroll 1
    for (int left = steps - 1; left > 0; --left) {
      if (kColumns > 128 && left == meets_at) meet();
      Stage* stage = start_next<kColumns>(sums, true);
      await_products<1>();
      release(last);
      last = stage;
    }
    await_products();
    unrolled<kColumns / 2>([&](int i) { pin(sums[i]); });
    release(last);
  }

  // fp8 sums must leave the tensor cores' short accumulator after every step. One step's are added
  // while the next step's are made. ptxas lets no product run on from one turn of a loop into the
  // next, so a turn takes several steps.
  template <int kColumns>
  __device__ __forceinline__ void add_by_steps(Sums& sums, int steps) {
    constexpr int kTurn = 4;
    Sum parts[2][kColumns / 2] = {};
    const auto take = [&](auto count) {
      Stage* stage = start_next<kColumns>(parts[0], false);
      unrolled<decltype(count)::value>([&](int i) {
        Stage* const ended = stage;
        if (i + 1 < decltype(count)::value) {
          stage = start_next<kColumns>(parts[(i + 1) % 2], false);
          await_products<1>();
        } else {
          await_products();
        }
        release(ended);
        add(sums, parts[i % 2]);
      });
    };
#pragma unroll 1
    for (; steps >= kTurn; steps -= kTurn) take(cute::Int<kTurn>{});
#pragma unroll 1
    for (; steps > 0; --steps) take(cute::Int<1>{});
  }

  // The same with half a step's columns at a time, for a tile that has no registers for more. The
  // widest have them for one half alone, and rely on the other warpgroup to fill their pauses.
  template <int kColumns>
  __device__ __forceinline__ void add_by_halves(Sums& sums, int steps) {
    constexpr int kHalf = kColumns / 2, kParts = kColumns > 192 ? 1 : 2;
    Sum parts[kParts][kHalf / 2] = {};
#pragma unroll 1
    for (; steps > 0; --steps) {
      const Step step = next();
      const auto start_half = [&](int i) {
        start<kHalf>(parts[i % kParts], step.a, step.b.advanced(i * kHalf * Panel::kRowBytes),
                     false);
      };
      start_half(0);
      if (kParts == 2) start_half(1);
      await_products<kParts - 1>();
      add(sums, parts[0]);
      if (kParts == 1) start_half(1);
      await_products();
      release(step.stage);
      add(sums + kHalf / 2, parts[kParts - 1]);
    }
  }

  template <int kCount>
  __device__ __forceinline__ static void add(Sum* sums, Sum (&part)[kCount]) {
    unrolled<kCount>([&](int i) { pin(part[i]); });
    unrolled<kCount>([&](int i) { sums[i] += part[i]; });
    unrolled<kCount>([&](int i) { pin(sums[i]); });
  }

  struct Step {
    Stage* stage;
    Operand<false> a, b;
  };

  // Waits for the next step's operands.
  __device__ __forceinline__ Step next() {
    const auto operand = [&](int row) {
      Operand<false> first =
          columns_of(first_.below(row), 0).advanced(cursor_.first_row() * Panel::kRowBytes);
      // This shows the compiler that all lanes agree, which spares it 40 instructions a step.
      first.descriptor =
          first.descriptor >> 32 << 32 | __shfl_sync(kAllLanes, uint32_t(first.descriptor), 0);
      return first;
    };
    const Step step = {&cursor_.stage(), operand(64 * group_), operand(tile_.rows())};
    step.stage->landed.wait(cursor_.turn());
    cursor_.advance();
    return step;
  }

  template <int kColumns, int kCount>
  __device__ __forceinline__ Stage* start_next(Sum (&target)[kCount], bool adds) {
    const Step step = next();
    start<kColumns>(target, step.a, step.b, adds);
    return step.stage;
  }

  template <int kColumns, int kCount>
  __device__ __forceinline__ static void start(Sum (&target)[kCount], Operand<false> a,
                                               Operand<false> b, bool adds) {
    if (!adds) unrolled<kColumns / 2>([&](int i) { pin(target[i]); });
    begin_products();
    unrolled<4>([&](int k) {
      multiply(target, a.advanced(32 * k), b.advanced(32 * k), adds || k,
               std::make_index_sequence<kColumns / 2>{});
    });
    commit_products();
  }

  template <int kCount, size_t... kIndices>
  __device__ __forceinline__ static void multiply(Sum (&target)[kCount], Operand<false> a,
                                                  Operand<false> b, bool adds,
                                                  std::index_sequence<kIndices...>) {
    using Shape =
        cute::Shape<cute::_64, cute::Int<2 * sizeof...(kIndices)>, cute::Int<32 / sizeof(T)>>;
    using Mma = decltype(cute::GMMA::ss_op_selector<T, T, Sum, Shape>());
    using Register = std::conditional_t<std::is_integral_v<Sum>, uint32_t, Sum>;
    Mma::fma(a.descriptor, b.descriptor, reinterpret_cast<Register&>(target[kIndices])...,
             adds ? cute::GMMA::ScaleOut::One : cute::GMMA::ScaleOut::Zero);
  }

  __device__ __forceinline__ static void release(Stage* stage) {
    if (lane_index() < kPair) stage->used.arrive_in(lane_index());
  }

  const Tile& tile_;
  Cursor cursor_;
  const int group_;
  const Panel first_;
};

}  // namespace tilewright::gemm::linear
