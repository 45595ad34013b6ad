"""One layer's weights, laid out once for the back end that will read them."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from tilewright._runtime.checks import Checker
from tilewright._runtime.dispatch import import_backend, require_backend
from tilewright._runtime.selection import first_to_serve
from tilewright.ops.indexer import validate
from tilewright.ops.indexer.calls import PROLOG_BACKENDS, Plain

_NAME = "IndexerWeights.pack"


@dataclass(frozen=True, eq=False, repr=False)
class IndexerWeights:
    """What `indexer_prolog` needs of a layer. Make it with `pack`.

    `plain` serves the torch back end. `packed` is whatever the back end named `layout` added.
    """

    plain: Plain
    layout: str
    packed: list[Tensor]

    @classmethod
    def pack(
        cls,
        w_qb: Tensor,
        w_qb_scale: Tensor,
        wk: Tensor,
        w_proj: Tensor,
        ln_gamma: Tensor,
        ln_beta: Tensor,
        hadamard_q: Tensor | None,
        hadamard_k: Tensor | None,
        *,
        backend: str | None = None,
    ) -> "IndexerWeights":
        """Copy the weights, on their device, for the first back end that takes them.

        `w_qb` is int8 [rank, n * d] with fp32 `w_qb_scale` [n * d, 1]. `wk` [hidden, d] and
        `w_proj` [hidden, n] are bf16, and `ln_gamma` and `ln_beta` [d] bf16 or fp32. Each Hadamard
        matrix is any bf16 [d, d], or None for no product. Later changes to these have no effect.
        """
        check = Checker(_NAME)
        require_backend(check, backend)
        given = Plain(w_qb, w_qb_scale, wk, w_proj, ln_gamma, ln_beta, hadamard_q, hadamard_k)
        validate.weights(check, given)
        plain = Plain._make(map(_compact_copy, given))
        attempt = partial(_pack_for, plain=plain)
        return cls(plain, *first_to_serve(_NAME, PROLOG_BACKENDS, backend, wk.device, attempt))

    def __repr__(self) -> str:
        w = self.plain
        return (
            f"IndexerWeights(hidden={w.wk.shape[0]}, rank={w.w_qb.shape[0]}, "
            f"heads={w.w_proj.shape[1]}, head_dim={w.wk.shape[1]}, "
            f"layout={self.layout!r}, device={str(w.wk.device)!r})"
        )


def _compact_copy(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.detach().clone(memory_format=torch.contiguous_format)


def _pack_for(backend: str, plain: Plain) -> list[Tensor]:
    module = import_backend("tilewright.ops.indexer", backend)
    return list(module.pack(plain)) if hasattr(module, "pack") else []
