// The cosines and the sines of an M tile, as a consumer's thread needs them for its two rows.
#pragma once

#include "csrc/indexer/cuda/prolog/roles.cuh"
#include "csrc/indexer/cuda/prolog/rope.cuh"

namespace tilewright::indexer {

// From a table, where the two values of a pair share an angle. `read(run, is_sine, half, i)` gives
// this lane's `i`-th run of a row, of which the four lanes have one each in turn.
template <class T, bool kNeox>
class Angles {
 public:
  template <class Read>
  __device__ Angles(const Rope& rope, Read read) {
    rope.cos.is_wide ? load<float>(read) : load<bf16>(read);
  }

  // For the pair that `Head` has at this place.
  __device__ float2 of(bool is_sine, int half, int quad) const {
    const float* row = values_[is_sine][half];
    return kNeox ? float2{row[quad % 4 * 2], row[quad % 4 * 2 + 1]} : float2{row[quad], row[quad]};
  }

 private:
  static constexpr int kCount = kRope / 8, kRun = kNeox ? 2 : 1;

  template <class Angle, class Read>
  __device__ void load(Read read) {
    using Run = AngleRun<Angle, kRun>;
    unrolled<4 * kCount / kRun>([&](int i) {
      const int is_sine = i % 2, half = i / 2 % 2, run = i / 4;
      const Run own = read(Run{}, is_sine, half, run);
      unrolled<kRun>([&](int j) { values_[is_sine][half][kRun * run + j] = own[j]; });
    });
  }

  float values_[2][2][kCount];
};

// One for each value.
template <bool kNeox>
class Angles<int8_t, kNeox> {
 public:
  template <class Read>
  __device__ Angles(const Rope&, Read read) {
    unrolled<kRope / 2>([&](int i) {
      const int is_sine = i % 2, half = i / 2 % 2, quad = i / 4;
      pairs_[is_sine][half][quad] = read(uint32_t{}, is_sine, half, quad);
    });
  }

  __device__ float2 of(bool is_sine, int half, int quad) const {
    return unpack<bf16>(pairs_[is_sine][half][quad]);
  }

 private:
  uint32_t pairs_[2][2][kRope / 8];
};

// From global memory, for a thread's two `rows` of the angles.
template <class T, bool kNeox>
__device__ __forceinline__ Angles<T, kNeox> load_angles(const Rope& rope, const int (&rows)[2]) {
  const char* starts[2][2] = {{angles_of(rope.cos, rows[0]), angles_of(rope.cos, rows[1])},
                              {angles_of(rope.sin, rows[0]), angles_of(rope.sin, rows[1])}};
  const auto read = [&](auto run, bool is_sine, int half, int i) {
    return (reinterpret_cast<const decltype(run)*>(starts[is_sine][half]) + lane_part())[4 * i];
  };
  return {rope, read};
}

// From what an `AngleCopier` has brought. Rows past the tokens repeat the last.
template <class T, bool kNeox>
__device__ __forceinline__ Angles<T, kNeox> load_angles(const EncodeParams& p, SmemTile cos,
                                                        SmemTile sin) {
  const int upper = unhoisted(m_tile_row(0));
  const auto read = [&](auto run, bool is_sine, int half, int i) {
    const int row = min(upper + 8 * half, p.plan.rows - 1);
    const uint32_t byte = (4 * i + lane_part()) * sizeof(run);
    const uint32_t address = (is_sine ? sin : cos).vector(row, byte / 16) + byte % 16;
    return *static_cast<const decltype(run)*>(__cvta_shared_to_generic(address));
  };
  return {p.rope, read};
}

// The angles of an M tile, on their way into shared memory. For one whole warp.
template <class T>
class AngleCopier {
 public:
  __device__ AngleCopier(const EncodeParams& p, Tile tile)
      : p_(p),
        positions_{{p.rope, tile.first_token + row(0)}, {p.rope, tile.first_token + row(1)}} {}

  // TMA brings the rows of consecutive positions. Others go four at a time, far more slowly.
  __device__ void start(SmemTile cos, SmemTile sin, Mbarrier& full) const {
    const int sources[] = {positions_[0].row(p_.rope), positions_[1].row(p_.rope)};
    const int first = __shfl_sync(kAllLanes, sources[0], 0);
    const bool follows = first >= 0 && sources[0] == first + row(0) && sources[1] == first + row(1);
    if (kIsInt8<T> || __all_sync(kAllLanes, follows)) {
      if (!elect_one()) return;
      full.expect_tx(2 * p_.plan.rows * SmemTile::kRowBytes);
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
    cp_async_commit();
    cp_async_wait<0>();
  }

 private:
  __device__ int row(int run) const {
    return min(run * kWarpSize + lane_index(), p_.plan.rows - 1);
  }

  const EncodeParams& p_;
  const Position<T> positions_[2];
};

}  // namespace tilewright::indexer
