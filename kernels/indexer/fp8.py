"""The prolog in the engines' format: its inputs, its fp64 oracle, and when a result is right."""

from typing import NamedTuple

import torch
from torch import Tensor

from kernels.indexer import inputs, pages, reference
from kernels.indexer.inputs import Draws, Inputs
from kernels.indexer.reference import Weights, to_bf16

E4M3 = torch.float8_e4m3fn

_ONE_STEP = 2.0**-7  # of bf16, by which a sum in another order may move a value
_MOVED_CODES = 0.01  # one rounding to bf16 too many moves 3% of them
# Hopper's short sums of e4m3 products move more values across their rounding to bf16.
_MOVED_BY_SHORT_SUMS = 0.05


class Case(NamedTuple):
    """The sizes of an int8 case, and the options that only this format has."""

    sizes: inputs.Case = inputs.Case()
    operands: torch.dtype = E4M3
    table_dtype: torch.dtype = torch.float32
    power_of_two: bool = False
    whole: bool = False  # small whole numbers as codes, whose short sums are exact


class Written(NamedTuple):
    q: Tensor
    head_weights: Tensor
    k_cache: Tensor


def make_inputs(case: Case, device: torch.device, seed: int = 0) -> Inputs:
    """Every block has a scale of its own, and cos and sin are the halves of one table.

    The positions are consecutive, as in a prefill, but for the last quarter.
    """
    made, draw = inputs.make_inputs(case.sizes, device, seed), Draws(device, seed + 1)

    def operand(codes: Tensor, *scale_shape: int) -> tuple[Tensor, Tensor | None]:
        if case.operands != E4M3:
            return draw.uniform(*codes.shape), None
        values = (codes // 20).float() if case.whole else codes * draw.uniform(*codes.shape) * 3
        return values.to(E4M3), draw.uniform(*scale_shape, dtype=torch.float32) / 16

    tokens, w_qb = len(made["x"]), made["w"].w_qb
    steps, blocks = (-(-size // 128) for size in w_qb.shape)
    w_qb, w_qb_scale = operand(w_qb, steps, blocks)
    q_norm, q_norm_scale = operand(made["q_norm"], tokens, steps)
    angles = draw.uniform(tokens + 7, case.sizes.rope // 2, dtype=torch.float32) * torch.pi
    table = torch.cat([angles.cos(), angles.sin()], dim=1).to(case.table_dtype)
    positions, in_order = draw.shuffled(len(table))[:tokens], tokens * 3 // 4
    positions[:in_order] = torch.arange(3, 3 + in_order)
    return made | {
        "q_norm": q_norm,
        "q_norm_scale": q_norm_scale,
        "cos": table[:, : angles.shape[1]],
        "sin": table[:, angles.shape[1] :],
        "positions": positions.to(case.sizes.index_dtype),
        "k_cache": pages.join(made["k_cache"], made["k_scale_cache"]),
        "k_scale_cache": None,
        "w": made["w"]._replace(w_qb=w_qb, w_qb_scale=w_qb_scale),
        "power_of_two": case.power_of_two,
    }


def project(given: Inputs) -> tuple[Tensor, Tensor, Tensor]:
    """Queries [T, n, d], keys [T, 1, d] and head weights [T, n], before they are quantised."""
    w: Weights = given["w"]
    x, q_norm, w_qb = given["x"].double(), given["q_norm"].double(), w.w_qb.double()
    heads, head_dim, is_neox = w.w_proj.shape[1], w.wk.shape[1], given.get("is_neox", True)
    if w.w_qb_scale is not None:
        ks, columns = (torch.arange(size, device=x.device) // 128 for size in w_qb.shape)
        q_norm, w_qb = q_norm * given["q_norm_scale"][:, ks], w_qb * w.w_qb_scale[ks][:, columns]

    def angles(table: Tensor) -> Tensor:
        padded = torch.nn.functional.pad(table.double(), (0, 0, 0, 1))
        rows = padded[given["positions"].long().where(_has_angles(given), len(table))][:, None]
        return rows.repeat(1, 1, 2) if is_neox else rows.repeat_interleave(2, dim=2)

    def finish(values: Tensor, hadamard: Tensor | None) -> Tensor:
        values = reference.rope(values, angles(given["cos"]), angles(given["sin"]), is_neox)
        return values if hadamard is None else to_bf16(values) @ hadamard.double()

    q = to_bf16(q_norm @ w_qb).view(len(x), heads, head_dim)
    k = to_bf16(x @ w.wk.double())
    k = reference.layer_norm(k, w.ln_gamma, w.ln_beta, given.get("eps", 1e-6))
    weights = to_bf16(x @ w.w_proj.double()) / max(heads * head_dim, 1) ** 0.5
    return finish(q, w.hadamard_q), finish(k[:, None], w.hadamard_k), weights


def quantise(x: Tensor, power_of_two: bool) -> tuple[Tensor, Tensor]:
    """e4m3 codes, as fp64, and a scale for each row."""
    scale = _peak(x).clamp_min(1e-4) / 448
    scale = scale.log2().ceil().exp2() if power_of_two else scale
    return (x / scale).float().to(E4M3).double(), scale


def indexer_prolog(given: Inputs) -> Written:
    q, k, weights = project(given)
    (q, q_scale), keys = (quantise(x, given["power_of_two"]) for x in (q, k))
    slots = given["slots"].where(_has_angles(given), -1)
    old = pages.parts(given["k_cache"])
    new = (reference.write(*both, slots) for both in zip(old, map(Tensor.float, keys), strict=True))
    cache = pages.join(*new).view(given["k_cache"].shape)
    return Written(q.float().to(E4M3), (weights * q_scale[..., 0]).float(), cache)


def check_prolog(got: Written, given: Inputs, *, short_sums: bool = False) -> None:
    """`given` has the cache as it was before the call."""
    q, k, weights = project(given)
    assert (got.q.shape, got.q.dtype) == (q.shape, E4M3), "q is of another kind"
    assert (got.head_weights.shape, got.head_weights.dtype) == (weights.shape, torch.float32)
    power_of_two, slots = given["power_of_two"], given["slots"].long()

    moved = _MOVED_BY_SHORT_SUMS if short_sums else _MOVED_CODES
    q_scale = _check_codes("q", got.q.double(), q, power_of_two, moved)[..., 0]
    # A sum that nearly cancels keeps the error of a typical one.
    bound = (2 * _ONE_STEP * weights.abs() + 2.0**-18 * weights.abs().mean()) * q_scale
    _check_values("head_weights", got.head_weights, weights * q_scale, bound)

    new, old = ([x.flatten(0, 1) for x in pages.parts(c)] for c in (got.k_cache, given["k_cache"]))
    live = _has_angles(given) & (slots >= 0) & (slots < len(new[0]))
    kept = ~torch.isin(torch.arange(len(new[0]), device=slots.device), slots[live])
    for one, other in zip(new, old, strict=True):
        is_same = torch.equal(one[kept].view(torch.int32), other[kept].view(torch.int32))
        assert is_same, "k_cache changed outside the slots"
    codes, scales = (part[slots[live]].double() for part in new)
    expected = _check_codes("k_cache", codes, k[live], power_of_two, _MOVED_CODES)
    _check_values("the keys' scales", scales, expected, _ONE_STEP * expected * (not power_of_two))


def _has_angles(given: Inputs) -> Tensor:
    return (given["positions"] >= 0) & (given["positions"] < len(given["cos"]))


def _peak(x: Tensor) -> Tensor:
    return torch.nn.functional.pad(x.abs(), (0, 1)).amax(-1, keepdim=True)


def _check_codes(name: str, got: Tensor, x: Tensor, power_of_two: bool, share: float) -> Tensor:
    """Returns the scales that go with them: near a power of two, either neighbour is right."""
    scale = quantise(x, power_of_two)[1]
    if power_of_two:
        low, high = (quantise(x * (1 + step), True)[1] for step in (-_ONE_STEP, _ONE_STEP))
        scale = torch.where(_peak(got) > 300, low, high)
    exact = x / scale
    half_step = exact.abs().clamp_min(2.0**-6).log2().floor().exp2() / 16
    _check_values(name, got, exact, half_step + 2 * _ONE_STEP * _peak(exact))
    moved = int((got != exact.float().clamp(-448, 448).to(E4M3).double()).sum())
    limit = max(share * got.numel(), got.shape[-1] // 4)
    assert moved <= limit, f"{name} has {moved} of {got.numel()} codes that are not the nearest"
    return scale


def _check_values(name: str, got: Tensor, expected: Tensor, bound: Tensor) -> None:
    far = ~((got - expected).abs() <= bound)
    assert not far.any(), f"{name} has {got[far][0]} for {expected[far][0]}, one of {far.sum()}"
