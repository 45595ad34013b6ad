"""One layer's weights, laid out once for the back end that will read them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tilewright._runtime.backend import Deferred
from tilewright._runtime.checks import Checker
from tilewright._runtime.selection import first_to_serve
from tilewright.ops.indexer import ascend, validate
from tilewright.ops.indexer.calls import Plain
from tilewright.ops.indexer.cuda import launch as cuda

if TYPE_CHECKING:
    from tilewright.ops.indexer.triton import launch as triton
else:
    triton = Deferred("tilewright.ops.indexer.triton.launch")

_NAME = "IndexerWeights.pack"
# Each lays the weights out for the back end of that name, or raises `Declined`.
_PACKERS: dict[str, Callable[[Plain], list[Tensor]]] = {
    "cuda": cuda.pack,
    "triton": triton.pack,
    "ascend": ascend.pack,
    "torch": lambda plain: [],
}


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
        w_qb_scale: Tensor | None,
        wk: Tensor,
        w_proj: Tensor,
        ln_gamma: Tensor,
        ln_beta: Tensor,
        hadamard_q: Tensor | None,
        hadamard_k: Tensor | None,
        *,
        copy: bool = True,
        backend: str | None = None,
    ) -> "IndexerWeights":
        """Copy the weights, on their device, for the first back end that takes them.

        `w_qb` is [rank, n * d]: int8 with an fp32 `w_qb_scale` [n * d, 1], e4m3 with one for each
        block of 128 by 128, or bf16 with None. `wk` [hidden, d] and `w_proj` [hidden, n] are bf16,
        and `ln_gamma` and `ln_beta` [d] bf16 or fp32. Each Hadamard matrix is any bf16 [d, d], or
        None for no product. Later changes to these have no effect.

        With `copy=False`, calls read these very tensors, which must lie as the back end needs them.
        """
        check = Checker(_NAME)
        check.backend(backend)
        check.flag("copy", copy)
        given = Plain(w_qb, w_qb_scale, wk, w_proj, ln_gamma, ln_beta, hadamard_q, hadamard_k)
        validate.weights(check, given)
        plain = Plain._make(_taken(tensor, copy) for tensor in given)
        layout, packed = first_to_serve(
            _NAME, _PACKERS, backend, wk.device, lambda name: _PACKERS[name](plain)
        )
        if packed and not copy:
            _require_in_place(check, plain, layout, packed)
        return cls(plain, layout, packed)

    def __getstate__(self) -> dict[str, Any]:
        """With a bare tuple, so that a pickle names no private class."""
        return vars(self) | {"plain": tuple(self.plain)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, plain=Plain(*state["plain"]))

    def __repr__(self) -> str:
        w = self.plain
        return (
            f"IndexerWeights(hidden={w.wk.shape[0]}, rank={w.w_qb.shape[0]}, "
            f"heads={w.w_proj.shape[1]}, head_dim={w.wk.shape[1]}, "
            f"layout={self.layout!r}, device={str(w.wk.device)!r})"
        )


def _taken(tensor: Tensor | None, copy: bool) -> Tensor | None:
    if tensor is None:
        return None
    return tensor.detach().clone(memory_format=torch.contiguous_format) if copy else tensor.detach()


def _require_in_place(check: Checker, plain: Plain, layout: str, packed: list[Tensor]) -> None:
    for name, tensor in plain._asdict().items():
        if tensor is not None and not any(
            0 <= tensor.data_ptr() - one.data_ptr() < one.nbytes for one in packed
        ):
            expected = f"laid out as the {layout} back end reads it, if copy is False"
            check.wrong_value(name, expected, "a tensor that would have to be copied")
