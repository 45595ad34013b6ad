#include "csrc/gated_delta_rule/cuda/prefill/kernel.cuh"

namespace tilewright::gated_delta_rule {

PrefillKernels<PrefillParams> fp16_prefill_kernels() {
  return prefill::kernels<fp16, PrefillParams>();
}

}  // namespace tilewright::gated_delta_rule
