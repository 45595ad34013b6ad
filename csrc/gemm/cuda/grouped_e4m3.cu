#include "csrc/gemm/cuda/grouped/launcher.cuh"

namespace tilewright::gemm::grouped {

template std::unique_ptr<LauncherOf<Problem>> make_launcher<Type::kE4m3>(const Problem& p);

}  // namespace tilewright::gemm::grouped
