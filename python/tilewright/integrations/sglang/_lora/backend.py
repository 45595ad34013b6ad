"""SGLang's default LoRA back end, with our kernels in the layers that we have adopted."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.lora.backend.chunked_backend import ChunkedSgmvLoRABackend
from sglang.srt.lora.utils import generate_sequence_lengths
from torch import Tensor

from tilewright import LoraPlan

_LEAST_CAPACITY = 64


def capacity_for(tokens: int) -> int:
    """A power of two, which leaves room for the rows that SGLang pads a step with."""
    return max(_LEAST_CAPACITY, 1 << (tokens - 1).bit_length())


class Backend(ChunkedSgmvLoRABackend):  # type: ignore[misc]
    """Names and order of arguments are SGLang's. All that its own kernels need is still prepared.

    Each of its `LoRABatchInfo` gets a plan. So the plans that CUDA graphs read, of decode and of
    prefill, stay in place as their other inputs do, and an eager step has a new one.
    """

    serves_linear_layers = False
    _last_decode: tuple[tuple[float, ...], ...] | None = None

    def prepare_lora_batch(
        self,
        forward_batch: Any,
        weight_indices: list[int],
        lora_ranks: list[int],
        scalings: list[float],
        use_cuda_graph: bool,
        use_prefill_cuda_graph: bool = False,
    ) -> None:
        """A decode's graph mostly has the adapters of the step before, and so needs nothing."""
        routing = weight_indices, lora_ranks, scalings
        is_graphed = use_cuda_graph and forward_batch.forward_mode.is_decode()
        decode = (tuple(weight_indices), tuple(lora_ranks), tuple(scalings)) if is_graphed else None
        # An idle step drops `batch_info`, and a new capture replaces the graph's.
        if decode and decode == self._last_decode and self.batch_info is self.cuda_graph_batch_info:
            return
        self._last_decode = None
        super().prepare_lora_batch(forward_batch, *routing, use_cuda_graph, use_prefill_cuda_graph)
        if self.serves_linear_layers:
            slots = [slot if lora_ranks[slot] else -1 for slot in weight_indices]
            self._route(slots, generate_sequence_lengths(forward_batch, device="cpu"))
        self._last_decode = decode

    def _route(self, slots: list[int], lengths: Tensor) -> None:
        batch = self.batch_info
        if not batch.use_cuda_graph and all(slot < 0 for slot in slots):
            batch.tilewright_plan = None  # but graphs are captured with no adapter, and need one
            return
        if "tilewright_plan" not in vars(batch):
            sizes = self.max_device_loras, capacity_for(len(batch.permutation))
            batch.tilewright_plan = LoraPlan(*sizes, self.device, elastic=True)
        ids = torch.tensor(slots, dtype=torch.int32, device="cpu").repeat_interleave(lengths)
        batch.tilewright_plan.update(ids.pin_memory().to(self.device, non_blocking=True))

    def forward_with_base(
        self,
        layer: Any,
        x: Tensor,
        base_fn: Callable[[], Tensor],
        lora_a: Tensor,
        lora_b: Tensor,
        output_offset: Tensor,
        offsets: tuple[int, ...],
        *,
        all_reduce: Callable[[Tensor], Tensor] | None = None,
        kind: str = "linear",
        pruned_batch_info: Any = None,
    ) -> Tensor:
        form, batch = getattr(layer, "tilewright_lora", None), self.batch_info
        if form and batch.tilewright_plan is None:
            y = base_fn()
        elif form and len(x) <= batch.tilewright_plan.max_tokens:
            y = form(layer, x, base_fn, lora_a, _slices(lora_b, offsets), batch)
        else:
            operands = layer, x, base_fn, lora_a, lora_b, output_offset, offsets
            y = super().forward_with_base(*operands, kind=kind, pruned_batch_info=pruned_batch_info)
        # Every device has the whole of B, so one sum does for the layer and its LoRA.
        return all_reduce(y) if all_reduce else y


def _slices(b: Tensor, offsets: tuple[int, ...]) -> tuple[Tensor, ...]:
    return b.tensor_split(offsets[1:-1], dim=1)
