// What a design of pinned.cuh compiles to: under nvcc a launcher, and under NVRTC a cubin from
// which cubin.cu makes the same launcher.
#pragma once

#include "csrc/gemm/cuda/pinned.cuh"

#ifdef __CUDACC_RTC__

namespace tilewright::gemm {
template <class Design>
using Pinned = Design;
}

#define TILEWRIGHT_GEMM(name, ...)                                                           \
  namespace tilewright::gemm {                                                               \
  template __global__ void pinned_kernel<__VA_ARGS__>(const __grid_constant__ PinnedParams); \
  __device__ Label name = {__VA_ARGS__::kBlueprint};                                         \
  }

#else

#include "csrc/common/cuda/gemm/scheduled.cuh"

namespace tilewright::gemm {

inline void PinnedParams::retarget() {
  tilewright::retarget(a, problem.a.data), tilewright::retarget(b, problem.b.data);
  epilogue.retarget(problem);
}

// A design, as `Scheduled` wants it. `Entry` is the kernel's function, or the handle of a loaded
// one.
template <class Entry>
struct Blueprinted {
  using Params = PinnedParams;

  Blueprint blueprint;
  Entry entry;

  Params params(const Problem& p) const {
    const int tile_columns = blueprint.footprint.n / blueprint.cluster_n;
    return {map(p, p.a, p.m, blueprint.a),
            map(p, p.b, p.n, blueprint.b),
            {p, tile_columns, blueprint.places},
            p,
            {}};
  }

  Footprint footprint(const Params&) const { return blueprint.footprint; }

  Kernel<Params> kernel(const Params&, int workers) const {
    const Blueprint& b = blueprint;
    return {entry,
            {int64_t{workers} * b.cluster_m, b.threads, b.shared_bytes, b.cluster_m, b.cluster_n}};
  }

  static CUtensorMap map(const Problem& p, const Matrix& matrix, int rows, Box box) {
    if (!box.lines) return {};
    const int bytes = bytes_of(matrix.type), width = box.length * bytes;
    const auto swizzle = width == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                         : width == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                         : width == 32 ? CU_TENSOR_MAP_SWIZZLE_32B
                                       : CU_TENSOR_MAP_SWIZZLE_NONE;
    const bool by_rows = box.is_k_major;
    return map_tensor<3>(
        bytes, {matrix.batch_stride ? p.batches : 1, by_rows ? rows : p.k, by_rows ? p.k : rows},
        {matrix.batch_stride, by_rows ? matrix.row_stride : matrix.column_stride, 1},
        {1, uint32_t(box.lines), uint32_t(box.length)}, CU_TENSOR_MAP_L2_PROMOTION_L2_128B, swizzle,
        matrix.type == Type::kF32);
  }
};

template <class Design>
struct Pinned : Scheduled<Blueprinted<Kernel<PinnedParams>::Function> > {
  explicit Pinned(const Problem& p) : Pinned(p, {Design::kBlueprint, pinned_kernel<Design>}) {}

 private:
  Pinned(const Problem& p, const Blueprinted<Kernel<PinnedParams>::Function>& design)
      : Scheduled(design.params(p), design) {}
};

}  // namespace tilewright::gemm

#endif
