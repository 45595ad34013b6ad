// RMS norm, with the add of a residual. A block takes a row, and its threads take the row's vectors
// of 8 values in turn. The width alone sets their number, and so the order of the sum.
#include <algorithm>

#include "csrc/common/cuda/ptx/ld_st.cuh"
#include "csrc/common/cuda/ptx/pdl.cuh"
#include "csrc/common/cuda/warp.cuh"
#include "csrc/qknorm_rope/cuda/rms_norm.h"

namespace tilewright::qknorm_rope {
namespace {

constexpr int kMaxThreads = 1024;
constexpr int kHeld = 2;  // vectors that a thread keeps in registers; it reads any others twice
constexpr int kEarlyRows = 256;  // about as many as can start before the kernel ahead has ended

// Past its end, it gives zeros and takes nothing. So does a row of no tensor.
template <bool kVectorised, Reuse kReuse = Reuse::kNone>
struct Row {
  uint16_t* first;
  int64_t stride;
  int width;

  __device__ static Row of(const TensorView<uint16_t>& matrix, int width) {
    return {matrix.data + blockIdx.x * matrix.strides[0], matrix.strides[1],
            matrix.data ? width : 0};
  }

  __device__ void prefetch(int column) const {
    if (kVectorised && column < width) prefetch_line(first + column);
  }

  __device__ Packed<8> load(int column) const {
    if (kVectorised) return load_vector<8, kReuse>(first + column, column < width);
    return load_strided<8>(first + column * stride, stride, width - column);
  }

  __device__ void store(int column, const Packed<8>& values) const {
    if (kVectorised) return store_vector(first + column, values, column < width);
    store_strided(first + column * stride, stride, width - column, values);
  }
};

template <class T>
__device__ __forceinline__ Packed<8> add(Packed<8> values, const Packed<8>& others) {
  unrolled<4>([&](int i) {
    if constexpr (std::is_same_v<T, bf16>) {
      asm("add.rn.bf16x2 %0, %0, %1;" : "+r"(values.pairs[i]) : "r"(others.pairs[i]));
    } else {
      asm("add.rn.f16x2 %0, %0, %1;" : "+r"(values.pairs[i]) : "r"(others.pairs[i]));
    }
  });
  return values;
}

template <class T>
__device__ __forceinline__ Packed<8> normalise(Packed<8> values, float scale,
                                               const Packed<8>& weights, float offset) {
  unrolled<4>([&](int i) {
    const float2 x = unpack<T>(values.pairs[i]), w = unpack<T>(weights.pairs[i]);
    values.pairs[i] = pack<T>(x.x * scale * (w.x + offset), x.y * scale * (w.y + offset));
  });
  return values;
}

__device__ __forceinline__ float block_sum(float value) {
  __shared__ float of_warp[kMaxThreads / kWarpSize];
  value = sum_of_lanes(value);
  if (lane_index() == 0) of_warp[warp_index()] = value;
  __syncthreads();
  float sum = 0.0f;
#pragma unroll 4
  for (int warp = 0; warp < blockDim.x / kWarpSize; ++warp) sum += of_warp[warp];
  return sum;
}

template <class T, bool kVectorised>
__global__ void __launch_bounds__(kMaxThreads) rms_norm(const __grid_constant__ NormParams p) {
  pdl_launch_dependents();
  using Tokens = Row<kVectorised>;
  const Tokens x = Tokens::of(p.x, p.width), out = Tokens::of(p.out, p.width);
  const Tokens residual = Tokens::of(p.residual, p.width);
  const Row<kVectorised, Reuse::kByBlock> weight = {p.weight.data, p.weight.strides[0], p.width};
  const auto column = [](int turn) -> int { return 8 * (turn * blockDim.x + threadIdx.x); };

  // A layer's weights have passed through the L2 since these were last used.
  if (blockIdx.x < kEarlyRows) {
    unrolled<kHeld>([&](int i) { weight.prefetch(column(i)), residual.prefetch(column(i)); });
  }
  pdl_wait();

  Packed<8> held[kHeld], residuals[kHeld], weights[kHeld];
  unrolled<kHeld>([&](int i) {
    held[i] = x.load(column(i)), residuals[i] = residual.load(column(i));
    weights[i] = weight.load(column(i));
  });

  float even = 0.0f, odd = 0.0f;
  const auto accumulate = [&](int turn, Packed<8> values, const Packed<8>& others) {
    if (p.residual.data) residual.store(column(turn), values = add<T>(values, others));
    add_squares<T>(even, odd, values);
    return values;
  };
  unrolled<kHeld>([&](int i) { held[i] = accumulate(i, held[i], residuals[i]); });
#pragma unroll 1
  for (int i = kHeld; column(i) < p.width; ++i)
    accumulate(i, x.load(column(i)), residual.load(column(i)));

  const float scale = rsqrtf(fmaf(block_sum(even + odd), p.inverse_width, p.eps));
  const auto finish = [&](int turn, const Packed<8>& values, const Packed<8>& weights) {
    out.store(column(turn), normalise<T>(values, scale, weights, p.weight_offset));
  };
  unrolled<kHeld>([&](int i) { finish(i, held[i], weights[i]); });
#pragma unroll 1
  for (int i = kHeld; column(i) < p.width; ++i)
    finish(i, (p.residual.data ? residual : x).load(column(i)), weight.load(column(i)));
}

}  // namespace

Kernel<NormParams> rms_norm_kernel(int64_t rows, int width, bool is_bf16, bool vectorised) {
  const int threads = std::min(round_up(ceil_div(width, 8 * kHeld), kWarpSize), kMaxThreads);
  const auto on_vectors = is_bf16 ? rms_norm<bf16, true> : rms_norm<fp16, true>;
  const auto on_values = is_bf16 ? rms_norm<bf16, false> : rms_norm<fp16, false>;
  return {vectorised ? on_vectors : on_values, {rows, threads}};
}

}  // namespace tilewright::qknorm_rope
