"""A step's indexer metadata, as the arguments of `indexer_topk`."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Rows(NamedTuple):
    """Those of one call."""

    rows: slice
    block_table: Tensor
    seq_lens: Tensor
    cu_seqlens_q: Tensor | None


def obstacle(metadata: Any) -> str | None:
    """Why we cannot follow it, if we cannot."""
    decode, prefill = metadata.decode, metadata.prefill
    if decode and (
        decode.requires_padding or decode.seq_lens.numel() != metadata.num_decode_tokens
    ):
        return "its decodes are of unequal lengths"
    if getattr(prefill, "shardq_split", None) is not None:
        return "its queries are dealt out by ShardQ"
    return None


class Batch:
    """All layers share it. What a graph may capture is only views of vLLM's own buffers."""

    def __init__(self, metadata: Any, page: int) -> None:
        self.metadata, self._shard = metadata, _row_shard(metadata)
        self.calls = [*_decodes(metadata), *self._prefills(page)]

    def exchange(self, indices: Tensor, top_k: int) -> None:
        if self._shard:
            self._shard.exchange_topk(indices, top_k)

    def _prefills(self, page: int) -> Iterator[Rows]:
        """Each row of a chunk has the range of its keys among those of the chunk's requests."""
        for chunk in self.metadata.prefill.chunks if self.metadata.prefill else []:
            own = chunk.token_start, chunk.token_end, chunk.cu_seqlen_ks, chunk.cu_seqlen_ke
            if narrowed := self._shard.narrow(chunk) if self._shard else own:
                start, end, first_keys, end_keys = narrowed
                bounds = torch.searchsorted(first_keys, chunk.cu_seq_lens, out_int32=True)
                lengths = (end_keys - first_keys)[bounds[1:] - 1]
                table = chunk.block_table[:, : -(-chunk.max_seqlen_k // page)]
                yield Rows(slice(start, end), table, lengths.where(bounds.diff() > 0, 0), bounds)


def _decodes(metadata: Any) -> Iterator[Rows]:
    if decode := metadata.decode:
        lengths = decode.seq_lens[:, -1]  # it has a column for each draft
        table = decode.block_table[: len(lengths)]
        yield Rows(slice(metadata.num_decode_tokens), table, lengths, None)


def _row_shard(metadata: Any) -> Any:
    """Under tensor parallelism, each rank may select for a share of a long prefill's rows."""
    if getattr(metadata.prefill, "row_shard_sizes", None) is None:
        return None
    from vllm.model_executor.layers.sparse_attn_indexer import PrefillRowShard

    return PrefillRowShard.from_metadata(metadata.prefill, metadata.num_decode_tokens)
