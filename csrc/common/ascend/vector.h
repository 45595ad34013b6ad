// Tiles of the unified buffer, and the vector unit's instructions on them.
//
// Each instruction ends in a barrier, since nearly every one feeds the next.
#pragma once

#include "csrc/common/ascend/memory.h"
#include "csrc/common/ascend/sync.h"

namespace tilewright::ascend {

// A row-major tile, of which instructions see the first `rows` and `columns`.
template <class T, int kRows, int kColumns>
struct Vec {
  static_assert(kColumns * sizeof(T) % Unified::kAlignment == 0, "a tile's rows are misaligned");
  static constexpr int kBytes = kRows * kColumns * sizeof(T);

  int offset, rows = kRows, columns = kColumns;

  TILEWRIGHT_AICORE Vec first(int new_rows, int new_columns) const {
    return {offset, new_rows, new_columns};
  }

  TILEWRIGHT_AICORE Vec<T, 1, kColumns> row(int index) const {
    TILEWRIGHT_MONITOR(require(0 <= index && index < rows, "a row is out of range"));
    return {offset + index * (kBytes / kRows), 1, columns};
  }

  TILEWRIGHT_AICORE auto tile() const {
    check();
    pto::Tile<pto::TileType::Vec, T, kRows, kColumns, pto::BLayout::RowMajor, pto::DYNAMIC,
              pto::DYNAMIC>
        result(rows, columns);
    pto::TASSIGN(result, offset);
    return result;
  }

  // The values of a single row, as one for each row of another tile.
  TILEWRIGHT_AICORE auto as_column() const {
    static_assert(kRows == 1);
    check();
    pto::Tile<pto::TileType::Vec, T, kColumns, 1, pto::BLayout::ColMajor, pto::DYNAMIC, 1> result(
        columns);
    pto::TASSIGN(result, offset);
    return result;
  }

  // The compiler checks an offset that comes from `Slots`, but cannot see one written by hand.
  TILEWRIGHT_AICORE void check() const {
    TILEWRIGHT_MONITOR(require(offset % Unified::kAlignment == 0, "a tile is misaligned"));
    TILEWRIGHT_MONITOR(require(0 <= offset && offset + kBytes <= Unified::kCapacity,
                               "a tile overflows its memory"));
    TILEWRIGHT_MONITOR(require(0 < rows && rows <= kRows && 0 < columns && columns <= kColumns,
                               "a tile's extent is empty or too large"));
  }
};

// `kCount` tiles that lie right after `Previous`.
template <class Previous, class T, int kRows, int kColumns, int kCount = 1>
struct Vecs : Slots<Unified, Previous::kEnd, Vec<T, kRows, kColumns>::kBytes, kCount> {
  TILEWRIGHT_AICORE static Vec<T, kRows, kColumns> at(int slot = 0) { return {Vecs::offset(slot)}; }
};

// The conversions that these kernels use, of those that a 910B has. PTO ignores any other.
template <class To, class From>
constexpr bool kConverts =
    (std::is_same_v<To, float> && (std::is_same_v<From, half> || std::is_same_v<From, bfloat16_t> ||
                                   std::is_same_v<From, int32_t>)) ||
    (std::is_same_v<From, float> &&
     (std::is_same_v<To, half> || std::is_same_v<To, bfloat16_t> || std::is_same_v<To, int32_t>)) ||
    (std::is_same_v<From, half> && std::is_same_v<To, int8_t>);

template <class Written, class... Read>
TILEWRIGHT_AICORE void finish([[maybe_unused]] Written& written, [[maybe_unused]] Read&... read) {
  TILEWRIGHT_MONITOR(compute(PIPE_V, written, read...));
  barrier<PIPE_V>();
}

// Rounds to nearest, and ties to even.
template <class To, class From, int kRows, int kColumns>
TILEWRIGHT_AICORE void convert(Vec<To, kRows, kColumns> to, Vec<From, kRows, kColumns> from) {
  auto d = to.tile();
  auto s = from.tile();
  if constexpr (std::is_same_v<To, From>) {
    pto::TMOV(d, s);
  } else {
    static_assert(kConverts<To, From>, "the 910B has no such conversion");
    constexpr bool kWidens = sizeof(To) > sizeof(From);
    pto::TCVT(d, s, kWidens ? pto::RoundMode::CAST_NONE : pto::RoundMode::CAST_RINT);
  }
  finish(d, s);
}

#define TILEWRIGHT_UNARY(name, INSTRUCTION) \
  template <class V>                        \
  TILEWRIGHT_AICORE void name(V to, V x) {  \
    auto d = to.tile(), s = x.tile();       \
    pto::INSTRUCTION(d, s);                 \
    finish(d, s);                           \
  }
TILEWRIGHT_UNARY(absolute, TABS)
TILEWRIGHT_UNARY(square_root, TSQRT)
#undef TILEWRIGHT_UNARY

#define TILEWRIGHT_BINARY(name, INSTRUCTION)        \
  template <class V>                                \
  TILEWRIGHT_AICORE void name(V to, V x, V y) {     \
    auto d = to.tile(), a = x.tile(), b = y.tile(); \
    pto::INSTRUCTION(d, a, b);                      \
    finish(d, a, b);                                \
  }
TILEWRIGHT_BINARY(add, TADD)
TILEWRIGHT_BINARY(subtract, TSUB)
TILEWRIGHT_BINARY(multiply, TMUL)
TILEWRIGHT_BINARY(divide, TDIV)
#undef TILEWRIGHT_BINARY

// In place, with a number.
#define TILEWRIGHT_SCALAR(name, INSTRUCTION)       \
  template <class V>                               \
  TILEWRIGHT_AICORE void name(V x, float number) { \
    auto d = x.tile();                             \
    pto::INSTRUCTION(d, d, number);                \
    finish(d, d);                                  \
  }
TILEWRIGHT_SCALAR(shift, TADDS)
TILEWRIGHT_SCALAR(scale, TMULS)
TILEWRIGHT_SCALAR(raise_to, TMAXS)
TILEWRIGHT_SCALAR(limit_to, TMINS)
#undef TILEWRIGHT_SCALAR

// In place, with one value for each row, or for each column.
#define TILEWRIGHT_BROADCAST(name, INSTRUCTION, view) \
  template <class V, class Values>                    \
  TILEWRIGHT_AICORE void name(V x, Values values) {   \
    auto d = x.tile();                                \
    auto s = values.view();                           \
    pto::INSTRUCTION(d, d, s);                        \
    finish(d, d, s);                                  \
  }
TILEWRIGHT_BROADCAST(scale_rows, TROWEXPANDMUL, as_column)
TILEWRIGHT_BROADCAST(subtract_from_rows, TROWEXPANDSUB, as_column)
TILEWRIGHT_BROADCAST(divide_rows, TROWEXPANDDIV, as_column)
TILEWRIGHT_BROADCAST(scale_columns, TCOLEXPANDMUL, tile)
TILEWRIGHT_BROADCAST(shift_columns, TCOLEXPANDADD, tile)
#undef TILEWRIGHT_BROADCAST

// One value for each row of `x`. `scratch` is overwritten.
#define TILEWRIGHT_REDUCTION(name, INSTRUCTION)            \
  template <class Values, class V>                         \
  TILEWRIGHT_AICORE void name(Values to, V x, V scratch) { \
    auto d = to.as_column();                               \
    auto s = x.tile(), t = scratch.tile();                 \
    pto::INSTRUCTION(d, s, t);                             \
    TILEWRIGHT_MONITOR(compute(PIPE_V, t));                \
    finish(d, s);                                          \
  }
TILEWRIGHT_REDUCTION(row_sums, TROWSUM)
TILEWRIGHT_REDUCTION(row_maxima, TROWMAX)
#undef TILEWRIGHT_REDUCTION

template <class V>
TILEWRIGHT_AICORE void fill(V to, float number) {
  auto d = to.tile();
  pto::TEXPANDS(d, number);
  finish(d);
}

// `places` counts values from the start of `from`.
template <int kRows, int kColumns>
TILEWRIGHT_AICORE void gather(Vec<float, kRows, kColumns> to, Vec<float, kRows, kColumns> from,
                              Vec<int32_t, kRows, kColumns> places) {
  auto d = to.tile(), s = from.tile();
  auto i = places.tile();
  pto::TGATHER(d, s, i, i);  // the last is scratch, which only 16-bit values need
  finish(d, s, i);
}

}  // namespace tilewright::ascend
