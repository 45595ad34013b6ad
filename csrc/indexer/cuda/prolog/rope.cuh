// Where a token's angles lie, and what RoPE does with them.
#pragma once

#include "csrc/indexer/cuda/prolog/quantiser.cuh"

namespace tilewright::indexer {

// RoPE. In int8 all four are bf16, so their products are exact, and fusing one skips no rounding.
__device__ __forceinline__ float turn(float value, float partner, float cos, float sin) {
  return fmaf(value, cos, partner * sin);
}

// A token's position. Nothing waits for it before `row` is called.
template <class T>
class Position {
 public:
  __device__ Position(const Rope& rope, int token) : low_(token) {
    if constexpr (kIsInt8<T>) return;
    const auto* words = static_cast<const uint32_t*>(rope.positions.data) +
                        (token * rope.positions.strides[0] << rope.positions.is_wide);
    low_ = words[0];
    if (rope.positions.is_wide) high_ = words[1];
  }

  // Of the angles, or -1 if it is outside the tables.
  __device__ int row(const Rope& rope) const {
    return kIsInt8<T> || (high_ == 0 && low_ < rope.length) ? int(low_) : -1;
  }

 private:
  uint32_t low_, high_ = 0;
};

// A row of either format.
alignas(16) __device__ const char kNoAngles[kRope * sizeof(bf16)] = {};

// A row of the cosines or the sines, or zeros for -1.
__device__ __forceinline__ const char* angles_of(const TensorView<const char>& table, int row) {
  return row < 0 ? kNoAngles : table.data + row * table.strides[0];
}

// `kCount` angles of a row, from a multiple of that count on, as they lie in memory.
template <class Angle, int kCount>
struct alignas(sizeof(Angle) * kCount) AngleRun {
  Angle angles[kCount];

  __device__ float operator[](int i) const { return angles[i]; }
};

}  // namespace tilewright::indexer
