#include "csrc/gemm/cuda/grouped/launcher.cuh"

namespace tilewright::gemm::grouped {

template std::unique_ptr<LauncherOf<Problem>> make_launcher<Type::kBf16>(const Problem& p);

}  // namespace tilewright::gemm::grouped
