#include "csrc/gated_delta_rule/cuda/prefill/kernel.cuh"

namespace tilewright::gated_delta_rule {

PrefillKernels<NetParams> net_prefill_kernels() { return prefill::kernels<bf16, NetParams>(); }

}  // namespace tilewright::gated_delta_rule
