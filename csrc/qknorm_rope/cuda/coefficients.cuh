// What a lane reads once for all its heads: the norm's weights, and its token's cosines and sines.
#pragma once

#include "csrc/qknorm_rope/cuda/share.cuh"

namespace tilewright::qknorm_rope {

// The index of a token, as it lies in memory.
__device__ __forceinline__ int64_t read_index(const Indices& indices, int token, int row = 0) {
  const int64_t at = token * indices.stride + row * indices.row_stride;
  return indices.is_int64 ? __ldcg(static_cast<const int64_t*>(indices.data) + at)
                          : __ldcg(static_cast<const int*>(indices.data) + at);
}

__device__ __forceinline__ bool is_padding(const Indices& indices, int64_t index) {
  return static_cast<uint64_t>(index) >= indices.limit;
}

// A token's positions. With one row, all three are the same.
class Positions {
 public:
  __device__ Positions(const Params& p, int token) : p_(p) {
    rows_[0] = rows_[1] = rows_[2] = read_index(p.positions, token);
    if (p.sections.deciding_rows) {
      rows_[1] = read_index(p.positions, token, 1);
      rows_[2] = read_index(p.positions, token, 2);
    }
  }

  __device__ bool padded() const {
    const int padded_rows = is_padding(p_.positions, rows_[0]) |
                            is_padding(p_.positions, rows_[1]) << 1 |
                            is_padding(p_.positions, rows_[2]) << 2;
    return padded_rows & max(p_.sections.deciding_rows, 1);
  }

  __device__ uint32_t first() const { return rows_[0]; }

  __device__ uint32_t driving(uint32_t frequency) const {
    const uint32_t row = p_.sections.rows[frequency / 16] >> (frequency % 16 * 2);
    const uint32_t first = rows_[0], second = rows_[1], third = rows_[2];
    return row & 2 ? third : row & 1 ? second : first;
  }

 private:
  const Params& p_;
  int64_t rows_[3];
};

// Widens `kCount` values of an array of `Source` that start on a vector boundary.
template <int kCount, class Source>
__device__ __forceinline__ void read_run(float* values, const Source* source) {
  struct alignas(kCount * sizeof(Source) < 16 ? 8 : 16) Run {
    Source values[kCount];
  };
  const Run run = *reinterpret_cast<const Run*>(source);
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = run.values[i];
}

// Calls `read` with `data` as an array of its own type.
template <class T, class Read>
__device__ __forceinline__ void with_type(const void* data, bool is_fp32, Read read) {
  if (is_fp32) {
    read(static_cast<const float*>(data));
  } else {
    read(static_cast<const T*>(data));
  }
}

template <class T, class Share>
__device__ __forceinline__ void read_weights(Floats& weights, const Params& p, const Part& part,
                                             const Share& share) {
  with_type<T>(part.weight, part.weight_is_fp32, [&](auto* source) {
    if constexpr (Share::kVectorised) {
      read_run<8>(weights, source + share.column(0));
      read_run<8>(weights + 8, source + share.column(8));
    } else {
#pragma unroll
      for (int i = 0; i < kValues; ++i) {
        weights[i] = share.present(i) ? float{source[share.column(i) * part.weight_stride]} : 0.0f;
      }
    }
  });
#pragma unroll
  for (float& weight : weights) weight += p.weight_offset;
}

struct Angles {
  float cos[kPairs], sin[kPairs];
};

// Only the rotated pairs' angles are read.
template <class T, class Share>
__device__ __forceinline__ void read_angles(Angles& angles, const Params& p,
                                            const Positions& positions, const Share& share) {
  const Table& table = p.table;
  const int half = p.rope_dim / 2;
  with_type<T>(table.data, table.is_fp32, [&](auto* source) {
    if (Share::kVectorised && !share.rotated(0)) return;
    if (Share::kVectorised && !p.sections.deciding_rows) {
      source += positions.first() * table.row_stride;
#pragma unroll
      for (int pair = 0; pair < kPairs; pair += 4) {
        read_run<4>(angles.cos + pair, source + share.frequency(pair));
        read_run<4>(angles.sin + pair, source + share.frequency(pair) + half);
      }
    } else {
#pragma unroll
      for (int pair = 0; pair < kPairs; ++pair) {
        if (!Share::kVectorised && !share.rotated(pair)) continue;
        const int64_t stride = Share::kVectorised ? 1 : table.stride;
        const int frequency = share.frequency(pair);
        const auto* row = source + positions.driving(frequency) * table.row_stride;
        angles.cos[pair] = row[frequency * stride];
        angles.sin[pair] = row[(frequency + half) * stride];
      }
    }
  });
}

}  // namespace tilewright::qknorm_rope
