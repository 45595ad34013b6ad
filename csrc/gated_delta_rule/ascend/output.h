// The output stage: o = (scale * since_start * q) @ S + (scale * between * (q @ k.T)) @ n.
//
// A unit of work is one head of one chunk, and blocks take units in turn. The cube makes the
// scores, each vector core weighs the scores and queries of 32 tokens, and the cube sums both
// products in one accumulator. Scratch has two slots and the cube scores one unit ahead, so the two
// kinds of core work at the same time.
#pragma once

#include "csrc/gated_delta_rule/ascend/tiles.h"

namespace tilewright::gated_delta_rule {

class Output {
 public:
  TILEWRIGHT_AICORE Output(const OutputParams& params, Core core) : p_(params), core_(core) {}

 protected:
  using ScoresStored = FromCube<0>;
  using WeighedStored = FromVectors<1>;

  TILEWRIGHT_AICORE int64_t units() const { return int64_t{p_.sizes.chunks} * p_.sizes.heads; }
  TILEWRIGHT_AICORE Floats by_token(Address stack, int64_t unit) const {
    return stacked(stack, unit, kTile, p_.sizes.key_dim);
  }

  TILEWRIGHT_AICORE Floats scores(int64_t unit) const { return in_slot(unit, 0, kTile); }
  TILEWRIGHT_AICORE Floats weighed_scores(int64_t unit) const { return in_slot(unit, 1, kTile); }
  TILEWRIGHT_AICORE Floats weighed_queries(int64_t unit) const {
    return in_slot(unit, 2, p_.sizes.key_dim);
  }

  const OutputParams& p_;
  const Core core_;

 private:
  TILEWRIGHT_AICORE Floats in_slot(int64_t unit, int tile, int columns) const {
    const int slot = unit / core_.blocks % 2;
    return scratch(p_.scratch, core_, slot * kScratchTiles / 2 + tile, columns);
  }
};

class OutputOnCube : Output {
 public:
  using Output::Output;

  TILEWRIGHT_AICORE void run() {
    score(core_.block);
    for (int64_t unit = core_.block; unit < units(); unit += core_.blocks) {
      score(unit + core_.blocks);
      sum(unit);
    }
  }

 private:
  TILEWRIGHT_AICORE void score(int64_t unit) {
    if (unit >= units()) return;
    cube_.add_product<kTile>(by_token(p_.q, unit), by_token(p_.k, unit), p_.sizes.key_dim);
    cube_.store(scores(unit));
    ScoresStored::send();
  }

  TILEWRIGHT_AICORE void sum(int64_t unit) {
    const int key_dim = p_.sizes.key_dim, value_dim = p_.sizes.value_dim;
    const Floats state = stacked(p_.states, unit, value_dim, key_dim);
    const Floats new_values = stacked(p_.new_values, unit, value_dim, kTile);
    WeighedStored::receive();
    for (int column = 0; column < value_dim; column += kTile) {
      cube_.add_product<kTile>(weighed_queries(unit), state.from(column), key_dim);
      cube_.add_product<kTile>(weighed_scores(unit), new_values.from(column), kTile);
      cube_.store(stacked(p_.o, unit, kTile, value_dim).from(0, column));
    }
  }

  Cube<kTile, kTile> cube_;
};

class OutputOnVector : Output {
 public:
  using Output::Output;

  TILEWRIGHT_AICORE void run() {
    for (int64_t unit = core_.block; unit < units(); unit += core_.blocks) {
      ScoresStored::receive();  // which also says that the cube is done with this slot
      weigh_scores(unit);
      weigh_queries(unit);
      WeighedStored::send();
    }
  }

 private:
  using Values = Vecs<HalfPort, float, kHalf, kTile>;
  using Between = Vecs<Values, float, kHalf, kTile>;
  using SinceStart = Vecs<Between, float, 1, kHalf>;

  TILEWRIGHT_AICORE int token() const { return core_.half * kHalf; }

  TILEWRIGHT_AICORE void weigh_scores(int64_t unit) {
    const auto values = Values::at();
    port_.read(Between::at(), stacked(p_.between, unit, kTile, kTile).from(token()));
    port_.read(values, scores(unit).from(token()));
    multiply(values, values, Between::at());
    scale(values, p_.scale);
    port_.write(weighed_scores(unit).from(token()), values);
  }

  TILEWRIGHT_AICORE void weigh_queries(int64_t unit) {
    port_.read(SinceStart::at(), stacked(p_.since_start, unit, 1, kTile).from(0, token()));
    scale(SinceStart::at(), p_.scale);
    for (int key = 0; key < p_.sizes.key_dim; key += kTile) {
      port_.read(Values::at(), by_token(p_.q, unit).from(token(), key));
      scale_rows(Values::at(), SinceStart::at());
      port_.write(weighed_queries(unit).from(token(), key), Values::at());
    }
  }

  HalfPort port_;
};

}  // namespace tilewright::gated_delta_rule
