// Matrices in global memory, and tiles at fixed places in a core's own memories.
#pragma once

#include "csrc/common/ascend/grid.h"
#include "csrc/common/ascend/target.h"

namespace tilewright::ascend {

// Contiguous rows, `stride` values apart.
template <class T>
struct Matrix {
  Address address;
  int64_t stride;

  TILEWRIGHT_AICORE Matrix from(int64_t row, int64_t column = 0) const {
    return {address + (row * stride + column) * sizeof(T), stride};
  }
  TILEWRIGHT_AICORE __gm__ T* data() const { return reinterpret_cast<__gm__ T*>(address); }
};

// Read by the scalar unit, through a cache: only for tables that no kernel of the launch writes.
template <class T>
TILEWRIGHT_AICORE T look_up(Address table, int64_t index) {
  return reinterpret_cast<__gm__ T*>(table)[index];
}

template <class T>
TILEWRIGHT_AICORE T least(T a, T b) {
  return a < b ? a : b;
}

template <class T>
TILEWRIGHT_AICORE T greatest(T a, T b) {
  return a < b ? b : a;
}

constexpr int kKiB = 1024;

template <pto::TileType kTiles, int kBytes, int kStep>
struct Space {
  static constexpr pto::TileType kHolds = kTiles;
  static constexpr int kCapacity = kBytes, kAlignment = kStep;
};
// PTO keeps the last 8 KiB of the unified buffer's 192 as scratch.
struct Unified : Space<pto::TileType::Vec, 184 * kKiB, 32> {};
struct L1 : Space<pto::TileType::Mat, 512 * kKiB, 32> {};
struct L0A : Space<pto::TileType::Left, 64 * kKiB, 512> {};
struct L0B : Space<pto::TileType::Right, 64 * kKiB, 512> {};
struct L0C : Space<pto::TileType::Acc, 128 * kKiB, 1024> {};

// `kCount` slots in a row. Every tile lies in one, so a bad layout does not compile.
template <class In, int kStart, int kSlotBytes, int kCount>
struct Slots {
  static constexpr int kBytes = kSlotBytes, kEnd = kStart + kCount * kSlotBytes;
  static_assert(kStart % In::kAlignment == 0 && kSlotBytes % In::kAlignment == 0,
                "a tile is misaligned");
  static_assert(kStart >= 0 && kEnd <= In::kCapacity, "the tiles overflow their memory");

  TILEWRIGHT_AICORE static int offset(int slot) {
    TILEWRIGHT_MONITOR(require(0 <= slot && slot < kCount, "a slot is out of range"));
    return kStart + slot * kSlotBytes;
  }

  template <class Tile>
  TILEWRIGHT_AICORE static void place(Tile& tile, int slot) {
    static_assert(Tile::Loc == In::kHolds, "a tile is placed in the wrong memory");
    static_assert(Tile::Numel * sizeof(typename Tile::DType) <= kSlotBytes,
                  "a tile overflows its slot");
    pto::TASSIGN(tile, offset(slot));
  }
};

// PTO's view of the first rows and columns of a matrix.
template <class T>
TILEWRIGHT_AICORE auto global(Matrix<T> matrix, int rows, int columns) {
  using Shape = pto::Shape<1, 1, 1, pto::DYNAMIC, pto::DYNAMIC>;
  using Stride = pto::Stride<1, 1, 1, pto::DYNAMIC, 1>;
  return pto::GlobalTensor<T, Shape, Stride>(matrix.data(), Shape(rows, columns),
                                             Stride(matrix.stride));
}

}  // namespace tilewright::ascend
