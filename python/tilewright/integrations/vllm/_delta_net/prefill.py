"""The rule over a step's prompts, in place in vLLM's pool of states. This needs no vLLM.

For its prefix cache, vLLM may want a prompt's state at a token midway: a checkpoint. The first pass
then stops there, and a second takes the prompt's tail, which is shorter than a block of the cache.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tilewright import chunk_gated_delta_rule
from tilewright.integrations.vllm._transfer import to_device

NULL_ROW = 0  # of the pools: vLLM's padding


class _Pass(NamedTuple):
    bounds: Tensor
    rows: Tensor


class Prefill:
    """One step's passes, which serve every layer that shares its rows.

    Prompt n has the tokens from `bounds[n]` and the state in `rows[n]`, which counts as zeros
    unless `resumes[n]`. `cuts` has each prompt's length, and its checkpoint's offset or else 0.
    """

    def __init__(
        self, bounds: Tensor, rows: Tensor, resumes: Tensor, cuts: Sequence[tuple[int, int]] = ()
    ) -> None:
        self._fresh_rows = torch.where(resumes, NULL_ROW, rows).long()
        self._heads = _Pass(bounds, rows)
        self._tails: _Pass | None = None
        if any(0 < offset < length for length, offset in cuts):
            self._cut(rows, cuts)

    def _cut(self, rows: Tensor, cuts: Sequence[tuple[int, int]]) -> None:
        """In the first pass a tail is padding. In the second, the tails are packed together."""
        padding = len(cuts)
        ends, owners, tails, tail_owners = [0], [], [], []
        for prompt, (length, offset) in enumerate(cuts):
            start = ends[-1]
            if 0 < offset < length:
                ends += [start + offset, start + length]
                owners += [prompt, padding]
                tails.append(range(start + offset, start + length))
                tail_owners.append(prompt)
            else:
                ends.append(start + length)
                owners.append(prompt)
        if owners[-1] == padding:  # tokens past the last bound are padding, and cost no blocks
            del ends[-1], owners[-1]

        parts = [ends, owners, [0, *accumulate(map(len, tails))], tail_owners, *tails]
        sent = to_device(np.concatenate(parts), rows.device)
        sizes = [*map(len, parts[:4]), sum(map(len, tails))]
        bounds, head_owners, tail_bounds, tails_owners, tokens = sent.split(sizes)
        rows = torch.nn.functional.pad(rows, (0, 1), value=NULL_ROW)
        self._heads = _Pass(bounds, rows[head_owners])
        self._tails = _Pass(tail_bounds, rows[tails_owners])
        self._tail_tokens = tokens if len(tails) > 1 else slice(tails[0].start, tails[0].stop)

    def run(
        self,
        inputs: Sequence[Tensor],
        pool: Tensor,
        out: Tensor,
        options: dict[str, Any],
        save_checkpoints: Callable[[], None],
    ) -> None:
        """`inputs` are q, k, v, g and beta, with tokens first and no batch.

        `save_checkpoints` is called when each prompt that has one has that state in its row.
        """
        pool.index_fill_(0, self._fresh_rows, 0)
        _rule(self._heads, inputs, pool, out[None], options)
        save_checkpoints()
        if self._tails:
            tails = [tensor[self._tail_tokens] for tensor in inputs]
            out[self._tail_tokens] = _rule(self._tails, tails, pool, None, options)


def _rule(
    part: _Pass, inputs: Sequence[Tensor], pool: Tensor, out: Tensor | None, options: dict[str, Any]
) -> Tensor:
    q, k, v, g, beta = (tensor[None] for tensor in inputs)
    o, _ = chunk_gated_delta_rule(
        *(q, k, v, g, beta),
        initial_state=pool,
        cu_seqlens=part.bounds,
        state_indices=part.rows,
        out=out,
        **options,
    )
    return o[0]
