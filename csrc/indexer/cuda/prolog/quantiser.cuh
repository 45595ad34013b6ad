// The arithmetic that differs between the formats. `T` is the type of `q_norm`.
#pragma once

#include "csrc/common/cuda/ptx/ld_st.cuh"
#include "csrc/indexer/cuda/prolog/params.h"

namespace tilewright::indexer {

template <class T>
constexpr bool kIsInt8 = std::is_same_v<T, int8_t>;

// What the tensor cores add its products in.
template <class T>
using Sum = std::conditional_t<kIsInt8<T>, int, float>;

// Returns `make(T{})` for the type that `operands` names.
template <class Make>
auto for_operands(Operands operands, Make make) {
  if (operands == Operands::kInt8) return make(int8_t{});
  return operands == Operands::kE4m3 ? make(e4m3{}) : make(bf16{});
}

__device__ __forceinline__ void round_to_bf16(float* pair) {
  const float2 rounded = unpack<bf16>(pack<bf16>(pair[0], pair[1]));
  pair[0] = rounded.x, pair[1] = rounded.y;
}

// The larger magnitude. NaN is the largest.
__device__ __forceinline__ float larger(float one, float other) {
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(one) : "f"(fabsf(one)), "f"(fabsf(other)));
  return one;
}

// RoPE. In int8 all four are bf16, so their products are exact, and fusing one skips no rounding.
__device__ __forceinline__ float turn(float value, float partner, float cos, float sin) {
  return fmaf(value, cos, partner * sin);
}

// A head weight from its sum. In fp8 it is yet to be multiplied by its query's scale.
__device__ __forceinline__ float head_weight(const FinishParams& p, float sum) {
  return unpack<bf16>(pack<bf16>(sum, 0)).x * p.head_weight_factor;
}

// What turns a row into e4m3 codes, and its fp32 scale.
template <class T>
struct Quantiser {
  using Scale = float;

  float gain;
  Scale scale;

  __device__ Quantiser(const FinishParams& p, float peak) {
    constexpr float kLargestCode = 448, kLeastPeak = 1e-4f;
    scale = __fdiv_rn(larger(peak, kLeastPeak), kLargestCode);
    if (p.power_of_two && !isnan(scale)) {
      scale = __uint_as_float((__float_as_uint(scale) + 0x7fffff) & 0x7f800000);
    }
    gain = __frcp_rn(scale);
  }

  // Those of two pairs.
  __device__ static uint32_t codes(const float* low, const float* high, float gain) {
    const auto two = [&](const float* pair) -> uint32_t {
      return __nv_cvt_float2_to_fp8x2({pair[0] * gain, pair[1] * gain}, __NV_SATFINITE, __NV_E4M3);
    };
    return __byte_perm(two(low), two(high), 0x5410);
  }
};

// The same for int8 codes and an fp16 scale.
template <>
struct Quantiser<int8_t> {
  using Scale = uint16_t;

  float gain;
  Scale scale;

  __device__ Quantiser(const FinishParams&, float peak) {
    constexpr float kLargestCode = 127, kLargestScale = 65504;
    gain = __fdiv_rn(kLargestCode, peak);
    const float inverse = __frcp_rn(gain);
    scale = pack<fp16>(inverse > kLargestScale ? kLargestScale : inverse, 0);
    if (gain == INFINITY) gain = 0;
  }

  // A row that is not finite gets zeros.
  __device__ static uint32_t codes(const float* low, const float* high, float gain) {
    // Adding it rounds half to even and leaves the code in the low bits, faster than a conversion.
    constexpr float kRounder = 1.5f * (1 << 23);
    const auto one = [&](float x) { return __float_as_uint(__fmul_rn(x, gain) + kRounder); };
    const auto two = [&](const float* pair) {
      return __byte_perm(one(pair[0]), one(pair[1]), 0x40);
    };
    return gain > 0 ? __byte_perm(two(low), two(high), 0x5410) : 0;
  }
};


// A token's position. Nothing waits for it before `row` is called.
template <class T>
class Position {
 public:
  __device__ Position(const Rope& rope, int token) : low_(token) {
    if constexpr (kIsInt8<T>) return;
    const auto* words = static_cast<const uint32_t*>(rope.positions.data) +
                        (token * rope.positions.strides[0] << rope.positions.is_wide);
    low_ = __ldcg(words);
    if (rope.positions.is_wide) high_ = __ldcg(words + 1);
  }

  // Of the angles, or -1 if it is outside the tables.
  __device__ int row(const Rope& rope) const {
    return kIsInt8<T> || (high_ == 0 && low_ < rope.length) ? int(low_) : -1;
  }

 private:
  uint32_t low_, high_ = 0;
};

alignas(16) __device__ const char kNoAngles[kRope * sizeof(bf16)] = {};

// A row of the cosines or the sines, or zeros for -1.
__device__ __forceinline__ const char* angles_of(const TensorView<const char>& table, int row) {
  return row < 0 ? kNoAngles : table.data + row * table.strides[0];
}

// `kCount` angles of a row, from a multiple of that count on, as they lie in memory.
template <class Angle, int kCount>
struct alignas(sizeof(Angle) * kCount) AngleRun {
  Angle angles[kCount];

  __device__ float operator[](int i) const { return angles[i]; }
};

// A token's slot, or -1 if it is to store no key.
__device__ __forceinline__ int live_slot(const Cache& cache, int token, int angle_row) {
  const int64_t slot = read_index(cache.slots, token);
  return angle_row >= 0 && slot >= 0 && slot < cache.size ? slot : -1;
}

// A row of a `Quantised`: a token and a head, or a block and a place in its page.
struct Row {
  uint32_t major, minor;

  __device__ static Row of_slot(const Cache& cache, uint32_t slot) {
    return {slot / cache.page, slot % cache.page};
  }

  __device__ uint8_t* codes(const Quantised& rows) const {
    return rows.codes.data + offset(rows.codes);
  }

  template <class Scale>
  __device__ Scale& scale(const Quantised& rows) const {
    return static_cast<Scale*>(rows.scales.data)[offset(rows.scales)];
  }

  template <class View>
  __device__ int64_t offset(const View& view) const {
    return major * view.strides[0] + minor * view.strides[1];
  }
};

// Four neighbouring codes of a key, at any stride and alignment.
__device__ __forceinline__ void scatter_codes(const Cache& cache, uint8_t* row, int column,
                                              uint32_t four) {
#pragma unroll 1
  for (int i = 0; i < 4; ++i) row[(column + i) * cache.codes.strides[3]] = four >> 8 * i;
}

}  // namespace tilewright::indexer
