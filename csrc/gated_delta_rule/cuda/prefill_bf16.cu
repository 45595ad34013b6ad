#include "csrc/gated_delta_rule/cuda/prefill/kernel.cuh"

namespace tilewright::gated_delta_rule {

PrefillKernels bf16_prefill_kernels() { return prefill::kernels<bf16>(); }

}  // namespace tilewright::gated_delta_rule
#ifdef TW_TRACE
extern "C" __attribute__((visibility("default"))) void read_trace(void* out) {
  cudaMemcpyFromSymbol(out, tilewright::gated_delta_rule::prefill::trace, 64 * 16 * 8);
}
#endif
