// The indexer's prolog, in one launch.
//
// A unit of work is one panel of the weights for kTokens tokens: the key, some head weights, or one
// head's queries. Blocks take units in turn, the long bf16 ones of each group of tokens first. A
// unit passes between the cores of its block through scratch in global memory:
//
//   cube: project -> vectors: scale or normalise, rotate -> cube: mix -> vectors: quantise
//
// Each vector core takes half of the tokens. Scratch has two slots, and both kinds of core do their
// first step one unit ahead of their second, so that neither sits out the other's turn.
#pragma once

#include "csrc/common/ascend/launch.h"
#include "csrc/common/ascend/memory.h"
#include "csrc/common/ascend/sync.h"
#include "csrc/indexer/ascend/params.h"

namespace tilewright::indexer {

using namespace ascend;

using ProjectedStored = FromCube<0>;
using RotatedStored = FromVectors<1>;
using MixedStored = FromCube<2>;

struct Unit {
  enum Kind { kKey, kHeadWeights, kQuery } kind;
  int panel;  // among the query panels or the hidden ones
  int64_t token;
  int tokens;
  Address scratch;

  // A query's projection is int32.
  template <class T>
  TILEWRIGHT_AICORE Matrix<T> projected() const {
    return {scratch, kWidth};
  }
  TILEWRIGHT_AICORE Matrix<bfloat16_t> rotated() const { return {scratch + kTileBytes, kWidth}; }
  TILEWRIGHT_AICORE Matrix<float> mixed() const { return {scratch + 2 * kTileBytes, kWidth}; }

  static constexpr int kTileBytes = kTokens * kWidth * sizeof(float);
};

// The units of one block, in its order.
class Schedule {
 public:
  TILEWRIGHT_AICORE Schedule(const PrologParams& params, Core core)
      : p_(params), core_(core), hidden_panels_(1 + (params.heads + kWidth - 1) / kWidth) {}

  // Calls `worker.begin` and `worker.end` on each.
  template <class Worker>
  TILEWRIGHT_AICORE void drive(Worker& worker) const {
    const int64_t units = (int64_t{p_.tokens} + kTokens - 1) / kTokens * panels();
    if (core_.block < units) worker.begin(unit(core_.block));
    for (int64_t index = core_.block; index < units; index += core_.blocks) {
      if (index + core_.blocks < units) worker.begin(unit(index + core_.blocks));
      worker.end(unit(index));
    }
  }

 private:
  TILEWRIGHT_AICORE int panels() const { return hidden_panels_ + p_.heads; }

  TILEWRIGHT_AICORE Unit unit(int64_t index) const {
    const int panel = index % panels(), slot = index / core_.blocks % 2;
    const int64_t token = index / panels() * kTokens;
    const int tokens = least<int64_t>(p_.tokens - token, kTokens);
    const int64_t tile = core_.block * kScratchTiles + slot * kScratchTiles / 2;
    const Address scratch = p_.scratch + tile * Unit::kTileBytes;
    if (panel >= hidden_panels_)
      return {Unit::kQuery, panel - hidden_panels_, token, tokens, scratch};
    return {panel == 0 ? Unit::kKey : Unit::kHeadWeights, panel, token, tokens, scratch};
  }

  const PrologParams& p_;
  const Core core_;
  const int hidden_panels_;
};

}  // namespace tilewright::indexer
