// A block's share of a step, and its shared memory.
//
// A key head has 2 + `group` heads' worth of channels: q, k and v. Its columns are the channels of
// v, counted through its value heads.
#pragma once

#include "csrc/common/cuda/ptx/mma.cuh"
#include "csrc/gated_delta_rule/cuda/inputs.cuh"
#include "csrc/gated_delta_rule/cuda/step/params.h"

namespace tilewright::gated_delta_rule::step {

constexpr int kKeyChannels = 2 * kDim;  // of q and k
constexpr int kThreads = kKeyChannels, kWarps = kThreads / kWarpSize;

struct Share {
  int sequence, key_head, first_head;
  int blocks, rank;  // in the cluster
  int begin, end;    // its columns

  __device__ explicit Share(const StepParams& p) {
    const uint32_t cluster = __clusterIdx().x;
    sequence = cluster / p.key_heads, key_head = cluster % p.key_heads;
    first_head = key_head * p.group;
    blocks = p.cluster, rank = __clusterRelativeBlockRank();
    begin = p.first_columns[rank], end = p.first_columns[rank + 1];
  }

  __device__ int head_of(uint32_t column) const { return first_head + column / kDim; }
};

__device__ inline float* shared_floats() {
  extern __shared__ float4 shared[];
  return reinterpret_cast<float*>(shared);
}

// What shared memory has for one token. Every block has room for all the columns.
class Token {
 public:
  __host__ __device__ static int floats(const StepParams& p) {
    return kKeyChannels + 2 * p.group * kDim + 4 * p.group;
  }

  __device__ Token(const StepParams& p, int token)
      : first_(shared_floats() + token * floats(p)), group_(p.group) {}

  __device__ float* q() const { return first_; }
  __device__ float* k() const { return first_ + kDim; }
  __device__ float* v_or_outputs() const { return first_ + kKeyChannels; }
  __device__ float* output_gates() const { return v_or_outputs() + group_ * kDim; }
  __device__ float2* decays_and_betas() const {
    return reinterpret_cast<float2*>(output_gates() + group_ * kDim);
  }

 private:
  float* first_;
  int group_;
};

// Gives every block of the cluster the outputs of all the columns, in place of v.
class Outputs {
 public:
  // By one thread, before a cluster barrier.
  __device__ void init() { barrier_.init(1); }

  // By one thread.
  __device__ void expect(const StepParams& p, int tokens) {
    barrier_.arrive_and_expect_tx(tokens * p.group * kDim * sizeof(float));
  }

  // By the eight lanes that share these columns.
  __device__ void send(const Share& share, float2* target, float2 values) {
    const int block = lane_index() % 8;
    if (block >= share.blocks) return;
    if (share.blocks == 1) {
      *target = values;
    } else {
      st_async(block, target, {__float_as_uint(values.x), __float_as_uint(values.y)}, barrier_);
    }
  }

  // After this, every block has also read all its inputs.
  __device__ void wait(const Share& share, int tokens) {
    if (share.blocks == 1) return __syncthreads();
    if (tokens == 0) return __syncwarp(), cluster_sync();
    barrier_.wait_for_peers(0);
  }

 private:
  Mbarrier barrier_;
};

}  // namespace tilewright::gated_delta_rule::step
