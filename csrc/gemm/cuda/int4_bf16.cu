#include "csrc/gemm/cuda/int4/launchers.cuh"

namespace tilewright::gemm::w4 {

Launcher bf16_launcher(const Problem& p) { return launcher<bf16>(p); }

}  // namespace tilewright::gemm::w4
