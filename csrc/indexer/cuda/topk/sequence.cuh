// Which of a batch's rows a sequence owns, and how many keys they see.
#pragma once

#include "csrc/common/cuda/ptx/ld_st.cuh"
#include "csrc/indexer/cuda/topk/params.h"

namespace tilewright::indexer::topk {

// Rows count from the batch's first. Each sees one key more than the row before it.
struct Rows {
  int first, count;
  int visible;  // to the first, and at least 1
};

// None if the sequence's bounds or length are out of range. Callers go through every sequence,
// since a search by halving would trust the bounds to rise.
__device__ __forceinline__ Rows rows_of_sequence(const TopKParams& p, int sequence) {
  int64_t begin = sequence * p.new_tokens, end = begin + p.new_tokens, length;
  if (p.bounds.data) {  // all three loads in one branch, or each would wait for the last
    begin = read_index(p.bounds, sequence), end = read_index(p.bounds, sequence + 1);
    length = read_index(p.lengths, sequence);
  } else {
    length = read_index(p.lengths, sequence);
  }
  if (begin < 0 || end <= begin || end > p.tokens || length <= 0 || length > p.room) return {};
  const int unseen = int(end) - int(length);  // the rows below this come before the first key
  const int first = max(max(int(begin), unseen), p.first_token);
  const int count = min(int(end), p.first_token + p.rows) - first;
  return {first - p.first_token, max(count, 0), first - unseen + 1};
}

}  // namespace tilewright::indexer::topk
