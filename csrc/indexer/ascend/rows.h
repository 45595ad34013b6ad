// A vector core's part of the prolog: all that works on one token's row. See schedule.h.
//
// The 910B has no bf16 arithmetic, so values stay in fp32 and `round_to_bf16` makes the contract's
// roundings.
#pragma once

#include "csrc/common/ascend/port.h"
#include "csrc/indexer/ascend/schedule.h"

namespace tilewright::indexer {

class PrologOnVector {
 public:
  TILEWRIGHT_AICORE PrologOnVector(const PrologParams& params, Core core)
      : p_(params), core_(core), row_(core.half * kRows) {}

  TILEWRIGHT_AICORE void run() {
    port_.read(Partners::at(), Matrix<int32_t>{p_.partners, kWidth});
    port_.read(Signs::at(), Matrix<float>{p_.signs, kWidth});
    Schedule(p_, core_).drive(*this);
  }

  TILEWRIGHT_AICORE void begin(Unit unit) {
    ProjectedStored::receive();
    if (take_rows(unit)) {
      if (unit.kind == Unit::kHeadWeights) {
        write_head_weights(unit);
      } else {
        unit.kind == Unit::kQuery ? dequantise(unit) : normalise(unit);
        rotate();
        port_.write(unit.rotated().from(row_), values(kWidth));  // the padding holds zeros
      }
    }
    RotatedStored::send();
  }

  TILEWRIGHT_AICORE void end(Unit unit) {
    if (unit.kind == Unit::kHeadWeights) return;
    MixedStored::receive();
    if (!take_rows(unit)) return;
    port_.read(head(), unit.mixed().from(row_));
    round_to_bf16(head());
    quantise();
    unit.kind == Unit::kQuery ? write_query(unit.panel) : write_key();
  }

 private:
  using Tile = Vec<float, kRows, kWidth>;
  using TilePort = Port<Tile::kBytes>;
  static constexpr int kSpread = Unified::kAlignment / sizeof(half);

  using Floats = Vecs<TilePort, float, kRows, kWidth, 3>;
  using Integers = Vecs<Floats, int32_t, kRows, kWidth>;
  using Rounded = Vecs<Integers, bfloat16_t, kRows, kWidth>;
  using Codes = Vecs<Rounded, half, kRows, kWidth>;
  using Scales = Vecs<Codes, float, kRows, kSpread>;  // a store needs each in an aligned row
  using PerRow = Vecs<Scales, float, 1, kRows, 3>;
  using PerColumn = Vecs<PerRow, float, 1, kWidth>;
  using Signs = Vecs<PerColumn, float, 1, kWidth>;
  using Partners = Vecs<Signs, int32_t, kRows, kWidth>;

  // Whether this core has any of the unit's tokens.
  TILEWRIGHT_AICORE bool take_rows(Unit unit) {
    token_ = unit.token + row_;
    rows_ = least(unit.tokens - row_, kRows);
    return rows_ > 0;
  }

  TILEWRIGHT_AICORE Tile values(int columns) const { return Floats::at().first(rows_, columns); }
  TILEWRIGHT_AICORE Tile head() const { return values(p_.head_dim); }
  TILEWRIGHT_AICORE Vec<float, 1, kRows> per_row(int slot) const {
    return PerRow::at(slot).first(1, rows_);
  }
  template <class Place>
  TILEWRIGHT_AICORE static auto like(Tile other, int slot = 0) {
    return Place::at(slot).first(other.rows, other.columns);
  }

  TILEWRIGHT_AICORE Vec<float, 1, kWidth> read_per_column(Address table, int row) {
    const auto result = PerColumn::at().first(1, p_.head_dim);
    port_.read(result, Matrix<float>{table, kWidth}.from(row));
    return result;
  }

  TILEWRIGHT_AICORE static void round_to_bf16(Tile x) {
    convert(like<Rounded>(x), x);
    convert(x, like<Rounded>(x));
  }

  TILEWRIGHT_AICORE void write_head_weights(Unit unit) {
    const int first = (unit.panel - 1) * kWidth;
    const Tile x = values(least(p_.heads - first, kWidth));
    port_.read(x, unit.projected<float>().from(row_));
    round_to_bf16(x);
    scale(x, p_.head_weight_factor);
    port_.write(Matrix<half>{p_.head_weights, p_.heads}.from(token_, first), x);
  }

  TILEWRIGHT_AICORE void dequantise(Unit unit) {
    port_.read(values(kWidth), unit.projected<int32_t>().from(row_));
    port_.read(per_row(0), Matrix<float>{p_.q_norm_scale, kRows}.from(0, token_));
    scale_rows(head(), per_row(0));
    scale_columns(head(), read_per_column(p_.column_scales, unit.panel));
  }

  TILEWRIGHT_AICORE void normalise(Unit unit) {
    const Tile x = head(), squares = like<Floats>(x, 1), scratch = like<Floats>(x, 2);
    const auto moment = per_row(0), count = per_row(1);
    port_.read(values(kWidth), unit.projected<float>().from(row_));
    fill(count, p_.head_dim);
    row_sums(moment, x, scratch);
    divide(moment, moment, count);
    subtract_from_rows(x, moment);
    multiply(squares, x, x);
    row_sums(moment, squares, scratch);
    divide(moment, moment, count);
    shift(moment, p_.eps);
    square_root(moment, moment);
    divide_rows(x, moment);
    scale_columns(x, read_per_column(p_.layer_norm, 0));
    shift_columns(x, read_per_column(p_.layer_norm, 1));
  }

  TILEWRIGHT_AICORE void rotate() {
    round_to_bf16(head());
    if (p_.rope == 0) return;
    const Tile x = values(p_.rope), partners = like<Floats>(x, 1), factors = like<Floats>(x, 2);
    gather(partners, x, like<Partners>(x));
    scale_columns(partners, Signs::at().first(1, p_.rope));
    port_.read(factors, Matrix<bfloat16_t>{p_.sin, p_.rope}.from(token_));
    multiply(partners, partners, factors);
    port_.read(factors, Matrix<bfloat16_t>{p_.cos, p_.rope}.from(token_));
    multiply(x, x, factors);
    add(x, x, partners);
  }

  // From `head()` to `codes()` and `scales()`.
  TILEWRIGHT_AICORE void quantise() {
    const Tile x = head(), sizes = like<Floats>(x, 1);
    const auto gain = per_row(0), step = per_row(1), number = per_row(2);
    absolute(sizes, x);
    row_maxima(gain, sizes, like<Floats>(x, 2));
    fill(number, 127);
    divide(gain, number, gain);
    fill(number, 1);
    divide(step, number, gain);
    limit_to(step, 65504);  // the largest fp16
    fill(scales(kSpread), 1);
    scale_rows(scales(kSpread), step);

    // A row of zeros has an infinite gain and a step of 0. Any other step becomes 1.
    for (int i = 0; i < 2; ++i) scale(step, 0x1p100f);
    limit_to(step, 1);
    limit_to(gain, 0x1.fffffep127f);
    multiply(gain, gain, step);
    scale_rows(x, gain);

    // The only way to int8 is through fp16, which would round a second time if these were not
    // whole.
    convert(like<Integers>(x), x);
    convert(x, like<Integers>(x));
    convert(codes(), x);
  }

  TILEWRIGHT_AICORE Vec<half, kRows, kWidth> codes() const { return like<Codes>(head()); }
  TILEWRIGHT_AICORE Vec<float, kRows, kSpread> scales(int columns = 1) const {
    return Scales::at().first(rows_, columns);
  }

  TILEWRIGHT_AICORE void write_query(int index) {
    const Matrix<int8_t> q{p_.q, int64_t{p_.heads} * p_.head_dim};
    port_.write(q.from(token_, index * p_.head_dim), codes());
    port_.write(Matrix<half>{p_.q_scale, p_.heads}.from(token_, index), scales());
  }

  TILEWRIGHT_AICORE void write_key() {
    scatter<int8_t>(p_.k_cache, p_.code_block_stride, p_.code_row_stride, codes());
    scatter<half>(p_.k_scale_cache, p_.scale_block_stride, p_.scale_row_stride, scales());
  }

  template <class Stored, class From>
  TILEWRIGHT_AICORE void scatter(Address cache, int64_t block_stride, int64_t row_stride,
                                 From from) {
    const auto rows = port_.begin_write<Stored>(from);
    for (int row = 0; row < rows_; ++row) {
      const int64_t slot = look_up<int64_t>(p_.slots, token_ + row);
      if (slot < 0 || slot >= p_.cache_slots) continue;
      const int64_t offset = slot / p_.page * block_stride + slot % p_.page * row_stride;
      store(Matrix<Stored>{cache, from.columns}.from(0, offset), rows.row(row));
    }
    port_.end_write();
  }

  const PrologParams& p_;
  const Core core_;
  const int row_;  // this core's first, in a unit
  int64_t token_ = 0;
  int rows_ = 0;
  TilePort port_;
};

}  // namespace tilewright::indexer
