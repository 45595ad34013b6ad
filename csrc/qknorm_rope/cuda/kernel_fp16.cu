#include "csrc/qknorm_rope/cuda/kernel.cuh"

namespace tilewright::qknorm_rope {

Kernel<Params> fp16_kernel(Params& params, Variant variant, int device) {
  return select_kernel<fp16>(params, variant, device);
}

}  // namespace tilewright::qknorm_rope
