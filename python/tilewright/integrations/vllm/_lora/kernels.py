"""`lora_shrink` and `lora_expand` as vLLM calls its own."""

from collections.abc import Sequence

import torch
from torch import Tensor

import tilewright
from tilewright._runtime.checks import Checker


class LoRAKernelMeta:
    """A step's grouping of tokens by adapter. Unlike vLLM's, preparing it does not sync."""

    def __init__(self, plan: tilewright.LoraPlan, backend: str | None) -> None:
        self._plan, self._backend = plan, backend

    @staticmethod
    def make(
        max_loras: int,
        max_num_tokens: int,
        device: torch.device | str,
        captured_lora_counts: list[int] | None = None,
        *,
        backend: str | None = None,
    ) -> "LoRAKernelMeta":
        """`captured_lora_counts` has no effect: our grids suit any number of active adapters."""
        Checker("LoRAKernelMeta.make").backend(backend)
        plan = tilewright.LoraPlan(max_loras, max_num_tokens, device, elastic=True)
        return LoRAKernelMeta(plan, backend)

    def prepare_tensors(self, token_lora_mapping: Tensor) -> None:
        """Take each token's slot, or -1 for the base model."""
        self._plan.update(token_lora_mapping, backend=self._backend)

    def meta_args(
        self, token_nums: int, specialize_active_lora: bool = False
    ) -> tuple["LoRAKernelMeta", int]:
        """What to unpack into the kernels' arguments. `specialize_active_lora` has no effect."""
        return self, token_nums


def lora_shrink(
    inputs: Tensor,
    lora_a_weights: Sequence[Tensor],
    output_tensor: Tensor,
    meta: LoRAKernelMeta,
    token_nums: int,
    scaling: float,
) -> None:
    """Overwrite `output_tensor` [S, T, R]. `meta` and `token_nums` come from `meta_args`."""
    _check(Checker("lora_shrink"), "inputs", inputs, meta, token_nums)
    plan, backend = meta._plan, meta._backend
    tilewright.lora_shrink(inputs, lora_a_weights, output_tensor, plan, scaling, backend=backend)


def lora_expand(
    inputs: Tensor,
    lora_b_weights: Sequence[Tensor],
    output_tensor: Tensor,
    meta: LoRAKernelMeta,
    token_nums: int,
    offset_start: int = 0,
    add_inputs: bool = False,
) -> None:
    """Write the slices into `output_tensor` from column `offset_start`, or add them to it."""
    _check(Checker("lora_expand"), "output_tensor", output_tensor, meta, token_nums)
    operands = inputs, lora_b_weights, output_tensor
    tilewright.lora_expand(*operands, meta._plan, offset_start, add_inputs, backend=meta._backend)


def _check(check: Checker, name: str, rows: object, meta: object, token_nums: int) -> None:
    if not isinstance(meta, LoRAKernelMeta):
        check.wrong_type("the metadata", "from our LoRAKernelMeta", type(meta).__name__)
    if not isinstance(rows, Tensor):
        check.wrong_type(name, "a tensor", type(rows).__name__)
    if rows.dim() != 2 or rows.shape[0] != token_nums:
        check.wrong_value(name, f"a matrix of token_nums = {token_nums} rows", list(rows.shape))
