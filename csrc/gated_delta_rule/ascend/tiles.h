// What the two kernels share: the cube makes 64 x 64 tiles, and each vector core takes half of one.
#pragma once

#include "csrc/common/ascend/cube.h"
#include "csrc/common/ascend/launch.h"
#include "csrc/common/ascend/port.h"
#include "csrc/gated_delta_rule/ascend/params.h"

namespace tilewright::gated_delta_rule {

using namespace ascend;

constexpr int kHalf = kTile / kVectorCores;

using Floats = Matrix<float>;
using HalfPort = Port<Vec<float, kHalf, kTile>::kBytes>;

// One of a stack of matrices.
TILEWRIGHT_AICORE Floats stacked(Address stack, int64_t index, int rows, int columns) {
  return Floats{stack, columns}.from(index * rows);
}

// A matrix of 64 rows that starts at a tile of the block's scratch.
TILEWRIGHT_AICORE Floats scratch(Address all, Core core, int tile, int columns = kTile) {
  return {stacked(all, core.block * kScratchTiles + tile, kTile, kTile).address, columns};
}

}  // namespace tilewright::gated_delta_rule
