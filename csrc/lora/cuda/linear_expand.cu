#include "csrc/common/cuda/gemm/persistent.cuh"
#include "csrc/lora/cuda/linear/expand.cuh"

namespace tilewright::lora::linear {

Launcher<ExpandProblem> expand_launcher(const ExpandProblem& p) {
  return std::make_unique<gemm::Persistent<gemm::Bf16WithTail<Expand, 128, 256, 4>>>(p);
}

}  // namespace tilewright::lora::linear
