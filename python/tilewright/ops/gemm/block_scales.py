"""Block scales: in each 128 values of K, one for each row of a and for each 128 columns of b."""

from collections.abc import Sequence

from torch import Tensor

BLOCK = 128


def shapes(m: int, n: int, k: int) -> tuple[list[int], list[int]]:
    """Of `scale_a` and `scale_b`."""
    steps = -(-k // BLOCK)
    return [m, steps], [steps, -(-n // BLOCK)]


def are_meant(scales: Sequence[object], m: int, n: int, k: int) -> bool:
    """Whether `scale_a` or `scale_b` has a shape that only a block scale can have."""
    return any(
        isinstance(scale, Tensor) and list(scale.shape) == block and block not in (vector, [1, 1])
        for scale, block, vector in zip(scales, shapes(m, n, k), ([m, 1], [1, n]), strict=True)
    )
