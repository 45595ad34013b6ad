#include "csrc/common/cuda/gemm/persistent.cuh"
#include "csrc/common/cuda/gemm/swap_ab.cuh"
#include "csrc/lora/cuda/linear/add.cuh"

namespace tilewright::lora::linear {

template <int kRows, int kColumns, int kStages>
using Described = gemm::Bf16WithTail<Add<kRows>, kRows, kColumns, kStages>;

// The `swap_ab` kernels are the GEMM's own that leave room for a leading block.
Launcher<AddProblem> add_launcher(const AddProblem& p, bool swaps) {
  if (!swaps) return std::make_unique<gemm::Persistent<Described<64, 128, 8>>>(p);
  if (p.tile_m == 16) return std::make_unique<gemm::SwapAb<Described<16, 64, 8>>>(p);
  if (p.tile_m == 32) return std::make_unique<gemm::SwapAb<Described<32, 64, 8>>>(p);
  return std::make_unique<gemm::SwapAb<Described<64, 64, 6>>>(p);
}

}  // namespace tilewright::lora::linear
