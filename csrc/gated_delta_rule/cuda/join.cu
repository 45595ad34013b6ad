// Takes states through maps `S -> Phi S + P`, to the accuracy of fp32: those of a sequence's pieces
// (see prefill/pieces.cuh), or those of context parallel.
//
// A block takes a slice of 8 or 16 columns of one state through all its steps, with the same bits.
// TMA brings each Phi two steps ahead. A warp finds one warpgroup's part of the sum, for a quarter
// of the next state's K, and then adds up the parts of one column.
#include "csrc/common/cuda/ptx/mma.cuh"
#include "csrc/common/cuda/ptx/pdl.cuh"
#include "csrc/common/cuda/ptx/tma.cuh"
#include "csrc/gated_delta_rule/cuda/prefill/pieces.cuh"

namespace tilewright::gated_delta_rule {
namespace {

using namespace prefill;

constexpr int kQuarters = 4, kQuarter = kDim / kQuarters;  // of K
constexpr int kNarrow = 8, kWide = 16;                     // a slice's columns
constexpr int kThreads = kWide * kWarpSize, kParts = kThreads / kWarpgroupSize;
constexpr int kPhis = 2;

// In an MMA, the lanes of part t bring terms from quarter t of the sum. With this padding, any
// eight lanes in a row then reach all banks.
struct Shared {
  struct {
    float4 columns[kQuarter][kDim / 4], padding[2];
  } phis[kPhis][kQuarters];
  struct {
    float4 quarters[kQuarters][kQuarter / 4 + 2], padding;
  } slice[kWide];
  float4 parts[kParts][kWide][kDim / 4 + 1];
  Mbarrier full[kPhis];
};

// Matrices [column, K] of one head, a stride apart.
struct Matrices {
  float* first;
  int64_t stride;

  __device__ float* column(int number, int index) const {
    return first + number * stride + index * kDim;
  }
};

// Rounds `x` to tf32, and returns what that leaves, exactly. What a NaN leaves is a NaN.
__device__ __forceinline__ float split_tf32(float& x) {
  const float whole = x;
  x = __uint_as_float((__float_as_uint(x) + 0x1000) & 0xffffe000);
  return whole - x;
}

__device__ __forceinline__ float& value_at(float4& vector, int i) { return (&vector.x)[i]; }

template <int kColumns>
class Walker {
 public:
  __device__ Walker() : shared_(block_memory()) {
    if (threadIdx.x < kPhis) shared_.full[threadIdx.x].init(1);
    fence_barrier_init();
    __syncthreads();
  }

  // `states` may be the P of `maps`. Columns from 128 on are those of a Phi, so they get no P.
  __device__ void walk(Matrices start, Matrices maps, Matrices states, int steps, int slice) {
    const int column = warp_index(), lane = lane_index();
    const bool has_column = column < kColumns, has_p = has_column && slice < kDim / kColumns;
    const auto own = [&](Matrices matrices, int number) {
      return reinterpret_cast<float4*>(matrices.column(number, slice * kColumns + column)) + lane;
    };
    const auto load_phi = [&](int step, int ahead) {
      if (step < steps) load(maps.column(step, kDim), (turn_ + ahead) % kPhis);
    };
    unrolled<kPhis>([&](int step) { load_phi(step, step); });
    float4 state = has_column ? __ldcg(own(start, 0)) : float4{0, 0, 0, 0};

#pragma unroll 1
    for (int step = 0; step < steps; ++step, ++turn_) {
      const float4 p = has_p ? __ldcg(own(maps, step)) : float4{0, 0, 0, 0};
      shared_.slice[column].quarters[lane / (kQuarter / 4)][lane % (kQuarter / 4)] = state;
      __syncthreads();
      shared_.full[turn_ % kPhis].wait(turn_ / kPhis);
      multiply();
      __syncthreads();
      load_phi(step + kPhis, kPhis);
      if (!has_column) continue;
      state = p;
      unrolled<kParts>([&](int part) {
        float4 term = shared_.parts[part][column][lane];
        unrolled<4>([&](int i) { value_at(state, i) += value_at(term, i); });
      });
      *own(states, step) = state;
    }
  }

 private:
  __device__ static Shared& block_memory() {
    extern __shared__ __align__(128) Shared memory[];
    return *memory;
  }

  __device__ void load(const float* phi, int place) {
    if (uniform(warp_index()) || !elect_one()) return;
    constexpr int kBytes = kQuarter * kDim * sizeof(float);
    Mbarrier& full = shared_.full[place];
    full.arrive_and_expect_tx(kQuarters * kBytes);
    unrolled<kQuarters>([&](int i) {
      tma_load_1d(shared_address(&shared_.phis[place][i]), phi + i * kQuarter * kDim, kBytes, full);
    });
  }

  // Phi is split in two, and the state in three, so that the identity keeps its every bit. Tensor
  // cores round their sums towards zero, so they add up only a few of the largest products.
  __device__ void multiply() const {
    constexpr int kVectors = kQuarter / 4 / kParts, kGroups = kColumns / 8;
    const int part = warp_index() / kQuarters;
    const int own = warp_index() % kQuarters * kQuarter / 4 + lane_row();  // a vector of K
    const auto& phi = shared_.phis[turn_ % kPhis][lane_part()].columns;
    float sums[kGroups][8] = {}, corrections[kGroups][8] = {};
    unrolled<kVectors>([&](int index) {
      const int vector = part * kVectors + index;
      float4 terms[kGroups];
      unrolled<kGroups>([&](int group) {
        terms[group] = shared_.slice[8 * group + lane_row()].quarters[lane_part()][vector];
      });
      float largest[kGroups][8] = {};
      unrolled<2>([&](int pair) {
        float4 first = phi[4 * vector + 2 * pair][own],
               second = phi[4 * vector + 2 * pair + 1][own];
        float phi_high[2][4], phi_low[2][4];
        unrolled<8>([&](int i) {
          phi_high[i / 4][i % 4] = value_at(i % 4 < 2 ? first : second, i / 4 * 2 + i % 2);
          phi_low[i / 4][i % 4] = split_tf32(phi_high[i / 4][i % 4]);
        });
        unrolled<kGroups>([&](int group) {
          float high[2], middle[2], low[2];
          unrolled<2>([&](int i) {
            high[i] = value_at(terms[group], 2 * pair + i);
            middle[i] = split_tf32(high[i]), low[i] = split_tf32(middle[i]);
          });
          unrolled<2>([&](int tile) {
            float* correction = &corrections[group][4 * tile];
            mma_tf32(&largest[group][4 * tile], phi_high[tile], high);
            mma_tf32(correction, phi_low[tile], high);
            mma_tf32(correction, phi_high[tile], middle);
            mma_tf32(correction, phi_high[tile], low);
          });
        });
      });
      unrolled<8 * kGroups>([&](int i) { sums[i / 8][i % 8] += largest[i / 8][i % 8]; });
    });
    // Lane 4g + t has its own vector of each group's columns 2t and 2t + 1.
    unrolled<2 * kGroups>([&](int i) {
      const int group = i / 2, side = i % 2;
      float4 values;
      unrolled<4>([&](int j) {
        value_at(values, j) = sums[group][2 * j + side] + corrections[group][2 * j + side];
      });
      shared_.parts[part][8 * group + 2 * lane_part() + side][own] = values;
    });
  }

  Shared& shared_;
  uint32_t turn_ = 0;  // counts the steps of all walks
};

// Blocks take the slices of the cut sequences' states in turn.
template <int kColumns>
__global__ void __launch_bounds__(kThreads, 1) join(const __grid_constant__ PrefillParams p) {
  constexpr int kSlices = kDim / kColumns;
  pdl_launch_dependents();
  Walker<kColumns> walker;
  pdl_wait();
  const int slices = p.heads * kSlices;
  for (int first = 0, own = blockIdx.x; first < p.most_cuts; own -= slices) {
    const int cuts = read_cut(p, first).count;
    if (!cuts) return;
    for (; own < slices; own += gridDim.x) {
      const int head = own / kSlices;
      const Matrices maps = {map_column(p, first + 1, head, 0), p.states[kMaps].view.strides[0]};
      walker.walk({map_column(p, first, head, 0)}, maps, maps, cuts - 1, own % kSlices);
    }
    first += cuts;
  }
}

__global__ void __launch_bounds__(kThreads, 1) chain(const __grid_constant__ ChainParams p) {
  pdl_launch_dependents();
  const int slices = p.columns / kWide, state = blockIdx.x / slices;
  const int sequence = state / p.heads, head = state % p.heads;
  const auto steps_of = [&](const TensorView<float>& view) -> Matrices {
    return {view.data + sequence * view.strides[0] + head * view.strides[2], view.strides[1]};
  };
  Walker<kWide> walker;
  pdl_wait();
  walker.walk({p.start.data + sequence * p.start.strides[0] + head * p.start.strides[1]},
              steps_of(p.maps), steps_of(p.states), p.steps, blockIdx.x % slices);
}

}  // namespace

// MMAs bound a step, so slices are narrow where each can still have an SM.
Kernel<PrefillParams> join_kernel(const PrefillParams& p) {
  const auto of_blocks = [](auto function, int64_t blocks) -> Kernel<PrefillParams> {
    return {function, {blocks, kThreads, sizeof(Shared)}};
  };
  const int64_t columns = int64_t{p.sequences} * p.heads * kDim;
  const int64_t room = of_blocks(join<kWide>, 1).resident_clusters();
  if (columns / kNarrow <= room) return of_blocks(join<kNarrow>, columns / kNarrow);
  return of_blocks(join<kWide>, std::min(columns / kWide, room));
}

Kernel<ChainParams> chain_kernel(const ChainParams& p) {
  const int64_t slices = int64_t{p.sequences} * p.heads * (p.columns / kWide);
  return {chain, {slices, kThreads, sizeof(Shared)}};
}

}  // namespace tilewright::gated_delta_rule
