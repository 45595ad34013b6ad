#include <map>

#include "csrc/gemm/cuda/cubin.h"
#include "csrc/gemm/cuda/pinned_launcher.cuh"

namespace tilewright::gemm {
namespace {

Blueprint blueprint_of(const std::string& cubin) {
  Label label = {};
  const size_t tag = cubin.find(label.tag), start = tag - offsetof(Label, tag);
  const bool is_found = tag != cubin.npos;
  if (is_found) std::memcpy(&label, cubin.data() + start, sizeof(label));
  if (!is_found || label.params_bytes != sizeof(PinnedParams)) {
    throw Unavailable("its extension was built from other sources; reinstall tilewright");
  }
  return label.blueprint;
}

// A cubin stays loaded, as a CUDA graph may outlive its launcher.
cudaKernel_t kernel_of(const std::string& cubin) {
  static auto& loaded = *new std::map<std::string, cudaKernel_t>;
  auto& [image, kernel] = *loaded.try_emplace(cubin).first;
  if (kernel) return kernel;
  cudaLibrary_t library;
  check(cudaLibraryLoadData(&library, image.data(), nullptr, nullptr, 0, nullptr, nullptr, 0),
        "loading a cubin");
  check(cudaLibraryEnumerateKernels(&kernel, 1, library), "finding a cubin's kernel");
  return kernel;
}

}  // namespace

Launcher* launcher_of_cubin(const std::string& cubin, const Problem& problem) {
  using Design = Blueprinted<cudaKernel_t>;
  const Design design = {blueprint_of(cubin), kernel_of(cubin)};
  return new Scheduled<Design>(design.params(problem), design);
}

}  // namespace tilewright::gemm
