#include "csrc/gemm/cuda/int4/launchers.cuh"

namespace tilewright::gemm::w4 {

Launcher fp16_launcher(const Problem& p) { return launcher<fp16>(p); }

}  // namespace tilewright::gemm::w4
