// From a warpgroup's wgmma accumulators to the output, subtile by subtile.
//
// The tensor cores idle meanwhile, and `Epilogue`'s choices cost more than its arithmetic. So the
// usual cases have short loops of their own, which give its bits with no branch.
#pragma once

#include "csrc/common/cuda/gemm/tma_store.cuh"
#include "csrc/common/cuda/gemm/vectors.cuh"

namespace tilewright::gemm {

// How a launch's tiles end.
struct EpilogueParams {
  enum class Kind { kBare, kScales, kVectorsAndActivation, kAny };

  TmaStoreDescriptor store;
  Kind kind;

#ifndef __CUDACC_RTC__
  EpilogueParams(const Problem& p, int tile_columns, int places)
      : store(TmaStoreDescriptor::of(p, tile_columns, places)) {}

  // For each launch: `p` has the call's addresses and alpha.
  void retarget(const Problem& p) {
    store.retarget(p.out);
    bool is_usual = store.places && p.alpha == 1 && !p.c.data;
    for (const Vector& vector : {p.row_scale, p.column_scale, p.row_bias, p.column_bias})
      is_usual &= vector.stride <= INT_MAX;
    const bool has_bias = p.row_bias.data || p.column_bias.data;
    kind = !is_usual                                       ? Kind::kAny
           : has_bias || p.activation != Activation::kNone ? Kind::kVectorsAndActivation
           : p.row_scale.data || p.column_scale.data       ? Kind::kScales
                                                           : Kind::kBare;
  }
#endif
};

// The value in row `i` and column `j` of a lane's part of a subtile. `acc_at(i)` is the lane's i-th
// value in the order of an `Accumulator`.
template <int kMaxColumns, class AccAt>
__device__ __forceinline__ auto acc_in_subtile(AccAt acc_at, int subtile, int i, int j) {
  const int index = subtile * kSubtileSide / 2 + j / 2 * 4 + 2 * i + j % 2;
  return index < kMaxColumns / 2 ? acc_at(index) : 0;
}

// `finish_subtiles`, for a bare epilogue, or one of scales alone.
template <int kMaxColumns, bool kHasScales = false, class AccAt>
__device__ __forceinline__ void finish_plain_subtiles(const Problem& p, TmaStoreBuffer& buffer,
                                                      Coord3 coord, int columns, AccAt acc_at) {
  constexpr int kSubtiles = ceil_div(kMaxColumns, kSubtileSide);
  if (coord.row >= p.m) return;
  const int end = coord.column + columns;
  HeldVectors<kSubtiles> scales(p, coord.row + warp_index() % 4 * 16, coord.column);
  buffer.clear();
#pragma unroll
  for (int subtile = 0; subtile < kSubtiles; ++subtile, coord.column += kSubtileSide) {
    if (coord.column >= min(end, p.n)) return;
    float values[2][16];
    for_each(values, [&](float& value, int i, int j) {
      value = float(acc_in_subtile<kMaxColumns>(acc_at, subtile, i, j));
    });
    if constexpr (kHasScales) scales.scale(values);
    buffer.send(values, p.out.type, coord, end - coord.column < kSubtileSide);
  }
}

// Finishes 64 rows from `coord` on, and `columns` columns of at most `kMaxColumns`. Scales alone
// get a loop of their own only if `kExpectsScales`.
template <int kMaxColumns, bool kExpectsScales = false, class P, class AccAt>
__device__ __forceinline__ void finish_subtiles(const P& p, const EpilogueParams& epilogue,
                                                TmaStoreBuffer& buffer, Coord3 coord, int columns,
                                                AccAt acc_at) {
  constexpr int kSubtiles = ceil_div(kMaxColumns, kSubtileSide);
  if (epilogue.kind == EpilogueParams::Kind::kBare)
    return finish_plain_subtiles<kMaxColumns>(p, buffer, coord, columns, acc_at);
  if (kExpectsScales && epilogue.kind == EpilogueParams::Kind::kScales)
    return finish_plain_subtiles<kMaxColumns, true>(p, buffer, coord, columns, acc_at);
  if (coord.row >= p.m || coord.column >= p.n) return;
  const int row = coord.row + warp_index() % 4 * 16, end = coord.column + columns;

  // It stays rolled, or its code would outgrow the instruction cache.
  const auto for_each_subtile = [&](auto zero, auto visit) {
    using Acc = decltype(acc_at(0));
    using Value = decltype(zero);
#pragma unroll 1
    for (int column = coord.column; column < min(end, p.n); column += kSubtileSide) {
      Acc acc[2][16];
      unrolled<kSubtiles>([&](int subtile) {
        if (subtile && column != coord.column + subtile * kSubtileSide) return;
        for_each(acc, [&](Acc& value, int i, int j) {
          value = acc_in_subtile<kMaxColumns>(acc_at, subtile, i, j);
          fence_operand(value);  // which makes this a branch, and not 32 selections
        });
      });
      Value values[2][16];
      for_each(values, [&](Value& value, int i, int j) { value = Value(acc[i][j]); });
      visit(values, column);
    }
  };
  const auto send = [&](const float (&values)[2][16], int column) {
    buffer.send(values, p.out.type, {coord.batch, coord.row, column}, end - column < kSubtileSide);
  };

  if (epilogue.store.places) buffer.clear();
  if (epilogue.kind != EpilogueParams::Kind::kAny) {
    HeldVectors<kSubtiles> vectors(p, row, coord.column);
    return with_activation<float>(p.activation, [&](auto function) {
      for_each_subtile(0.0f, [&](float (&values)[2][16], int column) {
        vectors.scale(values), vectors.add_bias(values);
        for_each(values, [&](float& x, int, int) { x = function(x); });
        send(values, column);
      });
    });
  }
  for_each_subtile(decltype(acc_at(0)){}, [&](const auto& acc, int column) {
    const Patch<2, 8, 8, 8> places = {coord.batch, unhoisted(row + lane_row()),
                                      column + 2 * lane_part(), end};
    finish(p, places, acc, [&](const auto& patch) {
      epilogue.store.places ? send(patch.values, column) : patch.write();
    });
  });
}

}  // namespace tilewright::gemm
