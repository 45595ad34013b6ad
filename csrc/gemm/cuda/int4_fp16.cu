#include "csrc/gemm/cuda/int4/launchers.cuh"

namespace tilewright::gemm::w4 {

Launcher fp16_launcher(const Problem& p, bool is_persistent) {
  return launcher<fp16>(p, is_persistent);
}

}  // namespace tilewright::gemm::w4
