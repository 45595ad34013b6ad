// How a thread of a sort reads the groups of its pairs.
#pragma once

#include "csrc/common/cuda/ptx/ld_st.cuh"
#include "csrc/lora/cuda/moe/params.h"

namespace tilewright::lora::moe {

// The thread has the same choice of every so many tokens, so it divides once, before `pdl_wait`.
// Its pairs come in turns, and a few threads at the end of the grid have none.
class Routes {
 public:
  __device__ explicit Routes(const SortParams& p) : p_(p) {
    const uint32_t thread = blockIdx.x * blockDim.x + threadIdx.x, token = thread / p.top_k;
    first_ = thread < p.pairs_per_turn ? thread : p.pairs;
    adapter_ = at(p.ids, token * p.ids.strides[0]);
    expert_ = at(p.topk_ids, token * p.topk_ids.strides[0] +
                                 (thread - token * p.top_k) * p.topk_ids.strides[1]);
  }

  __device__ int pair(int turn) const { return first_ + turn * p_.pairs_per_turn; }
  __device__ bool has(int turn) const { return pair(turn) < p_.pairs; }

  // Of the next turns, from `first` on, with -1 for padding. They also go to the table.
  template <int kTurns>
  __device__ void read(int first, int (&groups)[kTurns]) {
    uint32_t adapters[kTurns], experts[kTurns], enabled[kTurns];
    const auto exists = [&](int i) { return has(first + i); };
    load(adapters, p_.ids, exists, [&](int i) { return adapter_ + i * p_.adapter_step; });
    load(experts, p_.topk_ids, exists, [&](int i) { return expert_ + i * p_.expert_step; });
    adapter_ += kTurns * p_.adapter_step, expert_ += kTurns * p_.expert_step;
    if (p_.adapter_enabled.data) look_up(enabled, p_.adapter_enabled, adapters, p_.max_loras);
    if (p_.expert_map.data) look_up(experts, p_.expert_map, experts, p_.mapped_experts);
    unrolled<kTurns>([&](int i) {
      const bool is_enabled = !p_.adapter_enabled.data || enabled[i];
      const bool is_live = is_enabled && adapters[i] < p_.max_loras && experts[i] < p_.num_experts;
      groups[i] = is_live ? adapters[i] * p_.num_experts + experts[i] : kNone;
      if (has(first + i)) p_.table.groups[pair(first + i)] = groups[i];
    });
  }

 private:
  static constexpr uint32_t kNone = ~0u;

  __device__ static const int* at(const TensorView<>& indices, int64_t offset) {
    return static_cast<const int*>(indices.data) + (offset << indices.is_wide);
  }

  // All the loads fly at once. What does not exist, or does not fit, is `kNone`.
  template <int kTurns, class Exists, class Entry>
  __device__ static void load(uint32_t (&values)[kTurns], const TensorView<>& indices,
                              Exists exists, Entry entry) {
    uint32_t low[kTurns], high[kTurns] = {};
    unrolled<kTurns>([&](int i) { low[i] = exists(i) ? __ldcg(entry(i)) : kNone; });
    if (indices.is_wide) {
      unrolled<kTurns>([&](int i) { high[i] = exists(i) ? __ldcg(entry(i) + 1) : 0; });
      unrolled<kTurns>([&](int i) { low[i] = high[i] ? kNone : low[i]; });
    }
    unrolled<kTurns>([&](int i) { values[i] = low[i]; });
  }

  template <int kTurns>
  __device__ static void look_up(uint32_t (&values)[kTurns], const TensorView<>& table,
                                 const uint32_t (&indices)[kTurns], uint32_t size) {
    const auto entry = [&](int i) { return at(table, indices[i] * table.strides[0]); };
    load(values, table, [&](int i) { return indices[i] < size; }, entry);
  }

  const SortParams& p_;
  int first_;
  const int *adapter_, *expert_;
};

}  // namespace tilewright::lora::moe
