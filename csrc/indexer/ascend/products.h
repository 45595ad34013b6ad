// The cube's part of the prolog: the three projections, and the Hadamard product. See schedule.h.
#pragma once

#include "csrc/common/ascend/cube.h"
#include "csrc/indexer/ascend/schedule.h"

namespace tilewright::indexer {

class PrologOnCube {
 public:
  TILEWRIGHT_AICORE PrologOnCube(const PrologParams& params, Core core) : p_(params), core_(core) {}

  TILEWRIGHT_AICORE void run() { Schedule(p_, core_).drive(*this); }

  TILEWRIGHT_AICORE void begin(Unit unit) {
    if (unit.kind == Unit::kQuery) {
      project<int8_t, kRankStep>(unit, p_.q_norm, p_.query_panels, p_.rank);
      cube_.store(unit.projected<int32_t>());
    } else {
      project<bfloat16_t, kHiddenStep>(unit, p_.x, p_.hidden_panels, p_.hidden);
      cube_.store(unit.projected<float>());
    }
    ProjectedStored::send();
  }

  TILEWRIGHT_AICORE void end(Unit unit) {
    RotatedStored::receive();  // which also frees the projection's slot
    if (unit.kind == Unit::kHeadWeights) return;
    const auto hadamard = panel<bfloat16_t>(p_.hadamards, unit.kind == Unit::kKey, kWidth);
    cube_.add_product<kWidth>(unit.rotated(), hadamard, kWidth, unit.tokens);
    cube_.store(unit.mixed());
    MixedStored::send();
  }

 private:
  template <class T>
  TILEWRIGHT_AICORE static Fractals<T> panel(Address panels, int64_t index, int k_size) {
    return {panels + index * k_size * kWidth * sizeof(T)};
  }

  template <class T, int kStep>
  TILEWRIGHT_AICORE void project(Unit unit, Address input, Address panels, int k_size) {
    const auto tokens = Matrix<T>{input, k_size}.from(unit.token);
    cube_.add_product<kStep>(tokens, panel<T>(panels, unit.panel, k_size), k_size, unit.tokens);
  }

  const PrologParams& p_;
  const Core core_;
  Cube<kTokens, kWidth> cube_;
};

}  // namespace tilewright::indexer
