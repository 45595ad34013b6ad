// The int4 kernels of one type. ops/gemm/int4/cuda.py chooses among their tiles.
#pragma once

#include "csrc/gemm/cuda/int4/persistent.cuh"
#include "csrc/gemm/cuda/int4/split.cuh"

namespace tilewright::gemm::w4 {

template <template <class> class Kind, class First, class... Others>
Launcher launcher_among(const Problem& p) {
  if (p.tile_m == First::kTokens && p.tile_n == First::kColumns &&
      p.warpgroups == First::kWarpgroups)
    return std::make_unique<Kind<First>>(p);
  if constexpr (sizeof...(Others) > 0) return launcher_among<Kind, Others...>(p);
  throw std::length_error("tilewright: no int4 kernel has this tile");
}

template <class T>
Launcher launcher(const Problem& p, bool is_persistent) {
  if constexpr (std::is_same_v<T, fp16>)
    return launcher_among<Split, Tile<T, 16, 2, 1>>(p);
  else {
    if (is_persistent) return launcher_among<Persistent, Tile<T, 128, 2, 2>, Tile<T, 192, 2, 1>>(p);
    return launcher_among<Split, Tile<T, 16, 2, 1>, Tile<T, 16, 4, 1>, Tile<T, 16, 1, 1>,
                          Tile<T, 32, 2, 1>, Tile<T, 64, 2, 1>, Tile<T, 64, 4, 1>,
                          Tile<T, 64, 2, 2>, Tile<T, 64, 3, 1>, Tile<T, 128, 2, 1>,
                          Tile<T, 128, 3, 1>, Tile<T, 128, 2, 2>>(p);
  }
}

}  // namespace tilewright::gemm::w4
