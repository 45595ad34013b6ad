// Binds a `TopK` of topk/calls.py to its kernels.
#pragma once

#include "csrc/common/cuda/host/binding.h"
#include "csrc/indexer/cuda/topk/params.h"

namespace tilewright::indexer {

// The queries go in batches that share one scratch tensor.
class TopK : public Binding<TopKParams> {
 public:
  TopK(const Record& call, const Record& given) : Binding(call) {
    TopKParams& p = params_;
    const Tensor q = bind(p.q, "q");
    p.tokens = q.size(0), p.heads = q.size(1), p.q.length = p.keys.length = q.size(2);
    p.q.in_vectors = given.get<bool>("q_in_vectors");
    bind(p.q_scale, "q_scale"), bind(p.head_weights, "head_weights");
    bind(p.lengths, "seq_lens"), bind(p.bounds, "cu_seqlens_q");
    p.sequences = bind(p.table, "block_table").size(0);
    p.new_tokens = p.tokens / std::max(p.sequences, 1);
    p.top_k = bind(p.indices, "indices").size(1);
    p.return_slots = call.get<bool>("return_slots");
    p.room = given.get("room");
    bind_cache(given);
    bind_batches(given["plan"]);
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

  // `keys` and `scales` are views of the call's one or two caches.
  void bind_cache(const Record& given) {
    TopKParams& p = params_;
    const TensorLayout keys(given["keys"]), scales(given["scales"]);
    const Tensor cache = bind(p.keys.data, tensor("k_cache")), apart = tensor("k_scale_cache");
    p.blocks = keys.size(0), p.page = p.room ? keys.size(1) : 1;
    bind(p.key_scales.data, apart ? apart : cache, apart ? 0 : keys.size(1) * keys.size(2));
    for (int axis = 0; axis < 3; ++axis)
      p.keys.strides[axis] = keys.stride(axis), p.key_scales.strides[axis] = scales.stride(axis);
    p.keys.in_vectors = given.get<bool>("keys_in_vectors");
    if ((p.keys_in_copy = given.get("keys_in_copy"))) {
      bind(p.key_map, cache,
           map_matrices(1, {p.blocks, p.page, p.keys.length}, keys.stride(0), keys.stride(1),
                        p.keys_in_copy));
    }
  }

  void bind_batches(const Record& plan) {
    TopKParams& p = params_;
    p.rows = plan.get("rows"), p.pitch = plan.get("pitch");
    p.num_sms = plan.get("num_sms");
    const Tensor memory = bind(p.radix_keys, scratch(p.rows * plan.get<int64_t>("row_bytes")));
    bind(p.marks, memory, sizeof(RadixKey) * p.rows * p.pitch);
    const auto batch_of = [&](int rows) {
      TopKParams batch = p;
      batch.rows = rows;
      return Batch{rows, score_kernel(batch), select_kernel(batch, plan.get("cluster"))};
    };
    whole_ = batch_of(p.rows), last_ = batch_of((p.tokens - 1) % p.rows + 1);
  }

  std::optional<Batch> whole_, last_;
};

}  // namespace tilewright::indexer
