// The rows that a layer's products read: quantised or as they are, gated or not, and each in its
// own place or in those of its token's pairs. A team takes 128 values.
#include "csrc/common/cuda/ptx/pdl.cuh"
#include "csrc/gemm/cuda/experts/gate.cuh"
#include "csrc/gemm/cuda/experts/pairs.cuh"
#include "csrc/gemm/cuda/experts/rows.h"
#include "csrc/gemm/cuda/quantize.cuh"

namespace tilewright::gemm {
namespace {

constexpr int kThreads = kSmallTeamsInBlock * kSmallTeam;
static_assert(kThreads == FewPairs::kThreads && kSmallTeam == FewPairs::kAtOnce);

// A thread's part of one of the `groups` that are live, if its team has one.
template <class T>
class Group {
  using Held = Piece<T, true, true>;

 public:
  __device__ __forceinline__ Group(const ExpertRows& q, uint32_t block, uint32_t groups)
      : q_(q),
        index_(block * kSmallTeamsInBlock + threadIdx.x / kSmallTeam),
        row_(index_ / q.groups_in_row),
        group_(index_ % q.groups_in_row),
        length_(index_ < groups ? kShortGroup : 0),
        piece_(q, row_, group_ * kShortGroup, length_) {
    piece_.load(0);
  }

  __device__ __forceinline__ void apply_gate() {
    Held values(q_, row_, (group_ + q_.groups_in_row) * kShortGroup, length_);
    values.load(0);
    unrolled<Held::kVectors>([&](int i) {
      piece_.vectors[i] = gated<T>(q_.gate, piece_.vectors[i], values.vectors[i]);
    });
  }

  __device__ __forceinline__ void write_in_place() {
    const float scale = encode();
    if (length_ && Held::member() == 0) scale_at(q_, row_, group_) = scale;
    piece_.store(q_, row_);
  }

  // `look_up(row, copy)` gives a row of the results, or -1. Each member asks for one copy.
  template <class LookUp>
  __device__ __forceinline__ void spread(LookUp look_up) {
    const auto target_of = [&](int first) {
      return look_up(row_, length_ ? first + Held::member() : q_.copies);
    };
    int own = target_of(0);
    const float scale = q_.scales.data ? encode() : 0;
    for (int first = 0; first < q_.copies; first += kSmallTeam) {
      if (first) own = target_of(first);
      if (own >= 0 && q_.scales.data) scale_at(q_, own, group_) = scale;
      unrolled<kSmallTeam>([&](int member) {
        const int target = __shfl_sync(kAllLanes, own, member, kSmallTeam);
        if (target >= 0) q_.scales.data ? piece_.store(q_, target) : copy_to(target);
      });
    }
  }

 private:
  __device__ __forceinline__ float encode() {
    const float scale = piece_.scale_of(piece_.largest(), q_.power_of_two);
    piece_.encode(scale);
    return scale;
  }

  __device__ __forceinline__ void copy_to(int row) const {
    uint16_t* target = reinterpret_cast<uint16_t*>(q_.codes.data) + row * q_.codes.strides[0];
    unrolled<Held::kVectors>([&](int i) {
      store_vector(target + group_ * kShortGroup + piece_.place(i), piece_.vectors[i]);
    });
  }

  const ExpertRows& q_;
  const uint32_t index_;
  const int row_, group_, length_;
  Held piece_;
};

template <class T, bool kSpreads>
__global__ void __launch_bounds__(kThreads) write_rows(const __grid_constant__ ExpertRows q) {
  pdl_launch_dependents();
  pdl_wait();
  const uint32_t groups = count_live(q.live_rows, q.rows) * q.groups_in_row;
#pragma unroll 1
  for (uint32_t block = blockIdx.x; block * kSmallTeamsInBlock < groups; block += gridDim.x) {
    Group<T> group(q, block, groups);
    if (q.gate != Gate::kNone) group.apply_gate();
    if constexpr (kSpreads) {
      group.spread([&](int row, int copy) {
        const uint64_t target = copy < q.copies ? read_index(q.scatter, row, copy) : -1;
        return target < q.code_rows ? int(target) : -1;
      });
    } else {
      group.write_in_place();
    }
  }
}

// The first blocks sort. The others find their tokens' places for themselves.
template <class T>
__global__ void __launch_bounds__(kThreads) dispatch_few(const __grid_constant__ Dispatch p) {
  const int block = blockIdx.x - FewPairs::count_blocks(p.sorting);
  pdl_launch_dependents();
  pdl_wait();
  if (block < 0) return FewPairs(p.sorting).sort(blockIdx.x);
  Group<T> group(p.rows, block, p.rows.groups);
  const FewPairs pairs(p.sorting);
  group.spread([&](int token, int choice) { return pairs.place_of(token, choice); });
}

template <class T>
auto rows_function(const ExpertRows& q) {
  return q.has_scatter ? write_rows<T, true> : write_rows<T, false>;
}

}  // namespace

Kernel<ExpertRows> rows_kernel(const ExpertRows& q, bool is_bf16) {
  return {is_bf16 ? rows_function<bf16>(q) : rows_function<fp16>(q),
          {looping_blocks(ceil_div(q.groups, kSmallTeamsInBlock)), kThreads}};
}

Kernel<Dispatch> dispatch_kernel(const Dispatch& p, bool is_bf16) {
  const int blocks =
      FewPairs::count_blocks(p.sorting) + ceil_div(p.rows.groups, kSmallTeamsInBlock);
  return {is_bf16 ? dispatch_few<bf16> : dispatch_few<fp16>, {blocks, kThreads}};
}

}  // namespace tilewright::gemm
