// The cosines or the sines of an M tile, as a consumer's thread needs them for its two rows.
#pragma once

#include "csrc/indexer/cuda/prolog/quantiser.cuh"
#include "csrc/indexer/cuda/prolog/roles.cuh"

namespace tilewright::indexer {

// From a table, where the two values of a pair share an angle. `place(is_sine, half, byte)` says
// where a row's byte lies, or gives null for zeros.
template <class T, bool kNeox>
class Angles {
 public:
  template <class Place>
  __device__ Angles(const Rope& rope, Place place) {
    rope.cos.is_wide ? load<float>(place) : load<bf16>(place);
  }

  // For the pair that `Head` has at this place.
  __device__ float2 of(bool is_sine, int half, int quad) const {
    const float* row = values_[is_sine][half];
    return kNeox ? float2{row[quad % 4 * 2], row[quad % 4 * 2 + 1]} : float2{row[quad], row[quad]};
  }

 private:
  static constexpr int kCount = kRope / 8, kRun = kNeox ? 2 : 1;

  template <class Angle, class Place>
  __device__ void load(Place place) {
    using Run = AngleRun<Angle, kRun>;
    unrolled<4 * kCount / kRun>([&](int i) {
      const int is_sine = i % 2, half = i / 2 % 2, run = i / 4;
      const Run own = place(Run{}, is_sine, half, run);
      unrolled<kRun>([&](int j) { values_[is_sine][half][kRun * run + j] = own[j]; });
    });
  }

  float values_[2][2][kCount];
};

// One for each value.
template <bool kNeox>
class Angles<int8_t, kNeox> {
 public:
  template <class Place>
  __device__ Angles(const Rope&, Place place) {
    unrolled<kRope / 2>([&](int i) {
      const int is_sine = i % 2, half = i / 2 % 2, quad = i / 4;
      pairs_[is_sine][half][quad] = place(uint32_t{}, is_sine, half, quad);
    });
  }

  __device__ float2 of(bool is_sine, int half, int quad) const {
    return unpack<bf16>(pairs_[is_sine][half][quad]);
  }

 private:
  uint32_t pairs_[2][2][kRope / 8];
};

// Straight from global memory, for a thread's two `rows` of the angles.
template <class T, bool kNeox>
__device__ __forceinline__ Angles<T, kNeox> load_angles(const Rope& rope, const int (&rows)[2]) {
  const char* starts[2][2] = {{angles_of(rope.cos, rows[0]), angles_of(rope.cos, rows[1])},
                              {angles_of(rope.sin, rows[0]), angles_of(rope.sin, rows[1])}};
  return {rope, [&](auto run, bool is_sine, int half, int index) {
            using Run = decltype(run);
            return (reinterpret_cast<const Run*>(starts[is_sine][half]) + lane_part())[4 * index];
          }};
}

template <class T, bool kNeox>
__device__ __forceinline__ Angles<T, kNeox> load_angles(const Rope& rope, SmemTile cos, SmemTile sin) {
  return {rope, [&](auto zeros, bool is_sine, int half, int index) {
            const int byte = (4 * index + lane_part()) * sizeof(zeros);
            const uint32_t at = (is_sine ? sin : cos).vector(m_tile_row(half), byte / 16) + byte % 16;
            return *static_cast<const decltype(zeros)*>(__cvta_shared_to_generic(at));
          }};
}

// The angles of an M tile, on their way into shared memory. For one whole warp.
template <class T>
class AngleCopier {
 public:
  __device__ AngleCopier(const Rope& rope, Tile tile) : rope_(rope) {
    unrolled<kRuns>([&](int run) {
      const int row = min(run * kWarpSize + lane_index(), tile.rows - 1);
      rows_[run] = Position<T>(rope, tile.first_token + row).row(rope);
    });
  }

  // Starts the copies of one M tile's `rows`. A position outside the tables gets zeros.
  __device__ void copy(int rows, SmemTile cos, SmemTile sin) const {
    const int vector = lane_index() % 8;
    const bool exists = kIsInt8<T> || rope_.cos.is_wide || vector < 4;
    unrolled<kRuns>([&](int run) {
      const int end = min(rows, (run + 1) * kWarpSize);
#pragma unroll 4
      for (int first = run * kWarpSize; first < end; first += 4) {
        const int row = first + lane_index() / 8;
        const int source = __shfl_sync(kAllLanes, rows_[run], row);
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
  int rows_[kRuns];
};

}  // namespace tilewright::indexer
