"""The shapes that LoRA on experts is tested and timed at, its inputs, and its error bound."""

from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernels.lora import cases, moe_reference, reference
from kernels.lora.cases import Batch
from kernels.models import QWEN_3_30B, Moe
from kernels.workload import Benchmarks, Step, Workload


class Case(NamedTuple):
    tokens: int
    top_k: int
    adapters: int
    experts: int
    rank: int
    k: int
    widths: tuple[int, ...]
    dtype: torch.dtype = torch.bfloat16
    per_pair: bool = False  # whether x is [T, top_k, K], as for the down projection

    def __str__(self) -> str:
        widths, dtype = "+".join(map(str, self.widths)), str(self.dtype).removeprefix("torch.")
        plan = f"t{self.tokens}x{self.top_k}_l{self.adapters}_e{self.experts}"
        return f"{plan}_r{self.rank}_k{self.k}_n{widths}_{dtype}" + "_down" * self.per_pair


def random_routes(
    tokens: int, top_k: int, experts: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Each token's experts and their weights. Some experts are far more popular than others."""
    logits = torch.randn(tokens, experts, device=device) + 0.5 * torch.randn(experts, device=device)
    logits, chosen = logits.topk(top_k)
    return chosen.int(), logits.softmax(dim=1)


def random_operands(case: Case, device: torch.device) -> dict[str, Any]:
    """x, a, b and y, like those of the dense ops."""
    groups, pairs = (case.adapters, case.experts), (case.tokens, case.top_k)
    flat = cases.Case(*pairs, groups[0] * groups[1], case.rank, case.k, case.widths, case.dtype)
    dense = cases.random_operands(flat, device)
    x = dense["x"].unflatten(0, pairs)
    return {
        "x": x if case.per_pair else x[:, 0].contiguous(),
        "a": [a.unflatten(0, groups) for a in dense["a"]],
        "b": [b.unflatten(0, groups) for b in dense["b"]],
        "y": dense["y"].unflatten(0, pairs),
    }


def error_bound(dense: dict[str, Any], exact: Tensor, offset: int) -> Tensor:
    """Of each element of `exact`, which is `moe_reference.apply` of the same operands."""
    operands = [dense[name] for name in ("x", "a", "ids", "scale", "ranks")]
    hidden, dtype = reference.shrink(*operands), dense["y"].dtype
    error = cases.rounding_error(hidden, cases.shrink_error(*operands), dtype, torch.float32)
    rest = dense["b"], dense["y"], dense["ids"], offset, dense["ranks"]
    return cases.rounding_error(exact, cases.expand_error(hidden, error, *rest), dtype)


class Layer(NamedTuple):
    """A benchmark's inputs."""

    case: Case  # of the first projection
    ids: Tensor
    topk_ids: Tensor
    prefill: bool
    projections: list[dict[str, Any]]


def workload(model: Moe, rank: int, batch: Batch, device: torch.device) -> Workload:
    """A layer's sort and both of its projections. Every token has an adapter."""
    (k, width, experts, top_k), tokens, adapters = model, len(batch.ids), batch.slots
    gate_up = Case(tokens, top_k, adapters, experts, rank, k, (width, width))
    down = gate_up._replace(k=width, widths=(k,), per_pair=True)
    ids = batch.ids.to(device, torch.int32)
    topk_ids, topk_weights = random_routes(tokens, top_k, experts, device)
    groups = ids[:, None] * experts + topk_ids

    def inputs() -> Layer:
        weighted = random_operands(down, device) | {"topk_weights": topk_weights}
        return Layer(
            gate_up, ids, topk_ids, batch.prefill, [random_operands(gate_up, device), weighted]
        )

    def ours(tilewright: ModuleType, layer: Layer, backend: str | None) -> Step:
        plan = tilewright.MoeLoraPlan(adapters, experts, tokens, top_k, device)

        def step() -> list[Tensor]:
            plan.update(ids, topk_ids, backend=backend)
            for projection in layer.projections:
                tilewright.lora_moe_apply(**projection, plan=plan, backend=backend)
            return [projection["y"] for projection in layer.projections]

        return step

    def plain(layer: Layer) -> Step:
        members = {
            divmod(g, experts): (groups == g).nonzero().unbind(1) for g in groups.unique().tolist()
        }

        def project(
            x: Tensor,
            a: list[Tensor],
            b: list[Tensor],
            y: Tensor,
            topk_weights: Tensor | None = None,
        ) -> Tensor:
            for at, pairs in members.items():
                own = (
                    x[pairs[0]] if topk_weights is None else x[pairs] * topk_weights[pairs][:, None]
                )
                parts = [own.to(x.dtype) @ p[at].T @ q[at].T for p, q in zip(a, b, strict=True)]
                y[pairs] += torch.cat(parts, dim=1)
            return y

        return lambda: [project(**projection) for projection in layer.projections]

    def expected(layer: Layer) -> list[Tensor]:
        dense = partial(moe_reference.as_dense, groups=groups, experts=experts)
        updated = (moe_reference.apply(dense(**one)) for one in layer.projections)
        return [y.unflatten(0, groups.shape) for y in updated]

    weights = 3 * rank * (k + width)  # of a group
    rows = tokens * k + groups.numel() * (5 * width + 2 * k)
    return Workload(
        bytes_moved=2 * (len(groups.unique()) * weights + rows),
        bytes_held=2 * (adapters * experts * weights + rows),
        flops=2 * groups.numel() * weights,
        inputs=inputs,
        ours=ours,
        plain=plain,
        expected=expected,
        tolerance=5e-3,
    )


BENCHMARKS: Benchmarks = {
    f"moe_t{tokens}_l{adapters}_r{rank}": partial(
        workload, QWEN_3_30B, rank, cases.even_batch(tokens // length, length, adapters)
    )
    for tokens, length, adapters, rank in [
        (1, 1, 1, 16),
        (16, 1, 4, 16),
        (64, 1, 8, 32),
        (256, 1, 8, 16),
        (2048, 256, 4, 16),
        (8192, 512, 8, 64),
    ]
}
