"""Adapters on a module's parameter (`target_parameters`), which PEFT refuses in a mixed batch.

PEFT adds one adapter to the parameter for the length of a call. We leave the parameter as it is,
and add each row's adapter to the product that it is used in.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from tilewright.integrations.peft._batch import Batch
from tilewright.integrations.peft._layer import (
    DTYPES,
    Layer,
    Patch,
    inner_forward,
    needs_gradients,
)
from tilewright.integrations.peft._sites import Site
from tilewright.integrations.peft._stacks import Stacks

_CASTS = (Tensor.to, Tensor.type, Tensor.float, Tensor.contiguous)
_QUERIES = ("__get__", "size", "dim")


class ParameterLayer(Layer):
    """Stands in for a `ParamWrapper`. Those of one module are nested.

    While it runs, `running` has its stacks under the parameter's name, if they are needed.
    `unsupported` is how the installed releases differ from what we rely on, if they do.
    """

    def __init__(
        self,
        module: Any,
        site: Site,
        stacks: Stacks,
        running: dict[str, Stacks],
        unsupported: str | None,
    ) -> None:
        super().__init__(module, site)
        self._owner = module.get_base_layer()
        self._stacks = stacks
        self._running = running
        self._unsupported = unsupported

    def patch(self, batch: Batch) -> Patch:
        return vars(self.module), inner_forward(self.module), partial(self._forward, batch)

    @torch.compiler.disable
    def _forward(self, batch: Batch, /, *args: Any, **kwargs: Any) -> Any:
        wrapper, stacks = self.module, self._stacks
        if "adapter_names" in kwargs:  # from a call within this one. PEFT refuses these two
            return type(wrapper).forward(wrapper, *args, **kwargs)
        if wrapper.merged:
            LoraLayer._check_forward_args(wrapper, batch.names, adapter_names=batch.names)
        if wrapper.disable_adapters or not (stacks.adapters.slots or stacks.adapters.others):
            return wrapper.base_layer(*args, **kwargs)
        name = wrapper.parameter_name
        weight = getattr(self._owner, name)
        self._require_served(weight, [x for x in (*args, *kwargs.values()) if type(x) is Tensor])
        # An entry among the owner's attributes hides its parameter.
        table: dict[str, Any] = self._running if stacks.experts else vars(self._owner)
        table[name] = stacks if stacks.experts else _Weight.of(weight, self, batch)
        try:
            return wrapper.base_layer(*args, **kwargs)
        finally:
            del table[name]

    def _require_served(self, weight: Tensor, inputs: list[Tensor]) -> None:
        refuse = self.site.refuse
        if self._unsupported:
            refuse(f"in these releases of PEFT and transformers, {self._unsupported}")
        for name, reason in self._stacks.adapters.others.items():
            refuse(f"adapter {name!r} {reason}")
        if type(weight) is not nn.Parameter or weight.dtype not in DTYPES:
            kind = f"{type(weight).__name__} of {weight.dtype}"
            refuse(f"{self.module.parameter_name} is a {kind}, not a plain fp32, fp16 or bf16 one")
        if needs_gradients(self.module, *inputs):
            refuse("they need gradients; use torch.no_grad() for inference")

    def linear(self, batch: Batch, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if x.dim() < 2 or self.site.tokens_per_row(x, len(batch.names)) is None:
            self.site.refuse_layout(x, len(batch.names))
        y = nn.functional.linear(x, weight, bias).contiguous()
        dtype = self._owner._parameters[self.module.parameter_name].dtype
        if y.dtype.itemsize <= dtype.itemsize:
            batch.add_adapters(self._stacks, x, y)
            return y
        # A router that works in fp32. The kernels do not, and PEFT too rounds to the parameter's.
        update = torch.zeros_like(y, dtype=dtype)
        batch.add_adapters(self._stacks, x, update)
        return y.add_(update)


class _Weight(Tensor):
    """A matrix that brings its adapters to `linear`, and refuses any use that would lose them."""

    plain: Tensor
    layer: ParameterLayer
    batch: Batch

    @classmethod
    def of(cls, plain: Tensor, layer: ParameterLayer, batch: Batch) -> "_Weight":
        weight = plain.as_subclass(cls)
        weight.plain, weight.layer, weight.batch = plain, layer, batch
        return weight

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is nn.functional.linear:
            given = dict(zip(("input", "weight", "bias"), args, strict=False)) | kwargs
            x, self, bias = given["input"], given["weight"], given.get("bias")
            if type(self) is cls and cls not in (type(x), type(bias)):
                return self.layer.linear(self.batch, x, self.plain, bias)
        leaves = torch.utils._pytree.tree_leaves((args, kwargs))
        self = next(leaf for leaf in leaves if type(leaf) is cls)
        name = func.__name__
        if args and args[0] is self and (func in _CASTS or name in _QUERIES):
            result = func(self.plain, *args[1:], **kwargs)
            if not isinstance(result, Tensor):
                return result
            if func in _CASTS:
                return cls.of(result, self.layer, self.batch)
            name = getattr(func, "__self__", func).__name__
        parameter = self.layer.module.parameter_name
        return self.layer.site.refuse(f"its {parameter} is used in {name}, and not only in linear")
