// A team of threads takes a group: part of a warp a short one, and a block of the right size a long
// one. It holds a piece of the group in registers, and so reads all but the first piece twice.
#include <algorithm>
#include <cfloat>

#include "csrc/common/cuda/ptx/ld_st.cuh"
#include "csrc/common/cuda/ptx/pdl.cuh"
#include "csrc/common/cuda/warp.cuh"
#include "csrc/gemm/cuda/experts/gate.cuh"
#include "csrc/gemm/cuda/quantize.h"

namespace tilewright::gemm {
namespace {

constexpr int kShortGroup = 128, kSmallTeam = 8, kSmallTeamsInBlock = 32;
constexpr int kMaxThreads = 1024;

// Those that a thread holds, of 8 values each. Strided ones take more registers.
constexpr int count_vectors(bool is_short, bool in_vectors) {
  return is_short ? kShortGroup / kSmallTeam / 8 : in_vectors ? 4 : 1;
}

// `x / scale`, rounded as a division would. The product alone would give some values another code.
__device__ __forceinline__ float divided(float x, float scale, float reciprocal) {
  const float near = x * reciprocal;
  return fmaf(-fmaf(near, scale, -x), reciprocal, near);
}

__device__ __forceinline__ float scale_for(float largest, bool power_of_two) {
  const float exact = largest / 448, scale = exact < FLT_MIN ? FLT_MIN : exact;
  if (!power_of_two || isnan(scale)) return scale;
  return __uint_as_float((__float_as_uint(scale) + 0x7fffff) & 0x7f800000);
}

template <bool kIsShort>
__device__ __forceinline__ uint32_t largest_in_team(uint32_t value) {
  if constexpr (!kIsShort) {
    __shared__ uint32_t of_warps[kMaxThreads / kWarpSize];
    value = __reduce_max_sync(kAllLanes, value);
    if (lane_index() == 0) of_warps[warp_index()] = value;
    __syncthreads();
    return __reduce_max_sync(kAllLanes,
                             lane_index() * kWarpSize < blockDim.x ? of_warps[lane_index()] : 0);
  } else {
#pragma unroll
    for (int distance = 1; distance < kSmallTeam; distance *= 2)
      value = max(value, __shfl_xor_sync(kAllLanes, value, distance));
    return value;
  }
}

// A thread's part of a piece.
template <class T, bool kIsShort, bool kInVectors>
class Piece {
  static constexpr int kVectors = count_vectors(kIsShort, kInVectors);

 public:
  __device__ static int team() { return kIsShort ? kSmallTeam : blockDim.x; }
  __device__ static int member() { return kIsShort ? threadIdx.x % kSmallTeam : threadIdx.x; }
  __device__ static int length() { return 8 * team() * kVectors; }

  __device__ Piece(const Quantization& q, int64_t row, int64_t column, int length)
      : source_step_(kInVectors ? 1 : q.x.strides[1]),
        target_step_(kInVectors ? 1 : q.codes.strides[1]),
        source_(q.x.data + row * q.x.strides[0] + column * source_step_),
        target_(q.codes.data + column * target_step_),
        length_(length) {}

  __device__ __forceinline__ void load(int start) {
    start_ = start + member() * 8;
    unrolled<kVectors>([&](int i) {
      const uint16_t* source = source_ + place(i) * source_step_;
      vectors_[i] = kInVectors ? load_vector<8>(source, place(i) < length_)
                               : load_strided<8>(source, source_step_, length_ - place(i));
    });
  }

  // The bits of the largest magnitude. As integers they keep their order, and NaN is the largest.
  __device__ __forceinline__ uint32_t largest() const {
    uint32_t two = 0;
    unrolled<4 * kVectors>(
        [&](int i) { two = __vmaxu2(two, vectors_[i / 4].pairs[i % 4] & 0x7fff7fff); });
    return max(two & 0xffff, two >> 16);
  }

  // Its values are gates, and become their products with those of `values`.
  __device__ __forceinline__ void apply(Gate gate, const Piece& values) {
    unrolled<kVectors>(
        [&](int i) { vectors_[i] = gated<T>(gate, vectors_[i], values.vectors_[i]); });
  }

  __device__ __forceinline__ void encode(float scale) {
    const float reciprocal = 1 / scale;
    unrolled<kVectors>([&](int i) {
      codes_[i] = {};
      unrolled<4>([&](int j) {
        const float2 x = unpack<T>(vectors_[i].pairs[j]);
        const float2 ratio = {divided(x.x, scale, reciprocal), divided(x.y, scale, reciprocal)};
        const uint32_t two = __nv_cvt_float2_to_fp8x2(ratio, __NV_SATFINITE, __NV_E4M3);
        codes_[i].pairs[j / 2] |= two << j % 2 * 16;
      });
    });
  }

  __device__ __forceinline__ void store(const Quantization& q, int64_t row) const {
    unrolled<kVectors>([&](int i) {
      const Packed<4>& codes = codes_[i];
      uint8_t* target = target_ + row * q.codes.strides[0] + place(i) * target_step_;
      if (kInVectors) return store_vector(target, codes, place(i) < length_);
      unrolled<8>([&](int j) {
        if (place(i) + j < length_) target[j * target_step_] = codes.pairs[j / 4] >> j % 4 * 8;
      });
    });
  }

 private:
  __device__ int place(int vector) const { return start_ + 8 * team() * vector; }

  const int64_t source_step_, target_step_;
  const uint16_t* const source_;
  uint8_t* const target_;
  const int length_;
  int start_;
  Packed<8> vectors_[kVectors];
  Packed<4> codes_[kVectors];
};

__device__ __forceinline__ float& scale_at(const Quantization& q, int64_t row, int64_t group) {
  return q.scales.data[row * q.scales.strides[0] + group * q.scales.strides[1]];
}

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
  const float scale = scale_for(unpack<T>(largest_in_team<kIsShort>(largest)).x, q.power_of_two);
  if (index < q.groups && Held::member() == 0) scale_at(q, row, group) = scale;
  for (int start = 0; start <= last; start += Held::length()) {
    if (start) piece.load(start);
    piece.encode(scale), piece.store(q, row);
  }
}

// The row of `codes` for one of a row's copies, or -1.
__device__ __forceinline__ int target_of(const Quantization& q, int row, int copy) {
  if (!q.scatter.data) return copy ? -1 : row;
  const uint64_t target = copy < q.copies ? read_index(q.scatter, row, copy) : -1;
  return target < q.code_rows ? int(target) : -1;
}

// Each member of a team looks up one of the row's copies, and writes that one's scale.
template <class T>
__global__ void __launch_bounds__(kSmallTeamsInBlock* kSmallTeam)
    quantize_for_experts(const __grid_constant__ Quantization q) {
  using Held = Piece<T, true, true>;
  pdl_launch_dependents();
  pdl_wait();
  const uint32_t groups = count_live(q.live_rows, q.rows) * q.groups_in_row;
#pragma unroll 1
  for (uint32_t first = blockIdx.x * kSmallTeamsInBlock; first < groups;
       first += gridDim.x * kSmallTeamsInBlock) {
    const uint32_t index = first + threadIdx.x / kSmallTeam;
    const int64_t row = index / q.groups_in_row, group = index % q.groups_in_row;
    const int length = index < groups ? kShortGroup : 0;
    Held piece(q, row, group * kShortGroup, length);
    piece.load(0);
    int own = length ? target_of(q, row, Held::member()) : -1;
    if (q.gate != Gate::kNone) {
      Held values(q, row, (group + q.groups_in_row) * kShortGroup, length);
      values.load(0), piece.apply(q.gate, values);
    }
    const uint32_t largest = largest_in_team<true>(piece.largest());
    const float scale = scale_for(unpack<T>(largest).x, q.power_of_two);
    piece.encode(scale);
    if (!q.scatter.data) {
      if (own >= 0) scale_at(q, row, group) = scale;
      piece.store(q, row);
      continue;
    }
    for (int copy = 0; copy < q.copies; copy += kSmallTeam) {
      if (copy && length) own = target_of(q, row, copy + Held::member());
      if (own >= 0) scale_at(q, own, group) = scale;
      unrolled<kSmallTeam>([&](int member) {
        const int target = __shfl_sync(kAllLanes, own, member, kSmallTeam);
        if (target >= 0) piece.store(q, target);
      });
    }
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

Kernel<Quantization> experts_quantization_kernel(const Quantization& q, bool is_bf16) {
  return {
      is_bf16 ? quantize_for_experts<bf16> : quantize_for_experts<fp16>,
      {looping_blocks(ceil_div(q.groups, kSmallTeamsInBlock)), kSmallTeamsInBlock * kSmallTeam}};
}

}  // namespace tilewright::gemm
