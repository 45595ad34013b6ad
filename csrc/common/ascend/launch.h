// Defines `void name(Grid, const Params&)`, which runs `OnCube(params, core).run()` on the cube
// core of each block, and `OnVector(params, core).run()` on its vector cores.
#pragma once

#include "csrc/common/ascend/grid.h"
#include "csrc/common/ascend/target.h"

namespace tilewright::ascend {

struct Core {
  int block, blocks;
  int half;  // which of the block's vector cores this is
};

}  // namespace tilewright::ascend

#if defined(__CPU_SIM)

#define TILEWRIGHT_KERNEL(name, Params, OnCube, OnVector)                                      \
  void name(ascend::Grid grid, const Params& params) {                                         \
    ascend::simulator::run(                                                                    \
        #name, grid.blocks, [&](int block) { OnCube(params, {block, grid.blocks, 0}).run(); }, \
        [&](int block, int half) { OnVector(params, {block, grid.blocks, half}).run(); });     \
  }

#elif defined(__COSTMODEL)

#define TILEWRIGHT_KERNEL(name, Params, OnCube, OnVector) \
  void name(ascend::Grid, const Params& params) {         \
    OnCube(params, {}).run();                             \
    OnVector(params, {}).run();                           \
  }

#else  // Written from CANN's documentation. Never compiled, and never run.

#include <acl/acl.h>

#include <stdexcept>
#include <string>

namespace tilewright::ascend {

// Where the hardware keeps the flags that pass between cores.
inline Address signal_address() {
  void* address = nullptr;
  if (const aclError error = aclrtGetHardwareSyncAddr(&address)) {
    throw std::runtime_error("aclrtGetHardwareSyncAddr failed with " + std::to_string(error));
  }
  return reinterpret_cast<Address>(address);
}

}  // namespace tilewright::ascend

// bisheng compiles the file once for each kind of core, and once for the host.
#if defined(__DAV_CUBE__)
#define TILEWRIGHT_RUN_CORE(OnCube, OnVector) \
  OnCube(params, {static_cast<int>(get_block_idx()), blocks, 0}).run()
#elif defined(__DAV_VEC__)
#define TILEWRIGHT_RUN_CORE(OnCube, OnVector)                                               \
  set_mask_norm();                                                                          \
  set_vector_mask(-1, -1);                                                                  \
  OnVector(params,                                                                          \
           {static_cast<int>(get_block_idx()), blocks, static_cast<int>(get_subblockid())}) \
      .run()
#else
#define TILEWRIGHT_RUN_CORE(OnCube, OnVector)
#endif

#define TILEWRIGHT_KERNEL(name, Params, OnCube, OnVector)                                 \
  __global__ AICORE void name##_kernel(Params params, int32_t blocks, uint64_t signals) { \
    set_ffts_base_addr(signals);                                                          \
    set_atomic_none();                                                                    \
    TILEWRIGHT_RUN_CORE(OnCube, OnVector);                                                \
  }                                                                                       \
  void name(ascend::Grid grid, const Params& params) {                                    \
    const auto stream = reinterpret_cast<aclrtStream>(grid.stream);                       \
    name##_kernel<<<grid.blocks, nullptr, stream>>>(params, grid.blocks,                  \
                                                    ascend::signal_address());            \
  }

#endif
