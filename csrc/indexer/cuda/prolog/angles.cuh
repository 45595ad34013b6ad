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
  __device__ AngleCopier(const EncodeParams& p, Tile tile)
      : p_(p), positions_{{p.rope, tile.first_token + row(0)}, {p.rope, tile.first_token + row(1)}} {}

  // TMA brings the rows of consecutive positions. Any others go four at a time, which is far slower.
  __device__ void start(SmemTile cos, SmemTile sin, Mbarrier& full) const {
    const int sources[] = {positions_[0].row(p_.rope), positions_[1].row(p_.rope)};
    const int first = __shfl_sync(kAllLanes, sources[0], 0);
    const bool follows = first >= 0 && sources[0] == first + row(0) && sources[1] == first + row(1);
    if (kIsInt8<T> || __all_sync(kAllLanes, follows)) {
      if (!elect_one()) return;
      asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(shared_address(&full)),
                   "r"(2 * p_.plan.rows * SmemTile::kRowBytes) : "memory");
      tma_load(cos, p_.cos, Coord3{0, first, 0}, full);
      tma_load(sin, p_.sin, Coord3{0, first, 0}, full);
      return;
    }
    const int vector = lane_index() % 8;
#pragma unroll 2
    for (int row = lane_index() / 8; row < round_up(p_.plan.rows, 4); row += 4) {
      const int source = __shfl_sync(kAllLanes, row < kWarpSize ? sources[0] : sources[1], row);
      if (!p_.rope.cos.is_wide && vector >= 4) continue;
      cp_async(cos.vector(row, vector), angles_of(p_.rope.cos, source) + 16 * vector);
      cp_async(sin.vector(row, vector), angles_of(p_.rope.sin, source) + 16 * vector);
    }
    cp_async_hold(full);
  }

 private:
  __device__ int row(int run) const { return min(run * kWarpSize + lane_index(), p_.plan.rows - 1); }

  const EncodeParams& p_;
  const Position<T> positions_[2];
};

}  // namespace tilewright::indexer
