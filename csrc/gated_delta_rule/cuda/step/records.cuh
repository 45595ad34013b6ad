// The records of draft tokens. Each says `state = decay * state + writes * k^T`.
#pragma once

#include "csrc/gated_delta_rule/cuda/step/sequence.cuh"
#include "csrc/gated_delta_rule/cuda/step/share.cuh"

namespace tilewright::gated_delta_rule::step {

// A key head's part of one record, in shared memory after `tokens` tokens.
class Record {
 public:
  __host__ __device__ static int floats(const StepParams& p) {
    return kDim + p.group * kDim + 4 * p.group;
  }

  __device__ Record(const StepParams& p, int tokens, int record)
      : first_(Token(p, tokens).q() + record * floats(p)), group_(p.group) {}

  __device__ float* k() const { return first_; }
  __device__ float* writes() const { return first_ + kDim; }
  __device__ float* decays() const { return writes() + group_ * kDim; }

 private:
  float* first_;
  int group_;
};

// A block's part of a sequence's records, in their pool.
template <int kTokens>
class Records {
 public:
  __device__ Records(const StepParams& p, const Share& share, const Sequence& sequence)
      : p_(p), share_(share), sequence_(sequence) {}

  __device__ bool are_kept() const { return kTokens > 1 && p_.records.data; }
  __device__ int accepted() const { return are_kept() ? sequence_.accepted - 1 : 0; }

  __device__ void prefetch() const {
    for_accepted([](float*, const float* source) { prefetch_line(source); });
  }

  // Starts to copy the accepted ones to shared memory.
  __device__ void load() const {
    for_accepted(
        [](float* target, const float* source) { cp_async_word(shared_address(target), source); });
  }

  // In the first record.
  __device__ float* write_at(int column) const { return at(0, of_write(column)); }

  // By one block, once all have read the old ones.
  __device__ void save_keys_and_decays() const {
    if (!are_kept() || threadIdx.x >= kDim + p_.group) return;
    const int head = threadIdx.x - kDim;
#pragma unroll 1
    for (int i = 1; i < sequence_.tokens; ++i) {
      const Token token(p_, i);
      *at(i - 1, of_key_or_decay()) =
          head < 0 ? token.k()[threadIdx.x] : token.decays_and_betas()[head].x;
    }
  }

 private:
  __device__ int of_write(int column) const {
    return (p_.key_heads + share_.first_head) * kDim + column;
  }
  // The first threads have an entry of k each, and the next a decay.
  __device__ int of_key_or_decay() const {
    return threadIdx.x + (threadIdx.x < kDim
                              ? share_.key_head * kDim
                              : (p_.key_heads + p_.heads - 1) * kDim + share_.first_head);
  }
  __device__ float* at(int record, int entry) const {
    const int64_t* strides = p_.records.strides;
    return p_.records.data + sequence_.home * strides[0] + record * strides[1] + entry * strides[2];
  }

  template <class Visit>
  __device__ void for_accepted(Visit visit) const {
#pragma unroll 1
    for (int i = 0; i < accepted(); ++i) {
      const Record record(p_, kTokens, i);
      float* const own = (threadIdx.x < kDim ? record.k() : record.decays() - kDim) + threadIdx.x;
      if (threadIdx.x < kDim + p_.group) visit(own, at(i, of_key_or_decay()));
#pragma unroll 1
      for (int column = share_.end - kThreads + int(threadIdx.x); column >= share_.begin;
           column -= kThreads)
        visit(record.writes() + column, at(i, of_write(column)));
    }
  }

  const StepParams& p_;
  const Share& share_;
  const Sequence& sequence_;
};

}  // namespace tilewright::gated_delta_rule::step
