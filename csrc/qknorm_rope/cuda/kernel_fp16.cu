#include "csrc/qknorm_rope/cuda/kernel.cuh"

namespace tilewright::qknorm_rope {

Kernel<Params> fp16_kernel(Params& params, Variant variant) {
  return select_kernel<fp16>(params, variant);
}

}  // namespace tilewright::qknorm_rope
