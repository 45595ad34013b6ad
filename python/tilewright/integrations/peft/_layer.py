"""What stands in for the `forward` of an adapted module during a call of the model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from tilewright.integrations.peft._batch import Batch
from tilewright.integrations.peft._sites import Site

Patch = tuple[dict[str, Any], str, object]  # an object's attributes, a name, and its value
Forward = Callable[..., Any]

DTYPES = (torch.bfloat16, torch.float16, torch.float32)


class Layer:
    """Passes the names to PEFT: one for each row, or for each token if the rows are flattened."""

    def __init__(self, module: Any, site: Site) -> None:
        self.module = module
        self.site = site

    def patch(self, batch: Batch) -> Patch:
        # PEFT passes the names with a hook, which would put each call on torch's slow path.
        return vars(self.module), "forward", partial(self.forward, self.module.forward, batch)

    def forward(self, own: Forward, batch: Batch, /, *args: Any, **kwargs: Any) -> Any:
        if "adapter_names" not in kwargs:
            x, names = args[0] if args else None, batch.names
            if isinstance(x, Tensor) and x.dim() == 2 and x.is_floating_point():
                tokens = self.site.tokens_per_row(x, len(names))
                if tokens is None:
                    sites = self.site.sites
                    if (sites.block_input or sites.mixture) and self._is_bare(batch):
                        return self.module.base_layer(*args, **kwargs)
                    if not self.site.trust_expert(x, len(names)):
                        self.site.refuse_layout(x, len(names))
                else:
                    names = batch.repeated(tokens)
            kwargs["adapter_names"] = names
        return own(*args, **kwargs)

    def _is_bare(self, batch: Batch) -> bool:
        module = self.module
        if not isinstance(module, LoraLayer) or module.merged:
            return False
        return not any(name in module.lora_A for name in batch.adapters)


def needs_gradients(layer: nn.Module, *inputs: Tensor) -> bool:
    return torch.is_grad_enabled() and any(x.requires_grad for x in (*inputs, *layer.parameters()))


def inner_forward(module: nn.Module) -> str:
    """The attribute that does the work. Under a device map, `forward` moves tensors around it."""
    return "_old_forward" if "_old_forward" in vars(module) else "forward"


@contextmanager
def patched(patches: list[Patch]) -> Iterator[None]:
    """Set attributes for a while, without the cost of `nn.Module.__setattr__`."""
    before = [state.get(name) for state, name, _ in patches]
    try:
        for state, name, value in patches:
            state[name] = value
        yield
    finally:
        for (state, name, _), value in zip(patches, before, strict=True):
            if value is None:
                state.pop(name, None)
            else:
                state[name] = value
