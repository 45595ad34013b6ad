"""The mixed-batch forward of one linear layer."""

from functools import cache, partial
from typing import Any

import torch
from peft.tuners.lora import Linear
from peft.tuners.lora import layer as lora_layer
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from tilewright import LoraPlan, lora_linear
from tilewright._runtime.checks import HALF_DTYPES
from tilewright.integrations._compatibility import Decline
from tilewright.integrations.peft._batch import BASE, Batch
from tilewright.integrations.peft._layer import DTYPES, Forward, Layer, needs_gradients, patched
from tilewright.integrations.peft._sites import Site
from tilewright.integrations.peft._stacks import Stacks
from tilewright.integrations.peft._watch import plain_parameters

_MIXED = "_mixed_batch_forward"


class LinearLayer(Layer):
    """The layer's own `forward` runs first, so PEFT deals with merged, disabled and DoRA adapters.

    If all that it does is to hand over to `_mixed_batch_forward`, for which we stand in, it is
    skipped for later inputs of that shape. A change to the adapters makes a new `LinearLayer`.
    Adapters that are more than `scale * B @ A` go through PEFT, beside the ones we serve.
    """

    def __init__(self, module: Linear, site: Site, stacks: Stacks, leave_to_peft: Decline) -> None:
        super().__init__(module, site)
        self._base = module.base_layer
        self._stacks = stacks
        self._leave_to_peft = leave_to_peft
        self._handed_over: object = None  # the kind of call in which it last did only that

    def forward(self, own: Forward, batch: Batch, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return super().forward(own, batch, *args, **kwargs)
        layer, kind = self.module, None
        if not kwargs and len(args) == 1 and type(x := args[0]) is Tensor:
            shape, rows = x.shape, len(batch.names)
            tokens = self.site.tokens_per_row(x, rows) if len(shape) == 2 else 1
            if tokens is not None:
                kind = (own, shape, x.dtype, rows, tokens, layer.disable_adapters, layer.merged)
                if kind == self._handed_over and not is_grad_enabled():
                    return self._serve(batch, x)
        served: list[Tensor] = []
        with patched([(vars(layer), _MIXED, partial(self._mixed, batch, served))]):
            y = super().forward(own, batch, *args, **kwargs)
        is_pefts = getattr(own, "__func__", None) is Linear.forward  # not a device map's
        if kind and is_pefts and list(map(id, served)) == [id(args[0]), id(y)]:
            self._handed_over = kind
        return y

    def _mixed(
        self,
        batch: Batch,
        served: list[Tensor],
        /,
        x: Tensor,
        *args: Any,
        adapter_names: list[str],
        **kwargs: Any,
    ) -> Tensor:
        """`served` gets the input and the output, if PEFT has no part in that."""
        if not self._can_serve(x, args, kwargs):
            return self._peft(x, *args, adapter_names=adapter_names, **kwargs)
        if adapter_names != batch.repeated(len(adapter_names) // max(len(batch.names), 1)):
            return self._peft(x, adapter_names=adapter_names)
        theirs = self._stacks.adapters.others
        if not theirs:
            served += x, self._serve(batch, x)
            return served[-1]
        for name, reason in theirs.items():
            self._leave_to_peft(f"adapter {name!r}, which {reason}")
        names = [name if name in theirs else BASE for name in adapter_names]
        return self._add_adapters(batch, x, self._peft(x, adapter_names=names))

    def _serve(self, batch: Batch, x: Tensor) -> Tensor:
        """One op launches faster than two, but base rows need the bits of torch's own GEMM."""
        if not batch.has_base and self._stacks.adapters.slots and x.dtype in HALF_DTYPES:
            parameters = None if "forward" in vars(self._base) else plain_parameters(self._base)
            if parameters and _may_fuse(x, parameters["weight"], parameters["bias"], batch.backend):
                return batch.run_linear(self._stacks, x, parameters["weight"], parameters["bias"])
        return self._add_adapters(batch, x, self._base(x))

    def _add_adapters(self, batch: Batch, x: Tensor, y: Tensor) -> Tensor:
        if self._stacks.adapters.slots:
            y = y.contiguous()
            batch.add_adapters(self._stacks, x, y)
        return y

    def _peft(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return Linear._mixed_batch_forward(self.module, x, *args, **kwargs)

    def _can_serve(self, x: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        unset = lora_layer.VARIANT_KWARG_KEYS  # PEFT passes these in every call, as None
        given = [name for name, value in kwargs.items() if value is not None or name not in unset]
        if given or args:
            self._leave_to_peft(f"layers that are given {', '.join(given) or 'more arguments'}")
            return False
        if type(x) is not Tensor or x.dim() < 2 or x.dtype not in DTYPES:
            self._leave_to_peft(f"inputs that are a {x.dim()}-D {type(x).__name__} of {x.dtype}")
            return False
        if needs_gradients(self.module, x):
            self._leave_to_peft("layers that need gradients; use torch.no_grad() for inference")
            return False
        return True


def _may_fuse(x: Tensor, weight: Tensor, bias: Tensor | None, backend: str | None) -> bool:
    """Whether `lora_linear` does all that calling the base layer would, with our CUDA GEMM."""
    if _global_forward_hooks or _global_forward_pre_hooks or torch.is_autocast_enabled("cuda"):
        return False
    device, (n, k) = x.device, weight.shape
    return (
        _has_our_gemm(device, backend)
        and (weight.dtype, weight.device, k) == (x.dtype, device, x.shape[-1])
        and (n | k) % 8 == 0
        and (bias is None or (type(bias) is torch.nn.Parameter and bias.dtype == x.dtype))
    )


@cache
def _has_our_gemm(device: torch.device, backend: str | None) -> bool:
    """It needs Hopper and prebuilt kernels. Any other GEMM of ours would be slower than torch's."""
    if backend not in (None, "cuda"):
        return False
    plan = LoraPlan(1, 64, device)
    plan.update(torch.zeros(64, dtype=torch.int32, device=device), backend="torch")
    x, weight, a, b = torch.zeros(4, 64, 64, dtype=torch.bfloat16, device=device)
    try:
        lora_linear(x, weight, [a[None]], [b[None]], plan, backend="cuda")
    except ValueError:
        return False
    return True
