"""Our attention processors: subclasses of diffusers' own, which it treats as it does those."""

import functools
from collections.abc import Callable
from typing import Any


class _Fused:
    stock: Any
    # None where diffusers has made the processor anew, as it does to load an IP-Adapter.
    fusion: Callable[..., Any] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _new, (self.stock,), vars(self)


def fused(processor: Any, fusion: Callable[..., Any]) -> Any:
    """A copy that `fusion` serves, with the same attention back end and parallelism."""
    copy = _new(type(processor))
    vars(copy).update(vars(processor), fusion=fusion)
    return copy


def unfused(processor: Any) -> Any:
    if not isinstance(processor, _Fused):
        return processor
    copy = processor.stock()
    vars(copy).update({name: value for name, value in vars(processor).items() if name != "fusion"})
    return copy


def _new(stock: Any) -> Any:
    return _subclass(stock, stock.__call__)()


@functools.cache
def _subclass(stock: Any, own_call: Any) -> Any:
    from diffusers.hooks._helpers import AttentionProcessorRegistry

    @functools.wraps(own_call)  # a layer passes on only the keywords that this signature names
    def call(self: _Fused, *args: Any, **kwargs: Any) -> Any:
        run = stock.__call__ if self.fusion is None else self.fusion
        return run(self, *args, **kwargs)

    subclass = type(f"Fused{stock.__name__}", (_Fused, stock), {"__call__": call, "stock": stock})
    # Guidance that perturbs attention looks a processor up by its exact class.
    AttentionProcessorRegistry.register(subclass, AttentionProcessorRegistry.get(stock))
    return subclass
