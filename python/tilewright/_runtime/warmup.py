"""Compile ahead of serving."""

from collections.abc import Callable

from tilewright._runtime.checks import Checker


def warmup(step: Callable[[int], object], max_tokens: int) -> None:
    """Call `step(tokens)` often enough that no count up to `max_tokens` compiles anything later.

    Every back end chooses its compiled variant from the token count rounded up to a power of two,
    so the powers of two below `max_tokens`, and `max_tokens` itself, reach them all.
    """
    check = Checker("warmup")
    if not callable(step):
        check.wrong_type("step", "callable", type(step).__name__)
    check.integer("max_tokens", max_tokens, min=0)
    if max_tokens:
        for exponent in range((max_tokens - 1).bit_length() + 1):
            step(min(1 << exponent, max_tokens))
