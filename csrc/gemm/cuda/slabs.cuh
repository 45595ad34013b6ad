// From a warpgroup's wgmma sums to the output, slab by slab.
//
// The tensor cores idle meanwhile, and `Epilogue`'s choices cost more than its arithmetic. So the
// usual cases have short loops of their own, which give its bits with no branch.
#pragma once

#include "csrc/gemm/cuda/outbox.cuh"
#include "csrc/gemm/cuda/vectors.cuh"

namespace tilewright::gemm {

// How a launch's tiles end.
struct Ending {
  enum class Kind { kBare, kVectorsAndActivation, kAny };

  Outlet outlet;
  Kind kind;

  static Ending of(const Problem& p, int tile_columns, int places) {
    const Outlet outlet = Outlet::of(p, tile_columns, places);
    bool is_bare = p.activation == Activation::kNone;
    bool is_usual = outlet.places && p.alpha == 1 && !p.c.data;
    for (const Vector& vector : {p.row_scale, p.column_scale, p.row_bias, p.column_bias}) {
      is_bare &= !vector.data, is_usual &= vector.stride <= INT_MAX;
    }
    return {outlet, !is_usual ? Kind::kAny : is_bare ? Kind::kBare : Kind::kVectorsAndActivation};
  }
};

// The sum in row `i` and column `j` of a lane's part of a slab. `sum(i)` is the lane's i-th sum in
// the order of an `Accumulator`.
template <int kMaxColumns, class SumAt>
__device__ __forceinline__ auto sum_in_slab(SumAt sum, int slab, int i, int j) {
  const int index = slab * kSlabSide / 2 + j / 2 * 4 + 2 * i + j % 2;
  return index < kMaxColumns / 2 ? sum(index) : 0;
}

// `finish_slabs`, for a bare ending.
template <int kMaxColumns, class SumAt>
__device__ __forceinline__ void finish_bare_slabs(const Problem& p, Outbox& outbox,
                                                  MatrixCorner corner, int columns, SumAt sum) {
  if (corner.row >= p.m) return;
  const int end = corner.column + columns;
  outbox.clear();
#pragma unroll
  for (int slab = 0; slab < ceil_div(kMaxColumns, kSlabSide); ++slab, corner.column += kSlabSide) {
    if (corner.column >= min(end, p.n)) return;
    float values[2][16];
    for_each(values, [&](float& value, int i, int j) {
      value = float(sum_in_slab<kMaxColumns>(sum, slab, i, j));
    });
    outbox.send(values, p.out.type, corner, end - corner.column < kSlabSide);
  }
}

// Finishes 64 rows from `corner` on, and `columns` columns of at most `kMaxColumns`.
template <int kMaxColumns, class SumAt>
__device__ __forceinline__ void finish_slabs(const Problem& p, const Ending& ending, Outbox& outbox,
                                             MatrixCorner corner, int columns, SumAt sum) {
  constexpr int kSlabs = ceil_div(kMaxColumns, kSlabSide);
  if (ending.kind == Ending::Kind::kBare)
    return finish_bare_slabs<kMaxColumns>(p, outbox, corner, columns, sum);
  if (corner.row >= p.m || corner.column >= p.n) return;
  const int row = corner.row + warp_index() % 4 * 16, end = corner.column + columns;

  // It stays rolled, or its code would outgrow the instruction cache.
  const auto for_each_slab = [&](auto zero, auto visit) {
    using Sum = decltype(sum(0));
    using Value = decltype(zero);
#pragma unroll 1
    for (int column = corner.column; column < min(end, p.n); column += kSlabSide) {
      Sum sums[2][16];
      unrolled<kSlabs>([&](int slab) {
        if (slab && column != corner.column + slab * kSlabSide) return;
        for_each(sums, [&](Sum& value, int i, int j) {
          value = sum_in_slab<kMaxColumns>(sum, slab, i, j);
          pin(value);  // which makes this a branch, and not 32 selections
        });
      });
      Value values[2][16];
      for_each(values, [&](Value& value, int i, int j) { value = Value(sums[i][j]); });
      visit(values, column);
    }
  };
  const auto send = [&](const float (&values)[2][16], int column) {
    outbox.send(values, p.out.type, {corner.batch, corner.row, column}, end - column < kSlabSide);
  };

  if (ending.outlet.places) outbox.clear();
  if (ending.kind == Ending::Kind::kVectorsAndActivation) {
    HeldVectors<kSlabs> vectors(p, row, corner.column);
    return with_activation<float>(p.activation, [&](auto function) {
      for_each_slab(0.0f, [&](float (&values)[2][16], int column) {
        vectors.apply(values);
        for_each(values, [&](float& x, int, int) { x = function(x); });
        send(values, column);
      });
    });
  }
  for_each_slab(decltype(sum(0)){}, [&](const auto& sums, int column) {
    const Patch<2, 8, 8, 8> places = {corner.batch, row + lane_row(), column + 2 * lane_part(),
                                      end};
    finish(p, places, sums, [&](const auto& epilogue) {
      ending.outlet.places ? send(epilogue.values, column) : epilogue.write();
    });
  });
}

}  // namespace tilewright::gemm
