// The kernel of plain quantisation, for any length of group and any layout.
#include <algorithm>

#include "csrc/common/cuda/ptx/pdl.cuh"
#include "csrc/gemm/cuda/quantize.cuh"

namespace tilewright::gemm {
namespace {

template <class T, bool kIsShort, bool kInVectors>
__global__ void __launch_bounds__(kMaxThreads) quantize(const __grid_constant__ Quantization q) {
  using Held = Piece<T, kIsShort, kInVectors>;
  const int index =
      kIsShort ? blockIdx.x * kSmallTeamsInBlock + threadIdx.x / kSmallTeam : blockIdx.x;
  const int64_t row = index / q.groups_in_row, group = index % q.groups_in_row;
  const int last = kIsShort ? 0 : max(q.length - 1, 0) / Held::length() * Held::length();
  Held piece(q, row, group * q.length, index < q.groups ? q.length : 0);
  pdl_launch_dependents();
  pdl_wait();

  uint32_t largest = 0;
  for (int start = last; start >= 0; start -= Held::length()) {
    piece.load(start);
    largest = max(largest, piece.largest());
  }
  const float scale = Held::scale_of(largest, q.power_of_two);
  if (index < q.groups && Held::member() == 0) scale_at(q, row, group) = scale;
  for (int start = 0; start <= last; start += Held::length()) {
    if (start) piece.load(start);
    piece.encode(scale), piece.store(q, row);
  }
}

template <class T, bool kInVectors>
Kernel<Quantization> kernel_of(const Quantization& q) {
  if (q.length <= kShortGroup) {
    return {quantize<T, true, kInVectors>,
            {ceil_div(q.groups, kSmallTeamsInBlock), kSmallTeamsInBlock * kSmallTeam}};
  }
  const int warps = ceil_div(q.length, 8 * count_vectors(false, kInVectors) * kWarpSize);
  return {quantize<T, false, kInVectors>, {q.groups, std::min(warps * kWarpSize, kMaxThreads)}};
}

template <class T>
Kernel<Quantization> kernel_of(const Quantization& q) {
  return q.in_vectors ? kernel_of<T, true>(q) : kernel_of<T, false>(q);
}

}  // namespace

Kernel<Quantization> quantization_kernel(const Quantization& q, bool is_bf16) {
  return is_bf16 ? kernel_of<bf16>(q) : kernel_of<fp16>(q);
}

}  // namespace tilewright::gemm
