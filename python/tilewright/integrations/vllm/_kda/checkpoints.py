"""Cuts prompts where the prefix cache wants their states.

A first pass runs each prompt up to its checkpoint, or to its end if it has none. A second runs the
tails, which are shorter than a block of the cache.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from tilewright.integrations.vllm._transfer import to_device


class Cuts(NamedTuple):
    bounds: Tensor  # of each prompt's head, and then its tail if it has one
    rows: Tensor  # a head's is its prompt's number, and a tail is padding
    tail_owners: Tensor
    tail_bounds: Tensor  # of the tails, packed together
    tail_tokens: Tensor


def cuts_of(cu_seqlens: Tensor, offsets: Tensor) -> Cuts:
    """The step's metadata has both on the host, which spares a sync. Layers share the result."""
    from vllm.forward_context import get_forward_context, is_forward_context_available

    steps = get_forward_context().attn_metadata if is_forward_context_available() else None
    for step in steps.values() if isinstance(steps, dict) else ():
        checkpoint = getattr(step, "checkpoint", None)
        if getattr(checkpoint, "checkpoint_offsets", None) is offsets:
            known = vars(checkpoint)
            if "tilewright_cuts" not in known and known.get("offsets") and known.get("query_lens"):
                bounds = np.cumsum([0, *known["query_lens"]])
                known["tilewright_cuts"] = _cut(bounds, known["offsets"], offsets.device)
            if "tilewright_cuts" in known:
                return known["tilewright_cuts"]
    return _cut(cu_seqlens.tolist(), offsets.tolist(), offsets.device)


def _cut(bounds: ArrayLike, offsets: ArrayLike, device: torch.device) -> Cuts:
    bounds, offsets = np.asarray(bounds), np.asarray(offsets)
    ends = bounds[1:]
    cuts = np.where(offsets > 0, bounds[:-1] + offsets, ends)
    tails = np.flatnonzero(cuts < ends)
    parts = (
        np.insert(bounds, tails + 1, cuts[tails]),
        np.insert(np.arange(len(ends)), tails + 1, -1),
        tails,
        np.cumsum([0, *(ends - cuts)[tails]]),
        np.concatenate([*map(np.arange, cuts, ends)]),
    )
    return Cuts(*to_device(np.concatenate(parts), device).split([*map(len, parts)]))
