// The write of one head to a paged cache.
#pragma once

#include <cuda_fp8.h>

#include "csrc/qknorm_rope/cuda/share.cuh"

namespace tilewright::qknorm_rope {

template <class T>
class CacheRow {
 public:
  // With a negative slot it reads nothing, and must not be written to.
  __device__ CacheRow(const Params& p, const Cache& cache, int slot)
      : format_(p.cache_format), cache_(cache) {
    if (slot < 0) return;
    offset_ = slot / p.block_size * cache.block_stride + slot % p.block_size * cache.token_stride;
    scale_ = cache.scale_tensor ? __ldcg(cache.scale_tensor) : cache.scale;
  }

  template <class Share>
  __device__ void write(const Share& share, int head, Packed<kValues> values) const {
    const int64_t offset = offset_ + head * cache_.head_stride;
    Floats wide;
    widen<T>(wide, values);
    if (format_ == Format::kFp8) {
      uint32_t quads[4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        quads[i] = quantise(wide + 4 * i) | quantise(wide + 4 * i + 2) << 16;
      share.store(static_cast<uint8_t*>(cache_.data) + offset, cache_.stride, quads);
      return;
    }
    constexpr bool kIsBf16 = std::is_same_v<T, bf16>;
    if ((format_ == Format::kBf16) != kIsBf16) {
      values = narrow<std::conditional_t<kIsBf16, fp16, bf16>>(wide);
    }
    share.store(static_cast<uint16_t*>(cache_.data) + offset, cache_.stride, values);
  }

 private:
  // A true division: the reciprocal's product would round some values to another code.
  __device__ uint32_t quantise(const float* two) const {
    return __nv_cvt_float2_to_fp8x2({two[0] / scale_, two[1] / scale_}, __NV_SATFINITE, __NV_E4M3);
  }

  const Format format_;
  const Cache& cache_;
  int64_t offset_ = 0;
  float scale_ = 1.0f;
};

}  // namespace tilewright::qknorm_rope
