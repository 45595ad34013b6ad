"""Where a tensor that torch.compile is functionalising will lie in memory, once the graph runs."""

from collections.abc import Iterable
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.auto_functionalize import get_base
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot
from torch.utils._pytree import tree_leaves


def base_of(tensor: Tensor) -> Any:
    base = get_base(tensor)
    return tensor if base is None else base


def may_start_at_an_offset(tensor: Tensor) -> bool:
    """Whether its base may. Inductor puts a tensor in the place of a needless copy of it."""
    base = base_of(tensor)
    if _has_offset(base):
        return True
    layout, unseen = _layout(base), _node_of(base)
    seen: set[Node] = set()
    while unseen:
        node = unseen.pop()
        for source in set(node.all_input_nodes) - seen:
            value = source.meta.get("val")
            if isinstance(value, Tensor) and _layout(value) == layout:
                if _has_offset(value):
                    return True
                seen.add(source)
                unseen.append(source)
    return False


def is_input_of_its_own(tensor: Tensor, written: Iterable[Tensor]) -> bool:
    """Whether Inductor writes its base in place: it is alone in its storage, and has no copy."""
    base = base_of(tensor)
    others = (other for other in map(base_of, written) if other is not base)
    is_shared = any(_storage(other) is _storage(base) for other in others)
    is_copied = any(map(_is_copied, _node_of(base)))
    return _has_offset(base) and base.is_base_tensor() and not (is_shared or is_copied)


def _is_copied(node: Node) -> bool:
    """It or a view of it. Inductor drops such a copy, and then clones to keep the old value."""
    for user in node.users:
        pairs = list(product(_results(node), _results(user)))
        if any(old.untyped_storage() is new.untyped_storage() for old, new in pairs):
            if _is_copied(user):
                return True
        elif any(_layout(old) == _layout(new) for old, new in pairs):
            return True
    return False


def _results(node: Node) -> list[Tensor]:
    """`unbind` and `split` have several."""
    return [value for value in tree_leaves(node.meta.get("val")) if isinstance(value, Tensor)]


def _has_offset(tensor: Tensor) -> bool:
    """A symbolic offset may be any."""
    return not isinstance(offset := tensor.storage_offset(), int) or offset != 0


def _layout(tensor: Tensor) -> str:
    """As text, since to compare symbolic sizes would add guards."""
    return f"{tensor.dtype} {tuple(tensor.shape)} {tensor.stride()}"


def _value(functional: Any) -> Tensor:
    functional.sync()
    return torch._from_functional_tensor(functional.elem)


def _storage(functional: Any) -> torch.UntypedStorage:
    return _value(functional).untyped_storage()


def _node_of(functional: Any) -> list[Node]:
    """None at all in a pass that records no graph."""
    mode = get_proxy_mode()
    slot = mode and get_proxy_slot(_value(functional), mode.tracer, None)
    return [slot.proxy.node] if slot else []
