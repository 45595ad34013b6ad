"""`lora_shrink` and `lora_expand` as vLLM calls its own."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tilewright._runtime.checks import Checker
from tilewright.integrations.vllm._lora.routing import Routing


class LoRAKernelMeta:
    """A step's grouping of tokens by adapter. Unlike vLLM's, preparing it does not sync."""

    def __init__(self, routing: Routing) -> None:
        self._routing = routing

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
        return LoRAKernelMeta(Routing(max_loras, max_num_tokens, device, backend))

    def prepare_tensors(self, token_lora_mapping: Tensor) -> None:
        """Take each token's slot, or -1 for the base model."""
        self._routing.update(token_lora_mapping)

    def meta_args(
        self, token_nums: int, specialize_active_lora: bool = False
    ) -> tuple[Routing, int]:
        """What to unpack into the kernels' arguments. `specialize_active_lora` has no effect."""
        return self._routing, token_nums


def lora_shrink(
    inputs: Tensor,
    lora_a_weights: Sequence[Tensor],
    output_tensor: Tensor,
    routing: Routing,
    token_nums: int,
    scaling: float,
) -> None:
    """Overwrite `output_tensor` [S, T, R]. `routing` and `token_nums` come from `meta_args`."""
    _check(Checker("lora_shrink"), "inputs", inputs, routing, token_nums)
    routing.shrink(inputs, lora_a_weights, output_tensor, scaling)


def lora_expand(
    inputs: Tensor,
    lora_b_weights: Sequence[Tensor],
    output_tensor: Tensor,
    routing: Routing,
    token_nums: int,
    offset_start: int = 0,
    add_inputs: bool = False,
) -> None:
    """Write the slices into `output_tensor` from column `offset_start`, or add them to it."""
    _check(Checker("lora_expand"), "output_tensor", output_tensor, routing, token_nums)
    routing.expand(inputs, lora_b_weights, output_tensor, offset_start, add_inputs)


def _check(check: Checker, name: str, rows: object, routing: object, token_nums: int) -> None:
    if not isinstance(routing, Routing):
        check.wrong_type("the metadata", "from our LoRAKernelMeta", type(routing).__name__)
    if not isinstance(rows, Tensor):
        check.wrong_type(name, "a tensor", type(rows).__name__)
    if rows.dim() != 2 or rows.shape[0] != token_nums:
        check.wrong_value(name, f"a matrix of token_nums = {token_nums} rows", list(rows.shape))
