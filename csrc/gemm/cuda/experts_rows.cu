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
static_assert(kThreads == kFewPairs);

// A thread's part of a group. Making it touches no tensor.
template <class T>
class Group {
  using Held = Piece<T, true, true>;

 public:
  __device__ __forceinline__ Group(const ExpertRows& q, uint32_t block)
      : q_(q),
        index_(block * kSmallTeamsInBlock + threadIdx.x / kSmallTeam),
        row_(unhoisted(index_ / q.groups_in_row)),
        group_(index_ - row_ * q.groups_in_row),
        piece_(q, row_, group_ * kShortGroup, kShortGroup) {}

  __device__ __forceinline__ void load(int live_rows) {
    Held values(q_, row_, (group_ + q_.groups_in_row) * kShortGroup, kShortGroup);
    is_live_ = row_ < live_rows;
    if (!is_live_) piece_.drop(), values.drop();
    piece_.load(0);
    if (q_.gate == Gate::kNone) return;
    values.load(0);
    unrolled<Held::kVectors>([&](int i) {
      piece_.vectors[i] = gated<T>(q_.gate, piece_.vectors[i], values.vectors[i]);
    });
  }

  __device__ __forceinline__ void write_in_place() {
    const float scale = encode();
    if (is_live_ && Held::member() == 0) scale_at(q_, row_, group_) = scale;
    piece_.store(q_, row_);
  }

  // Each member looks up one copy's row, and writes its scale.
  __device__ __forceinline__ void spread() {
    int own = target_of(Held::member());
    const float scale = q_.scales.data ? encode() : 0;
    for (int first = 0; first < q_.copies; first += kSmallTeam) {
      if (first) own = target_of(first + Held::member());
      if (own >= 0 && q_.scales.data) scale_at(q_, own, group_) = scale;
      unrolled<kSmallTeam>([&](int member) {
        const int target = __shfl_sync(kAllLanes, own, member, kSmallTeam);
        if (target >= 0) q_.scales.data ? piece_.store(q_, target) : copy_to(target);
      });
    }
  }

 private:
  __device__ __forceinline__ int target_of(int copy) const {
    const uint64_t target = is_live_ && copy < q_.copies ? read_index(q_.scatter, row_, copy) : -1;
    return target < q_.code_rows ? int(target) : -1;
  }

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
  const int row_, group_;
  Held piece_;
  bool is_live_;
};

template <class T, bool kSpreads>
__global__ void __launch_bounds__(kThreads) write_rows(const __grid_constant__ ExpertRows q) {
  pdl_launch_dependents();
#pragma unroll 1
  for (uint32_t block = blockIdx.x; block * kSmallTeamsInBlock < q.groups; block += gridDim.x) {
    Group<T> group(q, block);
    pdl_wait();
    const int live_rows = count_live(q.live_rows, q.rows);
    if (block * kSmallTeamsInBlock >= live_rows * q.groups_in_row) return;
    group.load(live_rows);
    kSpreads ? group.spread() : group.write_in_place();
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads) sort_and_quantize(const __grid_constant__ Dispatch p) {
  const int block = blockIdx.x - count_sorting_blocks(p.sorting);
  pdl_launch_dependents();
  if (block < 0) return wait_and_sort_few(p.sorting);
  Group<T> group(p.rows, block);
  pdl_wait();
  group.load(p.rows.rows), group.write_in_place();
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
  const int blocks = count_sorting_blocks(p.sorting) + ceil_div(p.rows.groups, kSmallTeamsInBlock);
  return {is_bf16 ? sort_and_quantize<bf16> : sort_and_quantize<fp16>, {blocks, kThreads}};
}

}  // namespace tilewright::gemm
