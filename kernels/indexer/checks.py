"""When a result is right. Each check raises `AssertionError` and says what is not."""

import torch
from torch import Tensor

from kernels.indexer import reference
from kernels.indexer.inputs import Inputs
from kernels.indexer.reference import Written

# A sum in another order may fall on the other side of one of the contract's roundings to bf16.
_ONE_STEP = 2.0**-7 + 2.0**-10  # of bf16, between two roundings to fp16
_SMALLEST_FP16 = 2.0**-24
_MOVED_VALUES = 0.005
_MOVED_CODES = 0.01  # truncating moves half of them

# What an fp32 sum may lose, relative to the size of its terms.
SUM_SLACK = 2.0**-18
# The same for Hopper's short sums of fp8 products, relative to the root of their squares' sum.
FP8_SLACK = 2.0**-11

_UPSTREAM_TOLERANCE = 2.5e-5


def check_prolog(got: Written, expected: Written, slots: Tensor) -> None:
    """Codes are within 1. Scales and weights are equal, but for a few that are one bf16 step off.

    Cache rows outside `slots` have the same bits.
    """
    for name, one, other in zip(Written._fields, got, expected, strict=True):
        assert (one.shape, one.dtype) == (other.shape, other.dtype), f"{name} is of another kind"
    stored = _stored(expected, slots)
    for name in ("k_cache", "k_scale_cache"):
        one, other = (getattr(both, name).flatten(0, 1)[~stored] for both in (got, expected))
        bits = torch.int16 if one.is_floating_point() else torch.int8
        assert torch.equal(one.view(bits), other.view(bits)), f"{name} changed outside the slots"
    got, expected = _new_values(got, stored), _new_values(expected, stored)
    for name, one, other in zip(Written._fields, got, expected, strict=True):
        (_check_values if one.is_floating_point() else _check_codes)(name, one, other)


def upstream_report(got: Written, expected: Written, slots: Tensor) -> str:
    """How PyPTO's tolerances fare: codes within 1, the rest within 2.5e-5.

    They exempt 0.5% of the query scales. They decide nothing: 2.5e-5 is less than a step of fp16.
    """
    stored, verdicts = _stored(expected, slots), []
    got, expected = _new_values(got, stored), _new_values(expected, stored)
    for name, one, other in zip(Written._fields, got, expected, strict=True):
        tolerance = _UPSTREAM_TOLERANCE if one.is_floating_point() else 1
        misses = int(((one.float() - other.float()).abs() > tolerance).sum())
        exempt = 0.005 * one.numel() if name == "q_scale" else 0
        verdict = "passes" if misses <= exempt else "fails"
        verdicts.append(f"{name} {verdict} ({misses} of {one.numel()} outside)")
    return "; ".join(verdicts)


def check_selection(indices: Tensor, inputs: Inputs, every: int = 1) -> None:
    """Rows are ascending and padded, and no key left out beats a chosen one but for rounding."""
    arguments = {name: value for name, value in inputs.items() if name != "top_k"}
    top_k = inputs["top_k"]
    assert (indices.shape, indices.dtype) == ((len(inputs["q"]), top_k), torch.int32)
    for row in reference.score_rows(**arguments, every=every):
        count, where = min(top_k, len(row.positions)), f"row {row.token}"
        positions, padding = indices[row.token].long().split([count, top_k - count])
        assert (padding == -1).all(), f"{where} is not padded with -1 after {count} keys"
        assert (positions.diff() > 0).all(), f"{where} does not ascend"
        chosen = torch.isin(row.positions, positions)
        assert chosen.sum() == count, f"{where} has a key that its query cannot see"
        if 0 < count < len(chosen):
            slack = (FP8_SLACK if inputs["q_scale"] is None else SUM_SLACK) * row.sizes
            worst, rival = (row.scores + slack)[chosen].min(), (row.scores - slack)[~chosen].max()
            assert worst >= rival, f"{where} takes a score of {worst} and leaves one of {rival}"


def recall(indices: Tensor, wanted: Tensor) -> float:
    """The share of the positions in `wanted` that the same rows of `indices` hold."""
    have, wanted = indices.long().sort().values, wanted.long()
    places = torch.searchsorted(have, wanted).clamp_max(have.shape[1] - 1)
    return float((have.gather(1, places) == wanted)[wanted >= 0].float().mean())


def _stored(written: Written, slots: Tensor) -> Tensor:
    blocks, page = written.k_cache.shape[:2]
    return torch.isin(torch.arange(blocks * page, device=slots.device), slots.long())


def _new_values(written: Written, stored: Tensor) -> Written:
    codes, scales = (cache.flatten(0, 1)[stored] for cache in written[3:])
    return written._replace(k_cache=codes, k_scale_cache=scales)


def _check_codes(name: str, got: Tensor, expected: Tensor) -> None:
    gaps = (got.short() - expected.short()).abs()  # in int8, 64 - -64 would wrap
    assert not (gaps > 1).any(), f"{name} has codes that are off by up to {int(gaps.max())}"
    moved, limit = int(gaps.count_nonzero()), max(_MOVED_CODES * gaps.numel(), got.shape[-1])
    assert moved <= limit, f"{name} has {moved} of {gaps.numel()} codes off by one"


def _check_values(name: str, got: Tensor, expected: Tensor) -> None:
    got, expected = got.double(), expected.double()
    moved = (got != expected) & ~(got.isnan() & expected.isnan())
    bound = _ONE_STEP * expected.abs() + _SMALLEST_FP16
    if name == "head_weights":  # a sum that nearly cancels keeps the error of a typical one
        bound += SUM_SLACK * expected.nan_to_num(0, 0, 0).abs().mean()
    far = moved & ~(((got - expected).abs() <= bound) & expected.isfinite())
    assert not far.any(), f"{name} has {got[far][0]} for {expected[far][0]}: over a bf16 step off"
    count, limit = int(moved.sum()), max(_MOVED_VALUES * moved.numel(), 2)
    assert count <= limit, f"{name} has {count} of {moved.numel()} values a step off"
