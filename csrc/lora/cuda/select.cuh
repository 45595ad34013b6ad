// From a `Variant` to its kernel. Each dtype instantiates this in a file of its own.
#pragma once

#include "csrc/lora/cuda/decode/kernel.cuh"
#include "csrc/lora/cuda/padding.cuh"
#include "csrc/lora/cuda/prefill/expand.cuh"
#include "csrc/lora/cuda/prefill/shrink.cuh"

namespace tilewright::lora {

template <class T>
Kernel<Params> select_kernel(Params& p, Variant variant, int64_t tiles) {
  if (variant == Variant::kClearPadding) return padding::select<T>(p);
  if (variant == Variant::kPrefillShrink) return prefill::select_shrink<T>(p, tiles);
  if (variant == Variant::kPrefillExpand) return prefill::select_expand<T>(p, tiles);
  if (variant == Variant::kDecodeFastPath)
    return decode::select<T, Variant::kDecodeFastPath>(p, tiles);
  if constexpr (std::is_same_v<T, bf16>) {
    if (variant == Variant::kDecodeLeading)
      return decode::select<T, Variant::kDecodeLeading>(p, tiles);
  }
  if (variant == Variant::kDecode) return decode::select<T, Variant::kDecode>(p, tiles);
  return decode::select<T, Variant::kDecodeStrided>(p, tiles);
}

}  // namespace tilewright::lora
