#include "csrc/gated_delta_rule/cuda/prefill/kernel.cuh"

namespace tilewright::gated_delta_rule {

PrefillKernels bf16_prefill_kernels() { return prefill::kernels<bf16>(); }

}  // namespace tilewright::gated_delta_rule
