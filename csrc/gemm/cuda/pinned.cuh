// What the kernels that a `GemmConfig` can name have in common. NVRTC compiles no host code, so all
// take the same parameters, and a `Blueprint` of plain numbers tells one launcher all the rest.
//
// A design has `kBlueprint`, `kMinBlocks` for its launch bounds, and `run(params)`.
#pragma once

#include "csrc/common/cuda/gemm/tile_scheduler.cuh"
#include "csrc/common/cuda/gemm/wgmma_epilogue.cuh"

namespace tilewright::gemm {

// What one TMA copy brings of an operand: lines of `length` values, swizzled by their width.
struct Box {
  int lines, length;  // 0 without TMA
  bool is_k_major;
};

struct Blueprint {
  Footprint footprint;
  int threads, shared_bytes;
  int cluster_m = 1, cluster_n = 1;
  int places = 0;  // of a `TmaStoreBuffer`
  Box a = {}, b = {};
};

struct PinnedParams {
  CUtensorMap a, b;
  EpilogueParams epilogue;
  Problem problem;
  TileSchedule schedule;

  void retarget();
};

template <class Design>
__global__ void __launch_bounds__(Design::kBlueprint.threads, Design::kMinBlocks)
    pinned_kernel(const __grid_constant__ PinnedParams params) {
  Design::run(params);
}

// A cubin holds one of these, where the host finds it by its tag with no help from the device.
struct Label {
  Blueprint blueprint;
  char tag[16] = "blueprint here:";
  int params_bytes = sizeof(PinnedParams);
};

}  // namespace tilewright::gemm
