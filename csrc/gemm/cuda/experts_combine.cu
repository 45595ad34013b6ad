// Adds up a token's parts, in the order of its choices. A thread takes 8 columns.
#include "csrc/common/cuda/ptx/ld_st.cuh"
#include "csrc/common/cuda/ptx/pdl.cuh"
#include "csrc/common/cuda/warp.cuh"
#include "csrc/gemm/cuda/experts/routing.h"

namespace tilewright::gemm {
namespace {

constexpr int kThreads = 128, kBlockColumns = 8 * kThreads;
constexpr int kAtOnce = 10;  // parts that are on their way together, which is all in most models

// Without a bound on its blocks, the compiler would save registers by loading part after part.
template <class T>
__global__ void __launch_bounds__(kThreads, 6) combine(const __grid_constant__ Combination p) {
  const uint32_t across = ceil_div(p.columns, kBlockColumns);
  const int token = blockIdx.x / across;
  const int column = blockIdx.x % across * kBlockColumns + 8 * threadIdx.x;
  const bool is_inside = column < p.columns;
  pdl_launch_dependents();
  pdl_wait();

  float2 sums[4] = {};
#pragma unroll 1
  for (int first = 0; first < p.top_k; first += kAtOnce) {
    const int choice = min(first + lane_index(), p.top_k - 1);  // each lane looks one up
    const uint64_t place = read_index(p.places, token, choice);
    const float* weight = p.weights.data + token * p.weights.strides[0];
    const float own_weight = p.weights.data ? __ldcg(weight + choice * p.weights.strides[1]) : 1;
    const int own_row = choice == first + lane_index() && place < p.rows ? int(place) : -1;

    Packed<8> parts[kAtOnce];
    unrolled<kAtOnce>([&](int i) {
      const int row = __shfl_sync(kAllLanes, own_row, i);
      parts[i] =
          load_vector<8>(p.parts.data + row * p.parts.strides[0] + column, is_inside && row >= 0);
    });
    unrolled<kAtOnce>([&](int i) {
      const float factor = __shfl_sync(kAllLanes, own_row < 0 ? 0 : own_weight, i);
      unrolled<4>([&](int j) {
        const float2 part = unpack<T>(parts[i].pairs[j]);
        sums[j] = {fmaf(factor, part.x, sums[j].x), fmaf(factor, part.y, sums[j].y)};
      });
    });
  }
  Packed<8> result;
  unrolled<4>([&](int j) { result.pairs[j] = pack<T>(sums[j].x, sums[j].y); });
  store_vector(p.out.data + token * p.out.strides[0] + column, result, is_inside);
}

}  // namespace

Kernel<Combination> combination_kernel(const Combination& p, bool is_bf16) {
  return {is_bf16 ? combine<bf16> : combine<fp16>,
          {int64_t{p.tokens} * ceil_div(p.columns, kBlockColumns), kThreads}};
}

}  // namespace tilewright::gemm
