"""QK-norm + RoPE, in the attention of the Qwen3 families and in the diffusion models."""

from pkgutil import resolve_name

from tilewright._runtime import modes
from tilewright.integrations.sglang._report import report


def register_for_diffusion() -> None:
    """The entry point that SGLang's diffusion servers call. It needs TILEWRIGHT_SGLANG=1 to act."""
    if modes.is_set("TILEWRIGHT_SGLANG"):
        report.obstacle_to(
            "its diffusion models", lambda: resolve_name(f"{__name__}.diffusion:install")()
        )
