// What the indexer's two kernels are told. docs/indexer.md says how they divide the prolog.
#pragma once

#include "csrc/common/cuda/tensor_map.h"

namespace tilewright::indexer {

constexpr int kHeadDim = 128;
constexpr int kRope = 64;
constexpr int kMostHeads = 64;
constexpr int kSumColumns = kHeadDim + kMostHeads;  // a token's key, then its head weights
constexpr int kRunDepth = 256;                      // of x, that the tensor cores sum by themselves
constexpr int kSlabRows = 64;                       // of one product

// The fields of `Plan` in _cuda_plan.py.
struct Plan {
  int blocks, cluster;
  int key_rows, parts, query_rows;
  int head_start;
  int prefetchers;
  int finished_rows;
  int knob;
};

struct Sizes {
  int tokens, hidden, rank, heads;
  int hidden_pitch, rank_pitch, key_columns;  // of the packed weights
};

// Strides count values.
template <class T>
struct Strided {
  T* data;
  int64_t strides[3];
};

#define TRACE(i, who) if (p_.trace && (who)) { uint64_t t; asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(t) :: "memory"); p_.trace[blockIdx.x * 16 + i] = t; } // TRACE
struct Span {
  const char* data;
  int64_t bytes;
};

struct ProjectParams {
  CUtensorMap x, key_weights, q_norm, query_weights, cos, sin, hadamard;
  Sizes sizes;
  Plan plan;
  Span weights[4];
  Strided<const float> token_scales;
  const float* column_scales;
  bool mixes;
  float* sums;  // [tokens, parts, kSumColumns]
  Strided<int8_t> q;
  Strided<uint16_t> q_scale;
  uint64_t* trace; // TRACE
};

struct FinishParams {
  int tokens, heads, parts, rows;
  const float* sums;
  const float* layer_norm;   // gamma, then beta
  const uint16_t* hadamard;  // transposed, or null
  Strided<const uint16_t> cos, sin;
  Strided<const void> slots;
  bool slots_are_int64, is_neox;
  float eps, head_weight_factor;
  int64_t cache_slots, page;
  Strided<int8_t> k_cache;
  Strided<uint16_t> k_scale_cache, head_weights;
  uint64_t* trace; // TRACE
};

Kernel<ProjectParams> project_kernel(const Plan& plan, bool is_neox, int device);
Kernel<FinishParams> finish_kernel(const Plan& plan, int tokens, int device);

}  // namespace tilewright::indexer
