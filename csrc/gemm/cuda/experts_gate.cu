// The gated activation in 16 bits. A thread takes 8 results at a time.
#include "csrc/common/cuda/ptx/pdl.cuh"
#include "csrc/gemm/cuda/experts/gate.cuh"

namespace tilewright::gemm {
namespace {

constexpr int kThreads = 256;

template <class T>
__global__ void __launch_bounds__(kThreads) activate(const __grid_constant__ Gating p) {
  pdl_launch_dependents();
  pdl_wait();
  const uint32_t vectors = count_live(p.live_rows, p.rows) * p.vectors_in_row;
#pragma unroll 1
  for (uint32_t i = blockIdx.x * kThreads + threadIdx.x; i < vectors; i += gridDim.x * kThreads) {
    const int64_t row = i / p.vectors_in_row, column = i % p.vectors_in_row * 8;
    const uint16_t* source = p.x.data + row * p.x.strides[0] + column;
    const Packed<8> gates = load_vector<8>(source);
    const Packed<8> values = load_vector<8>(source + int64_t{8} * p.vectors_in_row);
    store_vector(p.out.data + row * p.out.strides[0] + column, gated<T>(p.gate, gates, values));
  }
}

}  // namespace

Kernel<Gating> gating_kernel(const Gating& p, bool is_bf16) {
  return {is_bf16 ? activate<bf16> : activate<fp16>,
          {looping_blocks(ceil_div(p.rows * p.vectors_in_row, kThreads)), kThreads}};
}

}  // namespace tilewright::gemm
