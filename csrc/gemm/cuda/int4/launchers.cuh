// The int4 kernels of one type. ops/gemm/int4/cuda/tuning.py chooses among their tiles.
#pragma once

#include "csrc/gemm/cuda/int4/persistent.cuh"
#include "csrc/gemm/cuda/int4/split.cuh"

namespace tilewright::gemm::w4 {

template <template <class> class Kind, class First, class... Others>
Launcher launcher_among(const Problem& p) {
  if (p.tile_m == First::kTokens && p.tile_n == First::kColumns)
    return std::make_unique<Kind<First>>(p);
  if constexpr (sizeof...(Others) > 0) return launcher_among<Kind, Others...>(p);
  throw std::length_error("tilewright: no int4 kernel has this tile");
}

template <class T>
Launcher launcher(const Problem& p) {
  if (p.is_persistent)
    return launcher_among<Persistent, Tile<T, 64, 2>, Tile<T, 128, 2>, Tile<T, 128, 2, 2>>(p);
  return launcher_among<Split, Tile<T, 8, 1>, Tile<T, 16, 1>, Tile<T, 32, 1>, Tile<T, 64, 1>,
                        Tile<T, 64, 2>, Tile<T, 128, 2>>(p);
}

}  // namespace tilewright::gemm::w4
