// What a lane reads once for all its heads: the norm's weights, and its token's cosines and sines.
#pragma once

#include "csrc/qknorm_rope/cuda/share.cuh"

namespace tilewright::qknorm_rope {

__device__ __forceinline__ bool is_padding(const Indices& indices, int64_t index) {
  return static_cast<uint64_t>(index) >= indices.limit;
}

// A token's position, which drives every frequency.
class OnePosition {
 public:
  static constexpr bool kUniform = true;

  __device__ OnePosition(const Params& p, int token) : value_(read_index(p.positions, token)) {}

  __device__ bool operator==(const OnePosition& other) const { return value_ == other.value_; }
  __device__ bool padded(const Params& p) const { return is_padding(p.positions, value_); }
  __device__ uint32_t driving(const Params&, uint32_t) const { return value_; }

 private:
  int64_t value_;
};

// A token's three positions, each of which drives some frequencies.
class ThreePositions {
 public:
  static constexpr bool kUniform = false;

  __device__ ThreePositions(const Params& p, int token) {
#pragma unroll
    for (int row = 0; row < 3; ++row) rows_[row] = read_index(p.positions, token, row);
  }

  __device__ bool operator==(const ThreePositions& other) const {
    return rows_[0] == other.rows_[0] && rows_[1] == other.rows_[1] && rows_[2] == other.rows_[2];
  }

  __device__ bool padded(const Params& p) const {
    const int padded_rows = is_padding(p.positions, rows_[0]) |
                            is_padding(p.positions, rows_[1]) << 1 |
                            is_padding(p.positions, rows_[2]) << 2;
    return padded_rows & p.sections.deciding_rows;
  }

  __device__ uint32_t driving(const Params& p, uint32_t frequency) const {
    const uint32_t row = p.sections.rows[frequency / 16] >> (frequency % 16 * 2);
    const uint32_t first = rows_[0], second = rows_[1], third = rows_[2];
    return row & 2 ? third : row & 1 ? second : first;
  }

 private:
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
  if (!part.weight) return unrolled<kValues>([&](int i) { weights[i] = 1.0f; });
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

// The table is seldom in the L2. One row is enough, as the three positions of text are equal.
template <class Positions, class Share>
__device__ __forceinline__ void prefetch_angles(const Params& p, const Positions& positions,
                                                const Share& share) {
  if (positions.padded(p) || !share.rotated(0)) return;
  const int64_t at = positions.driving(p, 0) * p.table.strides[0] + share.column(0) * 2;
  prefetch_line(static_cast<const char*>(p.table.data) + at * (p.table.is_wide ? 4 : 2));
}

// Only the rotated pairs' angles are read.
template <class T, class Positions, class Share>
__device__ __forceinline__ void read_angles(Angles& angles, const Params& p,
                                            const Positions& positions, const Share& share) {
  const TensorView<>& table = p.table;
  const int half = p.rope_dim / 2;
  with_type<T>(table.data, table.is_wide, [&](auto* source) {
    if (Share::kVectorised && !share.rotated(0)) return;
    if constexpr (Share::kVectorised && Positions::kUniform) {
      source += positions.driving(p, 0) * table.strides[0];
#pragma unroll
      for (int pair = 0; pair < kPairs; pair += 4) {
        read_run<4>(angles.cos + pair, source + share.frequency(pair));
        read_run<4>(angles.sin + pair, source + share.frequency(pair) + half);
      }
    } else {
#pragma unroll
      for (int pair = 0; pair < kPairs; ++pair) {
        if (!Share::kVectorised && !share.rotated(pair)) continue;
        const int64_t stride = Share::kVectorised ? 1 : table.strides[1];
        const int frequency = share.frequency(pair);
        const auto* row = source + positions.driving(p, frequency) * table.strides[0];
        angles.cos[pair] = row[frequency * stride];
        angles.sin[pair] = row[(frequency + half) * stride];
      }
    }
  });
}

}  // namespace tilewright::qknorm_rope
