"""Our plug-in for SGLang. See docs/sglang.md.

Importing this does not need SGLang.
"""

from tilewright._runtime import modes
from tilewright.integrations.sglang import _plugin

__all__ = ["register", "unregister"]


def register() -> None:
    """The entry point that SGLang calls in each process. It needs TILEWRIGHT_SGLANG=1 to act."""
    if modes.is_set("TILEWRIGHT_SGLANG"):
        _plugin.install()


def unregister() -> None:
    """Undo `register` in this process. Models that SGLang has already built keep our kernels."""
    _plugin.uninstall()
