#include "csrc/gated_delta_rule/cuda/prefill/kernel.cuh"

namespace tilewright::gated_delta_rule {

PrefillKernels fp16_prefill_kernels() { return prefill::kernels<fp16>(); }

}  // namespace tilewright::gated_delta_rule
