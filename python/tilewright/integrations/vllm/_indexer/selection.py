"""Stands in for `sparse_attn_indexer`, which scores the cache and selects from it."""

from collections.abc import Callable
from typing import Any

from vllm.forward_context import get_forward_context

import tilewright
from tilewright.integrations._compatibility import named_parameters
from tilewright.integrations.vllm._indexer import batch
from tilewright.integrations.vllm._report import report

# The only values of these that we serve.
_FIXED = {
    "q_scale": None,
    "skip_k_cache_insert": True,
    "use_pcp": False,
    "dcp_world_size": 1,
    "skip_topk_buffer_clear": True,
    "topk_backend": "auto",
}
_READ = {"k_cache_prefix", "kv_cache", "q_quant", "weights", "topk_tokens", "topk_indices_buffer"}
# These size vLLM's scratch memory, or matter only with other values of those above.
_IGNORED = {
    *("hidden_states", "k", "quant_block_size", "scale_fmt", "head_dim", "max_model_len"),
    *("total_seq_lens", "pcp_shard_decode_requests", "dense_mha_metadata_layer_name"),
    *("dcp_rank", "cp_kv_cache_interleave_size", "logits_dtype"),
}


class Selection:
    """Any call that we do not serve goes to vLLM's function."""

    def __init__(self, theirs: Callable[..., Any]) -> None:
        self.theirs = theirs
        self._parameters = named_parameters(theirs)
        self._batch: batch.Batch | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.serve(dict(zip(self._parameters, args, strict=False)) | kwargs)

    def serve(self, given: dict[str, Any]) -> Any:
        step = get_forward_context().attn_metadata
        if not isinstance(step, dict):  # a dummy run, in which vLLM reserves more than we need
            return self._decline(given)
        metadata = step[given["k_cache_prefix"]]
        if not metadata.decode and metadata.max_seq_len <= given["topk_tokens"]:
            return self._decline(given)  # its attention is then dense, and it does nothing
        if why := obstacle(given) or batch.obstacle(metadata):
            report.say_once(f"tilewright leaves the indexer to vLLM in a step where {why}")
            return self._decline(given)
        return self.select(given, metadata)

    def select(self, given: dict[str, Any], metadata: Any) -> Any:
        q, weights, pages = given["q_quant"], given["weights"], given["kv_cache"]
        indices, top_k = given["topk_indices_buffer"], given["topk_tokens"]
        current = self._batch
        if current is None or current.metadata is not metadata:
            current = self._batch = batch.Batch(metadata, pages.shape[1])
        for rows, table, lengths, bounds in current.calls:
            queries, out = (q[rows], None, weights[rows]), indices[rows, :top_k]
            tilewright.indexer_topk(*queries, pages, None, table, lengths, bounds, top_k, out=out)
        current.exchange(indices, top_k)
        return indices

    def _decline(self, given: dict[str, Any]) -> Any:
        """vLLM's prolog would have cleared the buffer for it, but ours does not."""
        return self.theirs(**given | {"skip_topk_buffer_clear": False})


def obstacle(given: dict[str, Any]) -> str | None:
    if unknown := given.keys() - _READ - _IGNORED - _FIXED.keys():
        return f"it is given {', '.join(sorted(unknown))}, which we do not know"
    for name, value in _FIXED.items():
        if name in given and (type(given[name]) is not type(value) or given[name] != value):
            return f"{name} is not {value}"
    return None
