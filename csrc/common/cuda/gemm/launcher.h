// What a binding asks of a kernel. The GEMM's live in shared libraries apart from its extension,
// each behind a `MakeLauncher`.
#pragma once

#include "csrc/common/cuda/gemm/problem.h"

namespace tilewright::gemm {

// One kernel, ready for problems that differ only in their addresses, alpha and beta.
template <class P>
class LauncherOf {
 public:
  virtual ~LauncherOf() = default;
  virtual int64_t scratch_bytes() const { return 0; }
  virtual void launch(const P& problem, void* scratch, uintptr_t stream) const = 0;
};

using Launcher = LauncherOf<Problem>;
using MakeLauncher = Launcher* (*)(const Problem& problem);

}  // namespace tilewright::gemm

// Exports a `MakeLauncher` called `name`, for the `Launcher` class that follows it.
#define TILEWRIGHT_GEMM(name, ...)                                                    \
  extern "C" __attribute__((visibility("default"))) tilewright::gemm::Launcher* name( \
      const tilewright::gemm::Problem& problem) {                                     \
    using namespace tilewright::gemm;                                                 \
    return new __VA_ARGS__(problem);                                                  \
  }
