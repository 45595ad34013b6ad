#include "csrc/lora/cuda/select.cuh"

namespace tilewright::lora {

Kernel<Params> fp16_kernel(Params& params, Variant variant, int64_t tiles) {
  return select_kernel<fp16>(params, variant, tiles);
}

}  // namespace tilewright::lora
