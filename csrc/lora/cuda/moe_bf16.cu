#include "csrc/lora/cuda/moe/kernel.cuh"

namespace tilewright::lora::moe {

Kernel<Params> bf16_kernel(Params& params, int tile_pairs) {
  return select<bf16>(params, tile_pairs);
}

}  // namespace tilewright::lora::moe
