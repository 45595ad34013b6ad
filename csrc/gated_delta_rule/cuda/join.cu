// Takes states through maps `S -> Phi S + P`, to the accuracy of fp32: those of a sequence's pieces
// (see prefill/pieces.cuh), or those of context parallel.
//
// A block takes a slice of 16 columns of one state through all its steps, as S^T -> S^T Phi^T +
// P^T. TMA brings each Phi two steps ahead. A warp finds one warpgroup's part of the sum, for a
// quarter of the next state's K, and then adds up the parts of one column.
#include "csrc/common/cuda/ptx/mma.cuh"
#include "csrc/common/cuda/ptx/pdl.cuh"
#include "csrc/common/cuda/ptx/tma.cuh"
#include "csrc/gated_delta_rule/cuda/prefill/pieces.cuh"

namespace tilewright::gated_delta_rule {
namespace {

using namespace prefill;

constexpr int kQuarters = 4, kQuarter = kDim / kQuarters;  // of K
constexpr int kSliceColumns = 16, kSlices = kDim / kSliceColumns;
constexpr int kThreads = kSliceColumns * kWarpSize, kParts = kThreads / kWarpgroupSize;
constexpr int kPhis = 2;

// In an MMA, the lanes of part t bring terms from quarter t of the sum. With this padding, any
// eight lanes in a row then reach all banks.
struct Shared {
  struct {
    float4 columns[kQuarter][kDim / 4], padding[2];
  } phis[kPhis][kQuarters];
  struct {
    float4 quarters[kQuarters][kQuarter / 4 + 2], padding;
  } slice[kSliceColumns];
  float4 parts[kParts][kSliceColumns][kDim / 4 + 1];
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
    const auto own = [&](Matrices matrices, int number) {
      return reinterpret_cast<float4*>(matrices.column(number, slice * kSliceColumns + column)) +
             lane;
    };
    const auto load_phi = [&](int step, int ahead) {
      if (step < steps) load(maps.column(step, kDim), (turn_ + ahead) % kPhis);
    };
    unrolled<kPhis>([&](int step) { load_phi(step, step); });
    float4 state = __ldcg(own(start, 0));

#pragma unroll 1
    for (int step = 0; step < steps; ++step, ++turn_) {
      const float4 p = slice < kSlices ? __ldcg(own(maps, step)) : float4{0, 0, 0, 0};
      shared_.slice[column].quarters[lane / (kQuarter / 4)][lane % (kQuarter / 4)] = state;
      __syncthreads();
      shared_.full[turn_ % kPhis].wait(turn_ / kPhis);
      multiply();
      __syncthreads();
      load_phi(step + kPhis, kPhis);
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
    constexpr int kVectors = kQuarter / 4 / kParts;
    const int part = warp_index() / kQuarters, quarter = warp_index() % kQuarters;
    const auto& slice = shared_.slice;
    const auto& phi = shared_.phis[turn_ % kPhis][lane_part()].columns;
    float sums[4][4] = {}, corrections[4][4] = {};
    unrolled<kVectors>([&](int index) {
      const int vector = part * kVectors + index;
      float4 upper = slice[lane_row()].quarters[lane_part()][vector];
      float4 lower = slice[lane_row() + 8].quarters[lane_part()][vector];
      float largest[4][4] = {};
      unrolled<2>([&](int pair) {
        float high[4], middle[4], low[4];
        unrolled<4>([&](int i) {
          high[i] = value_at(i % 2 ? lower : upper, 2 * pair + i / 2);
          middle[i] = split_tf32(high[i]), low[i] = split_tf32(middle[i]);
        });
        const int term = 4 * vector + 2 * pair, own = quarter * kQuarter / 4 + lane_row();
        float4 first = phi[term][own], second = phi[term + 1][own];
        unrolled<4>([&](int tile) {
          float phi_high[] = {value_at(first, tile), value_at(second, tile)};
          const float phi_low[] = {split_tf32(phi_high[0]), split_tf32(phi_high[1])};
          mma_tf32(largest[tile], high, phi_high);
          mma_tf32(corrections[tile], high, phi_low);
          mma_tf32(corrections[tile], middle, phi_high);
          mma_tf32(corrections[tile], low, phi_high);
        });
      });
      unrolled<16>([&](int i) { sums[i / 4][i % 4] += largest[i / 4][i % 4]; });
    });
    // Lane 4g + t has values 8t to 8t + 7 of the quarter, in columns g and g + 8.
    unrolled<4>([&](int i) {
      float4 values;
      unrolled<4>([&](int tile) { value_at(values, tile) = sums[tile][i] + corrections[tile][i]; });
      const int vector = quarter * kQuarter / 4 + 2 * lane_part() + i % 2;
      shared_.parts[part][lane_row() + i / 2 * 8][vector] = values;
    });
  }

  Shared& shared_;
  uint32_t turn_ = 0;  // counts the steps of all walks
};

// Blocks take the slices of the cut sequences' states in turn.
__global__ void __launch_bounds__(kThreads, 1) join(const __grid_constant__ PrefillParams p) {
  pdl_launch_dependents();
  Walker walker;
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
  const int slices = p.columns / kSliceColumns, state = blockIdx.x / slices;
  const int sequence = state / p.heads, head = state % p.heads;
  const auto steps_of = [&](const TensorView<float>& view) -> Matrices {
    return {view.data + sequence * view.strides[0] + head * view.strides[2], view.strides[1]};
  };
  Walker walker;
  pdl_wait();
  walker.walk({p.start.data + sequence * p.start.strides[0] + head * p.start.strides[1]},
              steps_of(p.maps), steps_of(p.states), p.steps, blockIdx.x % slices);
}

}  // namespace

Kernel<PrefillParams> join_kernel(const PrefillParams& p) {
  const auto of_blocks = [](int64_t blocks) -> Kernel<PrefillParams> {
    return {join, {blocks, kThreads, sizeof(Shared)}};
  };
  const int64_t slices = int64_t{p.sequences} * p.heads * kSlices;
  return of_blocks(std::min<int64_t>(slices, of_blocks(1).resident_clusters()));
}

Kernel<ChainParams> chain_kernel(const ChainParams& p) {
  const int64_t slices = int64_t{p.sequences} * p.heads * (p.columns / kSliceColumns);
  return {chain, {slices, kThreads, sizeof(Shared)}};
}

}  // namespace tilewright::gated_delta_rule
