"""What the grouped GEMM must compute, in fp64, and how far from that a right one may be."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from kernels.gemm import bounds


def _products(inputs: dict[str, Any]) -> Iterator[tuple[list[int], dict[str, Any]]]:
    """For each group, its rows of `out`, and the arguments of the plain GEMM that fills them."""
    a, b, out = inputs["a"], inputs["b"], inputs["out"]
    gather, scatter, weights = map(inputs.get, ("gather", "scatter", "weights"))
    sources = range(len(a)) if gather is None else gather.tolist()
    targets = range(len(sources)) if scatter is None else scatter.tolist()
    for group, (start, end) in enumerate(pairwise(inputs["offsets"].tolist())):
        if not 0 <= start <= end <= len(sources):
            return
        pairs = zip(sources[start:end], targets[start:end], strict=True)
        live = [(s, t) for s, t in pairs if 0 <= s < len(a) and 0 <= t < len(out)]
        if not live:
            continue
        read, written = map(list, zip(*live, strict=True))
        product = {"a": a[read], "b": b[group]}
        factors = None if weights is None else weights[written, None].double()
        if a.itemsize == 1:
            factors = inputs["scale_a"][read] * (1 if factors is None else factors)
            product["scale_b"] = inputs["scale_b"][group]
        yield written, product | {"scale_a": factors}


def exact(inputs: dict[str, Any]) -> Tensor:
    """`out` after a call with these keyword arguments, before its one rounding."""
    result = inputs["out"].double()
    for rows, product in _products(inputs):
        result[rows] = bounds.exact(product, torch.float64)
    return result


def error_bound(inputs: dict[str, Any]) -> Tensor:
    """That of a plain GEMM with the same types, and 0 for the rows that keep their bits."""
    bound = torch.zeros_like(inputs["out"], dtype=torch.float64)
    for rows, product in _products(inputs):
        bound[rows] = bounds.error_bound(product, inputs["out"].dtype)
    return bound
