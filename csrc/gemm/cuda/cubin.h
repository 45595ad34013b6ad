// The launcher of a kernel that NVRTC compiled.
#pragma once

#include <string>

#include "csrc/common/cuda/gemm/launcher.h"

namespace tilewright::gemm {

// The caller owns it, and must hold the GIL.
Launcher* launcher_of_cubin(const std::string& cubin, const Problem& problem);

}  // namespace tilewright::gemm
