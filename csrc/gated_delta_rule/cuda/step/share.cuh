// A block's share of a step, and its shared memory.
//
// A key head has 2 + `group` heads' worth of channels: q, k and v. Its columns are the channels of
// v, counted through its value heads.
#pragma once

#include "csrc/common/cuda/ptx/mma.cuh"
#include "csrc/gated_delta_rule/cuda/inputs.cuh"

namespace tilewright::gated_delta_rule::step {

constexpr int kWarps = kMaxDrafts, kThreads = kWarps * kWarpSize;
constexpr int kKeyChannels = 2 * kDim;  // of q and k

class Share {
 public:
  int sequence, key_head;

  __device__ explicit Share(const StepParams& p) : p_(p) {
    const uint32_t cluster = blockIdx.x >> p.cluster_bits;
    sequence = cluster / p.key_heads, key_head = cluster % p.key_heads;
  }

  __device__ int blocks() const { return 1 << p_.cluster_bits; }
  __device__ int rank() const { return blockIdx.x & (blocks() - 1); }
  __device__ int key_channels() const { return kKeyChannels >> p_.cluster_bits; }
  __device__ int all_columns() const { return p_.group * kDim; }
  __device__ int columns() const { return all_columns() >> p_.cluster_bits; }
  __device__ int begin() const { return rank() * columns(); }
  __device__ int end() const { return begin() + columns(); }
  __device__ int head_of(uint32_t column) const { return key_head * p_.group + column / kDim; }

  // Its place in `qkv`, for one of the key head's channels.
  __device__ int place_of(uint32_t channel) const {
    return channel < kKeyChannels
               ? (channel / kDim * p_.key_heads + key_head) * kDim + channel % kDim
               : (2 * p_.key_heads + key_head * p_.group) * kDim + channel - kKeyChannels;
  }

 private:
  const StepParams& p_;
};

// What shared memory has for one token. Every block has room for all the columns.
class Token {
 public:
  __host__ __device__ static int floats(const StepParams& p) {
    return kKeyChannels + 2 * p.group * kDim + 4 * p.group;
  }

  __device__ Token(const StepParams& p, int token) : group_(p.group) {
    extern __shared__ float4 shared[];
    channels = reinterpret_cast<float*>(shared) + token * floats(p);
  }

  float* channels;

  __device__ float* v_or_outputs() const { return channels + kKeyChannels; }
  __device__ float* output_gates() const { return v_or_outputs() + group_ * kDim; }
  __device__ float2* decays_and_betas() const {
    return reinterpret_cast<float2*>(output_gates() + group_ * kDim);
  }

 private:
  int group_;
};

// Gives every block of the cluster some values of each token, of which each block has a part.
class AllGather {
 public:
  // By one thread, before a cluster barrier.
  __device__ void init() { barrier_.init(1); }

  // Of `count` channels from `first` on. It is a barrier for the block too.
  __device__ void run(const StepParams& p, const Share& share, int tokens, int first, int count) {
    __syncthreads();
    if (share.blocks() == 1) return;
    const int part = count >> p.cluster_bits;
    if (threadIdx.x == 0) barrier_.arrive_and_expect_tx(tokens * (count - part) * sizeof(float));
    // A warp sends a token, and its lanes take the other blocks in turn.
    const int block = threadIdx.x & (share.blocks() - 1);
    if (warp_index() < tokens && block != share.rank()) {
      float* const own = Token(p, warp_index()).channels + first + share.rank() * part;
#pragma unroll 1
      for (int i = lane_index() >> p.cluster_bits; i < part / 4; i += kWarpSize >> p.cluster_bits) {
        float4* const four = reinterpret_cast<float4*>(own) + i;
        st_async(block, four, *four, barrier_);
      }
    }
    barrier_.wait(0);
  }

 private:
  Mbarrier barrier_;
};

}  // namespace tilewright::gated_delta_rule::step
