#include "csrc/gemm/cuda/int4/launchers.cuh"

namespace tilewright::gemm::w4 {

Launcher bf16_launcher(const Problem& p, bool is_persistent) {
  return launcher<bf16>(p, is_persistent);
}

}  // namespace tilewright::gemm::w4
