"""GEMM's sweep: each projection of each model in bf16, and some in each quantised format.

The quantiser and the experts' ops are here too.
"""

from functools import partial
from itertools import cycle

from kernels import models
from kernels.gemm import experts_cases, grouped_cases, int4_cases, quantize_cases
from kernels.gemm.cases import BF16, E4M3, INT8, NAMES, Case, workload
from kernels.workload import TOKENS, Benchmarks, point

_ROWS = (1, 7, 16, 33, 64, 100, 128, 200, 257, 512, 777, 1025, 2048, 4097, 32768)
_MAX_PRODUCTS = 1.2e12


def _weights(
    named: dict[str, models.Model] | dict[str, models.Moe],
) -> dict[str, tuple[int, int]]:
    """N and K of each projection."""
    return {
        f"{model_name}_{name}": (sum(projection.widths), projection.k)
        for model_name, model in named.items()
        for name, projection in model.projections.items()
    }


_PLAIN = [*_weights(models.SWEPT).items()]
_DENSE, _OF_EXPERTS = _weights(models.DENSE), _weights(models.MOE)
_QUANTISED = {
    name: _DENSE[name]
    for name in (
        "llama3_8b_qkv",
        "llama3_8b_down",
        "llama3_70b_tp4_gate_up",
        "llama3_70b_tp8_qkv",
        "llama3_70b_tp8_o",
    )
}
_IN_BLOCKS = {
    **{
        name: _DENSE[name] for name in ("llama3_8b_gate_up", "llama3_8b_down", "llama3_70b_tp8_qkv")
    },
    "dsv3_qkv_a": (2112, 7168),  # which ends in half a block
    "dsv3_tp8_o": (7168, 2048),
    "dsv3_tp8_shared_down": _OF_EXPERTS["dsv3_tp8_down"],
}
# K, and how many values share a scale.
_ACTIVATIONS = {
    "dsv3_hidden": (7168, 128),
    "dsv3_tp8_shared_down": (256, 128),
    "tokens_llama3_8b_down": (14336, None),
    "tokens_llama3_70b_tp8_o": (1024, None),
}
_GROUPED = ((BF16, "qwen3_30b_tp1"), (BF16, "qwen3_235b_tp8"), (E4M3, "dsv3_tp8"))
_EXPERTS = (
    (BF16, "qwen3_30b_tp1"),
    (BF16, "qwen3_30b_tp8"),
    (E4M3, "qwen3_30b_tp2"),
    (E4M3, "dsv3_tp8"),
)


def _experts(name: str, tokens: int, fp8: bool) -> experts_cases.Case:
    model = models.MOE[name]
    return experts_cases.Case(tokens, model.experts, model.top_k, model.hidden, model.inner, fp8)


SWEEP: Benchmarks = {
    **{
        point(f"{kind}_{name}", m): partial(workload, Case(m, n, k, dtype))
        for kind, dtype, weights in (("bf16", BF16, _PLAIN), ("fp8", E4M3, _PLAIN[::3]))
        for name, (n, k) in weights
        for m in _ROWS
        if m * n * k <= _MAX_PRODUCTS
    },
    **{
        point(f"{kind}_{name}", m): partial(workload, Case(m, n, k, dtype, out=BF16, scales=scales))
        for kind, dtype, scales, weights in (
            ("scaled_fp8", E4M3, "vector", _QUANTISED),
            ("scaled_int8", INT8, "vector", _QUANTISED),
            ("block_fp8", E4M3, "block", _IN_BLOCKS),
        )
        for name, (n, k) in weights.items()
        for m in TOKENS
    },
    **{
        point(f"int4_{'zeros' if has_zeros else 'sym'}_{name}", m): partial(
            int4_cases.workload, int4_cases.Case(m, n, k, has_zeros=has_zeros)
        )
        for (name, (n, k)), has_zeros in zip(_QUANTISED.items(), cycle((False, True)))
        for m in TOKENS
    },
    **{
        point(f"quantize_{name}", m): partial(quantize_cases.workload, quantize_cases.Case(m, *row))
        for name, row in _ACTIVATIONS.items()
        for m in TOKENS
    },
    **{
        point(f"grouped_{NAMES[dtype]}_{name}_{side}", tokens): partial(
            grouped_cases.workload,
            tokens,
            models.MOE[name].experts,
            *_OF_EXPERTS[f"{name}_{side}"],
            dtype,
        )
        for dtype, name in _GROUPED
        for side in ("up", "down")
        for tokens in TOKENS
    },
    **{
        point(f"experts_{NAMES[dtype]}_{name}", tokens): partial(
            experts_cases.workload, _experts(name, tokens, dtype == E4M3)
        )
        for dtype, name in _EXPERTS
        for tokens in TOKENS
    },
}
