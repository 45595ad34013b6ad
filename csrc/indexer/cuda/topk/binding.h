// Binds a `TopK` of topk/calls.py to its kernels.
#pragma once

#include "csrc/common/cuda/host/binding.h"
#include "csrc/common/cuda/integers.h"
#include "csrc/indexer/cuda/topk/params.h"

namespace tilewright::indexer {

// The queries go in batches that share one scratch tensor.
class TopK : public Binding<TopKParams> {
 public:
  TopK(const Record& call, const Record& given) : Binding(call) {
    TopKParams& p = params_;
    const Record plan = given["plan"];
    p.plan = {plan.get("rows"),        plan.get("pitch"),      plan.get("consumers"),
              plan.get("parts"),       plan.get("min_stages"), plan.get("select_threads"),
              plan.get("keys_in_copy")};
    const Tensor q = bind(p.q, "q");
    const Tensor keys = bind(p.keys, "k_cache");
    p.keys.strides[2] = keys.stride(3);  // its one head is left out
    p.tokens = q.size(0), p.heads = q.size(1), p.q.length = p.keys.length = q.size(2);
    p.room = plan.get("room"), p.blocks = keys.size(0), p.page = p.room ? keys.size(1) : 1;
    p.q.in_vectors = given.get<bool>("q_in_vectors");
    p.keys.in_vectors = given.get<bool>("keys_in_vectors");
    if (p.plan.keys_in_copy) {
      bind(p.key_map, keys,
           map_matrices(1, {p.blocks, p.page, p.keys.length}, keys.stride(0), keys.stride(1),
                        p.plan.keys_in_copy));
    }
    bind(p.q_scale, "q_scale"), bind(p.head_weights, "head_weights");
    bind(p.key_scales, "k_scale_cache");
    bind(p.lengths, "seq_lens"), bind(p.bounds, "cu_seqlens_q");
    p.sequences = bind(p.table, "block_table").size(0);
    p.top_k = bind(p.indices, "indices").size(1);

    const int64_t key_bytes = sizeof(RadixKey) * p.plan.rows * p.plan.pitch;
    const Tensor memory = bind(p.radix_keys, scratch(key_bytes + sizeof(int) * p.plan.rows));
    bind(p.visible, memory, key_bytes);
    whole_ = batch_of(p.plan.rows), last_ = batch_of((p.tokens - 1) % p.plan.rows + 1);
  }

  void launch(TopKParams& p, uintptr_t stream) const {
    for (; p.first_token < p.tokens; p.first_token += p.rows) {
      const Batch& batch = p.tokens - p.first_token > whole_->rows ? *whole_ : *last_;
      p.rows = batch.rows;
      batch.score.launch(p, stream);
      batch.select.launch(p, stream);
    }
  }

 private:
  struct Batch {
    int rows;
    Kernel<TopKParams> score, select;
  };

  Batch batch_of(int rows) const {
    TopKParams p = params_;
    p.rows = rows;
    return {rows, score_kernel(p), select_kernel(p)};
  }

  std::optional<Batch> whole_, last_;
};

}  // namespace tilewright::indexer
