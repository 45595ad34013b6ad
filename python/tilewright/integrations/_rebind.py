"""Copies a function of an engine, so that a few names in it mean something of ours.

transformers and diffusers have no registry for the functions that a layer calls, short of kernels
on the Hub, and to set them in their modules would change every model in the process.
"""

from collections.abc import Callable, Mapping
from types import CellType, FunctionType
from typing import Any

from tilewright.integrations._compatibility import Incompatible


def rebind(
    function: Any, functions: Mapping[str, object], attributes: Mapping[str, str] | None = None
) -> Callable[..., Any]:
    """`function` with its decorators, calling these `functions` in place of its module's.

    Where it reads an attribute that is a key of `attributes`, the copy reads the other name.
    """
    renamed = attributes or {}

    def copy(inner: Any) -> FunctionType:
        code = inner.__code__
        missing = [name for name in (*functions, *renamed) if name not in code.co_names]
        if missing:
            raise Incompatible(f"{inner.__name__} does not use {' or '.join(missing)}")
        code = code.replace(co_names=tuple(renamed.get(name, name) for name in code.co_names))
        namespace = {**inner.__globals__, **functions}
        del namespace["__name__"]  # or torch.compile would look the names up in that module
        return _like(inner, code, namespace, inner.__closure__)

    return redecorate(function, copy)


def redecorate(function: Any, replace: Callable[[Any], Callable[..., Any]]) -> Callable[..., Any]:
    """The decorators of `function`, around what `replace` makes of the function within them."""
    if not hasattr(function, "__wrapped__"):
        return replace(function)
    inner, cells = function.__wrapped__, function.__closure__ or ()
    if not any(cell.cell_contents is inner for cell in cells):
        raise Incompatible(f"{function.__name__} has a decorator that we cannot see through")
    copy = CellType(redecorate(inner, replace))
    closure = tuple(copy if cell.cell_contents is inner else cell for cell in cells)
    return _like(function, function.__code__, function.__globals__, closure)


def _like(function: Any, code: Any, namespace: dict[str, Any], closure: Any) -> FunctionType:
    copy = FunctionType(code, namespace, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
