"""The forward of a transformers module of experts, with each row's adapters on their weights.

Its implementations all compute the same, but none lets us between its two products.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from tilewright import lora_moe_apply
from tilewright.integrations.peft._batch import Batch
from tilewright.integrations.peft._layer import Forward, Layer, Patch, inner_forward
from tilewright.integrations.peft._sites import Site
from tilewright.integrations.peft._stacks import Stacks

_INTERFACE = "transformers.integrations.moe"
_PROJECTIONS = {"gate_up_proj", "up_proj", "down_proj"}
# What we know its implementations to read from a module. Anything else must be switched off.
_KNOWN_STATE = {
    *_PROJECTIONS,
    *(f"{name}_bias" for name in _PROJECTIONS),
    *("act_fn", "num_experts", "has_gate", "has_bias", "is_transposed", "has_post_expert_norm"),
}


class ExpertsLayer(Layer):
    """Stands in for the module within the `ParamWrapper`s, which put their stacks in `running`."""

    def __init__(self, module: nn.Module, site: Site, running: dict[str, Stacks]) -> None:
        super().__init__(module, site)
        self._running = running

    def patch(self, batch: Batch) -> Patch:
        slot = inner_forward(self.module)
        return vars(self.module), slot, partial(self.forward, getattr(self.module, slot), batch)

    def forward(self, own: Forward, batch: Batch, /, *args: Any, **kwargs: Any) -> Any:
        if not self._running:
            return own(*args, **kwargs)
        self._require_served(own)
        if len(args) != 3 or kwargs or args[0].dim() != 2 or args[1].dim() != 2:
            self.site.refuse("it is not called with just the tokens, their experts and weights")
        x, chosen, weights = args
        if self.site.tokens_per_row(x, len(batch.names)) is None:
            self.site.refuse_layout(x, len(batch.names))
        y = self._run_pairs(batch, x, chosen)
        return (y * weights.unsqueeze(-1)).sum(1).to(x.dtype)

    def _run_pairs(self, batch: Batch, x: Tensor, chosen: Tensor) -> Tensor:
        """What each of a token's experts makes of it: [T, top_k, width]."""
        module = self.module
        count = module.down_proj.shape[0]
        experts, order = chosen.flatten().sort()
        sources = order // chosen.shape[1]
        every = torch.arange(count, dtype=experts.dtype, device=experts.device)
        ends = torch.searchsorted(experts, every, right=True, out_int32=True)
        plan = batch.plan_experts(x.shape[0], sources, experts, count)

        def project(name: str, rows: Tensor) -> Tensor:
            weight = getattr(module, name)
            rows = rows.to(weight.dtype)
            y = _grouped_mm(rows, weight if module.is_transposed else weight.mT, ends)
            if module.has_bias:
                y += getattr(module, f"{name}_bias")[experts]
            if stacks := self._running.get(name):
                stacks.fill(like=y)
                operands = rows, [stacks.a], [stacks.b], y.unsqueeze(1), plan, stacks.scales
                lora_moe_apply(*operands, ranks=stacks.ranks, backend=batch.backend)
            return y

        rows = x.index_select(0, sources)
        if module.has_gate:
            hidden = module._apply_gate(project("gate_up_proj", rows))
        else:
            hidden = module.act_fn(project("up_proj", rows))
        y = project("down_proj", hidden)
        if vars(module).get("has_post_expert_norm"):
            y = module._apply_post_expert_norm(y, experts)
        return torch.empty_like(y).index_copy_(0, order, y).unflatten(0, chosen.shape)

    def _require_served(self, own: Forward) -> None:
        module, refuse = self.module, self.site.refuse
        forward, kind = type(module).forward, type(module).__name__
        namespace = getattr(forward, "__globals__", {})
        if namespace.get("__name__") != _INTERFACE:
            refuse(f"{kind} does not use transformers' interface for experts")
        if getattr(own, "__func__", None) is not forward:
            refuse(f"something has replaced the forward of {kind}")
        if unknown := self._running.keys() - _PROJECTIONS:
            refuse(f"{', '.join(sorted(unknown))} is not a projection of the experts")
        state = vars(module)
        if state.get("_hf_device_mesh") is not None or state.get("_is_expert_parallel"):
            refuse("its experts are sharded over several processes")
        for name in _unknown_names(namespace["batched_mm_experts_forward"]):
            value = state.get(name, module._parameters.get(name, module._modules.get(name)))
            if value is not None and value is not False:
                refuse(f"transformers heeds its {name}, which we do not know")


@cache
def _unknown_names(implementation: Callable[..., Any]) -> set[str]:
    return set(implementation.__code__.co_names) - _KNOWN_STATE


def _grouped_mm(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """Each expert's run of `rows`, which stops at its entry in `ends`, times its [K, N] weight."""
    sizes = (weights.shape[1] | weights.shape[2]) * weights.itemsize
    if (sizes | weights.data_ptr()) % 16 == 0 and _has_grouped_mm(rows.device):
        return nn.functional.grouped_mm(rows, weights, offs=ends)
    runs = rows.tensor_split(ends[:-1].tolist())
    return torch.cat([run @ weight for run, weight in zip(runs, weights, strict=True)]).to(rows)


@cache
def _has_grouped_mm(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu"
