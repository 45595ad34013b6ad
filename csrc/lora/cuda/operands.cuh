// Where every LoRA kernel finds its adapter's weights and the caller's `hidden`.
#pragma once

#include "csrc/common/cuda/ptx/pdl.cuh"
#include "csrc/lora/cuda/intermediate.cuh"
#include "csrc/lora/cuda/plan.cuh"

namespace tilewright::lora {

__device__ __forceinline__ float4 operator+(float4 a, float4 b) {
  return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}

// For a block that may not have waited. A successor relies on this kernel ending after the one
// ahead.
__device__ __forceinline__ void outlast_predecessor() {
  if (blockIdx.x == 0) pdl_wait();
}

// Ranks go in groups, of which a lane's vector of B is a quarter. `rank` is the largest.
constexpr int rank_group(int rank) { return rank <= 16 ? 16 : 32; }

__device__ __forceinline__ int true_rank(const Params& p, int adapter, int slice) {
  if (!p.ranks || !p.rank) return p.rank;
  const volatile int* entry =
      p.ranks + slice * p.ranks_slice_stride + adapter * p.ranks_adapter_stride;
  return min(max(*entry, 0), p.rank);
}

// Zeros from value number `count` on. A vector of B that straddles the true rank may end in NaNs,
// which zeros in `hidden` would not cancel.
template <int kCount>
__device__ __forceinline__ void keep_first(Packed<kCount>& values, int count) {
#pragma unroll
  for (int pair = 0; pair < kCount / 2; ++pair)
    values.pairs[pair] &= count > 2 * pair + 1 ? ~0u : count > 2 * pair ? 0xffffu : 0u;
}

// An adapter's true rank in each slice, 16 bits apiece so that indexing needs no memory.
class Ranks {
 public:
  __device__ Ranks(const Params& p, int adapter) {
#pragma unroll
    for (int s = 0; s < kMaxSlices; ++s) {
      const int rank = s < p.slice_count ? true_rank(p, adapter, s) : 0;
      fields_ |= static_cast<uint64_t>(rank) << (16 * s);
    }
  }

  __device__ int operator[](int slice) const { return (fields_ >> (16 * slice)) & 0xffff; }

 private:
  uint64_t fields_ = 0;
};

__device__ __forceinline__ float scale_of(const Params& p, int adapter) {
  return p.scales ? __ldcg(p.scales + adapter * p.scales_stride) : p.scale;
}

__device__ __forceinline__ const uint16_t* a_row(const Params& p, int adapter, const Ranks& ranks,
                                                 int slice, int rank) {
  const Slice& s = p.slices[slice];
  const int row = s.packed_before * ranks[slice] + rank;
  return s.a + adapter * s.a_strides.outer + row * s.a_strides.row;
}

__device__ __forceinline__ const uint16_t* b_row(const Params& p, int adapter, int slice,
                                                 int column) {
  const Slice& s = p.slices[slice];
  return s.b + adapter * s.b_strides.outer + column * s.b_strides.row;
}

__device__ __forceinline__ int64_t hidden_offset(const Params& p, int token, int slice, int rank) {
  const Strides& strides = p.hidden_strides;
  return slice * strides.outer + token * strides.row + rank * strides.column;
}

template <class T>
__device__ __forceinline__ void write_hidden(const Params& p, int token, int slice, int rank,
                                             float value) {
  const int64_t offset = hidden_offset(p, token, slice, rank);
  if (p.hidden_is_fp32) {
    static_cast<float*>(p.hidden)[offset] = value;
  } else {
    static_cast<T*>(p.hidden)[offset] = value;
  }
}

// Ranks in a 16-byte vector of the intermediate.
template <class T>
constexpr int kRanksPerVector = 16 / sizeof(Intermediate<T>);

// Such a vector, from the first `count` ranks at `offset`. The rest are zeros.
template <class T>
__device__ __forceinline__ auto read_hidden(const Params& p, int64_t offset, int count) {
  const int64_t stride = p.hidden_strides.column;
  if constexpr (kExpandsInTf32<T>) {
    const auto read = [&](const auto* hidden) {
      float values[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) values[i] = i < count ? float(hidden[offset + i * stride]) : 0.0f;
      return to_intermediate<T>(values);
    };
    return p.hidden_is_fp32 ? read(static_cast<const float*>(p.hidden))
                            : read(static_cast<const T*>(p.hidden));
  } else {
    if (!p.hidden_is_fp32) {
      return load_strided<8>(static_cast<const uint16_t*>(p.hidden) + offset, stride, count);
    }
    const float* source = static_cast<const float*>(p.hidden) + offset;
    Packed<8> values;
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
      values.pairs[i / 2] = pack<T>(i < count ? source[i * stride] : 0.0f,
                                    i + 1 < count ? source[(i + 1) * stride] : 0.0f);
    }
    return values;
  }
}

}  // namespace tilewright::lora
