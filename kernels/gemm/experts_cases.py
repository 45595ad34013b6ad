"""Layers of experts and their inputs, shared by the tests and the benchmarks."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from kernels.gemm import experts_reference as reference
from kernels.gemm.cases import BF16, E4M3, NAMES, Inputs
from kernels.workload import Benchmarks, Step, Workload

_BLOCK = 128


@dataclass(frozen=True)
class Case:
    tokens: int
    experts: int = 3  # on this device
    top_k: int = 2
    hidden: int = 256
    inner: int = 128
    fp8: bool = False
    ranks: int = 1  # above 1, there are this many times the experts, and an `expert_map`
    dtype: torch.dtype = BF16
    activation: str = "silu"

    def __str__(self) -> str:
        shape = (
            f"t{self.tokens}_{self.top_k}of{self.experts}x{self.ranks}_{self.hidden}x{self.inner}"
        )
        return f"{shape}_{NAMES[self.dtype]}{'_fp8' * self.fp8}_{self.activation}"


def route(case: Case, generator: torch.Generator) -> Inputs:
    """`topk_ids`, by a log-normal popularity, and any `expert_map`."""
    count, device = case.experts * case.ranks, generator.device
    noise = torch.rand(case.tokens, count, generator=generator, device=device)
    popularity = 0.7 * torch.randn(count, generator=generator, device=device)
    inputs = {"topk_ids": (popularity - (-noise.log()).log()).topk(case.top_k).indices.int()}
    if case.ranks > 1:
        order = torch.randperm(count, generator=generator, device=device)
        inputs["expert_map"] = torch.where(order < case.experts, order, -1).int()
    return inputs


def make_inputs(case: Case, device: torch.device, seed: int = 0) -> Inputs:
    """`out` is among them, full of NaN. Gates have a spread of about 1."""
    generator = torch.Generator(device).manual_seed(seed)
    normal = partial(torch.randn, generator=generator, device=device)
    x = normal(case.tokens, case.hidden, dtype=case.dtype)
    inputs: Inputs = {"x": x, "out": torch.full_like(x, torch.nan), "activation": case.activation}
    inputs |= route(case, generator) | {"topk_weights": normal(case.tokens, case.top_k)}
    for name, n, k in ("gate_up", 2 * case.inner, case.hidden), ("down", case.hidden, case.inner):
        values, size = normal(case.experts, n, k, dtype=case.dtype), max(k, 1) ** -0.5
        inputs[name] = values.mul_(32).to(E4M3) if case.fp8 else values.mul_(size)
        if case.fp8:
            exponents = normal(case.experts, n // _BLOCK, k // _BLOCK) / 2
            inputs[f"scale_{name}"] = exponents.exp2() * (size / 32)
    return inputs


def _plain(inputs: Inputs) -> Step:
    """One MLP for each expert, whose tokens the host knows. fp8 is widened beforehand."""
    x, experts = inputs["x"], range(len(inputs["down"]))

    def widened(name: str) -> Tensor:
        if (scales := inputs.get(f"scale_{name}")) is None:
            return inputs[name]
        blocks = inputs[name].to(BF16).unflatten(2, (-1, _BLOCK)).unflatten(1, (-1, _BLOCK))
        return blocks.mul_(scales[:, :, None, :, None]).view(inputs[name].shape)

    gate_up, down = widened("gate_up"), widened("down")
    pairs = [(inputs["topk_ids"] == expert).nonzero(as_tuple=True) for expert in experts]
    busy = [expert for expert in experts if len(pairs[expert][0])]

    def step() -> Tensor:
        out = torch.zeros_like(x, dtype=torch.float32)
        for expert in busy:
            gates, values = (x[pairs[expert][0]] @ gate_up[expert].T).chunk(2, dim=1)
            parts = (torch.nn.functional.silu(gates) * values) @ down[expert].T
            out.index_add_(
                0, pairs[expert][0], parts * inputs["topk_weights"][pairs[expert]][:, None]
            )
        return out.to(x.dtype)

    return step


def workload(case: Case, device: torch.device) -> Workload:
    rows, values = case.tokens * case.top_k, 3 * case.hidden * case.inner
    expert_bytes = values * (1 if case.fp8 else 2)
    return Workload(
        bytes_moved=min(rows, case.experts) * expert_bytes + 4 * case.tokens * case.hidden,
        bytes_held=case.experts * expert_bytes + 4 * rows * case.hidden,
        flops=2 * rows * values,
        inputs=partial(make_inputs, case, device),
        ours=lambda tilewright, inputs, backend: partial(
            tilewright.moe_experts, **inputs, backend=backend
        ),
        plain=_plain,
        expected=partial(reference.moe_experts, dtype=case.dtype),
        tolerance=8e-2 if case.fp8 else 1e-2,  # plain PyTorch does not quantise activations
        dtype=E4M3 if case.fp8 else case.dtype,
    )


# Qwen3-30B-A3B.
BENCHMARKS: Benchmarks = {
    f"experts_{name}_t{tokens}": partial(workload, Case(tokens, 128, 8, 2048, 768, name == "e4m3"))
    for name in ("bf16", "e4m3")
    for tokens in (1, 4096)
}
