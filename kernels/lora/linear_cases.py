"""`lora_linear`: its error bound, and its benchmarks, which are `lora_apply`'s with the layer."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from types import ModuleType

import torch
from torch import Tensor

from kernels.lora import cases, reference
from kernels.lora.cases import SUM_ERROR, Batch, Layer, rounding_error
from kernels.models import LLAMA_3_8B, Model
from kernels.workload import Benchmarks, Step, Workload


def random_weight(x: Tensor, columns: int) -> Tensor:
    """Signed, and scaled so that the bare layer's output is about as large as x."""
    return x.new_empty(columns, x.shape[1]).normal_(0, max(x.shape[1], 1) ** -0.5)


def error_bound(
    x: Tensor,
    weight: Tensor,
    a: Sequence[Tensor],
    b: Sequence[Tensor],
    ids: Tensor,
    scale: float | Tensor = 1.0,
    bias: Tensor | None = None,
    ranks: Tensor | None = None,
) -> Tensor:
    """For each element. The layer or its update may be rounded before the two are added."""
    bare = reference.bare(x, weight, bias)
    terms = reference.bare(x.abs(), weight.abs(), None if bias is None else bias.abs())
    bare_error = rounding_error(bare, SUM_ERROR * terms, x.dtype)

    hidden = reference.shrink(x, a, ids, scale, ranks)
    hidden_error = cases.shrink_error(x, a, ids, scale, ranks)
    hidden_error = rounding_error(hidden, hidden_error, x.dtype, range_of=torch.float32)
    update_error = cases.expand_error(hidden, hidden_error, b, bare, ids, 0, ranks)
    update = reference.expand(hidden, b, torch.zeros_like(bare), ids, 0, True, ranks)
    rounded_update = SUM_ERROR * terms + rounding_error(update, update_error, x.dtype)
    error = torch.maximum(bare_error + update_error, rounded_update)
    error = rounding_error(reference.expand(hidden, b, bare, ids, 0, True, ranks), error, x.dtype)
    return torch.where(((ids >= 0) & (ids < len(b[0])))[:, None], error, bare_error)


def workload(model: Model, rank: int, batch: Batch, device: torch.device) -> Workload:
    """The four projections of one layer, with their adapters. Each has a `weight` and no `y`."""
    adapters, tokens = cases.workload(model, rank, batch, device), len(batch.ids)
    weights = sum(k * sum(widths) for k, widths in model.projections.values())
    read = sum(k for k, _ in model.projections.values())
    written = sum(sum(widths) for _, widths in model.projections.values())
    counted = int((batch.ids >= 0).sum()) * (read + 2 * written)  # of x and y, by `adapters`

    def inputs() -> Layer:
        layer: Layer = adapters.inputs()
        for one in layer.projections:
            one["weight"] = random_weight(one["x"], one.pop("y").shape[1])
        return layer

    def ours(tilewright: ModuleType, layer: Layer, backend: str | None) -> Step:
        plan = tilewright.LoraPlan(batch.slots, tokens, device)
        plan.update(layer.ids)
        linear = partial(tilewright.lora_linear, plan=plan, ranks=layer.ranks, backend=backend)
        return lambda: [linear(**projection) for projection in layer.projections]

    def plain(layer: Layer) -> Step:
        add = cases.plain_update(batch, device)

        def project(x: Tensor, weight: Tensor, a: list[Tensor], b: list[Tensor]) -> Tensor:
            return add(x, a, b, x @ weight.T)

        return lambda: [project(**projection) for projection in layer.projections]

    return replace(
        adapters,
        bytes_moved=adapters.bytes_moved + 2 * (weights + tokens * (read + written) - counted),
        bytes_held=adapters.bytes_held + 2 * weights,
        flops=adapters.flops + 2 * tokens * weights,
        inputs=inputs,
        ours=ours,
        plain=plain,
        expected=lambda layer: [reference.linear(**x, ids=layer.ids) for x in layer.projections],
    )


BENCHMARKS: Benchmarks = {
    f"linear_{name}": partial(workload, LLAMA_3_8B, *batch) for name, batch in cases.BATCHES.items()
}
