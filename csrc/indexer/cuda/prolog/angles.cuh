// The cosines or the sines of an M tile, as a consumer's thread needs them for its two rows.
#pragma once

#include "csrc/indexer/cuda/prolog/quantiser.cuh"
#include "csrc/indexer/cuda/prolog/roles.cuh"

namespace tilewright::indexer {

// From a table, where the two values of a pair share an angle.
template <class T, bool kNeox>
class Angles {
 public:
  // From the rows that an `AngleCopier` has brought.
  __device__ void load(SmemTile m_tile, bool is_wide) {
    const auto at = [&](int half, int byte) {
      return __cvta_shared_to_generic(m_tile.vector(m_tile_row(half), byte / 16) + byte % 16);
    };
    unrolled<2>([&](int half) {
      if (is_wide) {
        fill(half, [&](int index) { return *static_cast<const float*>(at(half, 4 * index)); });
      } else {
        fill(half, [&](int index) {
          return unpack<bf16>(*static_cast<const uint16_t*>(at(half, 2 * index))).x;
        });
      }
    });
  }

  // One of the rows, from global memory.
  __device__ void load(int half, const TensorView<const char>& angles, int row) {
    fill(half, [&](int index) { return read_angle(angles, row, index); });
  }

  // For the pair that `Head` has at this place.
  __device__ float2 of(int half, int quad) const {
    const float* row = values_[half];
    return kNeox ? float2{row[quad % 4 * 2], row[quad % 4 * 2 + 1]} : float2{row[quad], row[quad]};
  }

 private:
  static constexpr int kCount = kRope / 8;

  template <class Read>
  __device__ void fill(int half, Read read) {
    unrolled<kCount>([&](int i) {
      values_[half][i] = read(kNeox ? i / 2 * 8 + 2 * lane_part() + i % 2 : 4 * i + lane_part());
    });
  }

  float values_[2][kCount];
};

// One for each value.
template <bool kNeox>
class Angles<int8_t, kNeox> {
 public:
  __device__ void load(SmemTile m_tile, bool) {
    const int row = warp_index() % kConsumerWarps * 16 + lane_index() % 16;
    unrolled<kRope / 16>(
        [&](int b) { blocks_[b] = ldmatrix(m_tile.vector(row, 2 * b + lane_index() / 16)); });
  }

  __device__ void load(int half, const TensorView<const char>& angles, int row) {
    const auto* pairs = reinterpret_cast<const uint32_t*>(angles.data + row * angles.strides[0]);
    unrolled<kRope / 8>([&](int quad) {
      blocks_[quad / 2].pairs[quad % 2 * 2 + half] = pairs[4 * quad + lane_part()];
    });
  }

  __device__ float2 of(int half, int quad) const {
    return unpack<bf16>(blocks_[quad / 2].pairs[quad % 2 * 2 + half]);
  }

 private:
  Fragment blocks_[kRope / 16];
};

// The angles of up to two M tiles, on their way into shared memory. For one whole warp.
template <class T>
class AngleCopier {
 public:
  __device__ AngleCopier(const Rope& rope, Tile first, Tile second, int m_tiles) : rope_(rope) {
    unrolled<2 * kRuns>([&](int run) {
      const Tile tile = run < kRuns ? first : second;
      const int row = min(run % kRuns * kWarpSize + lane_index(), tile.rows - 1);
      rows_[run] = run / kRuns < m_tiles ? angle_row<T>(rope, tile.first_token + row) : -1;
    });
  }

  // Starts the copies of one M tile's `rows`. A position outside the tables gets zeros.
  __device__ void copy(int m_tile, int rows, SmemTile cos, SmemTile sin) const {
    const int vector = lane_index() % 8;
    const bool exists = kIsInt8<T> || rope_.cos.is_wide || vector < 4;
    unrolled<kRuns>([&](int run) {
      const int end = min(rows, (run + 1) * kWarpSize);
#pragma unroll 2
      for (int first = run * kWarpSize; first < end; first += 4) {
        const int row = first + lane_index() / 8;
        const int source = __shfl_sync(kAllLanes, rows_[m_tile * kRuns + run], row);
        const auto copy_row = [&](SmemTile target, const TensorView<const char>& angles) {
          const char* start = angles.data + max(source, 0) * angles.strides[0];
          cp_async(target.vector(row, vector), start + 16 * vector, source < 0 ? 0 : 16);
        };
        if (exists) copy_row(cos, rope_.cos), copy_row(sin, rope_.sin);
      }
    });
  }

 private:
  static constexpr int kRuns = kMTileRows / kWarpSize;

  const Rope& rope_;
  int rows_[2 * kRuns];
};

}  // namespace tilewright::indexer
