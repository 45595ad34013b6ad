"""Kernels that are compiled on demand. Between them they cover every schedule, type and layout.

Each is the fields of a `GemmConfig`, with a case for its types and layouts.
"""

from typing import Any

from kernels.gemm.cases import BF16, E4M3, E5M2, FP16, FP32, FP64, INT8, UINT8, Case


def _kernel(schedule: str, case: Case, *tile: int, **fields: Any) -> tuple[Case, dict[str, Any]]:
    return case, {"schedule": schedule, "tile": tile, **fields}


def _tf32(layouts: str) -> Case:
    return Case(a=FP32, layouts=layouts, allow_tf32=True)


_FP16_SUMS = Case(a=FP16, out=FP32)

ON_DEMAND = {
    "cooperative_bf16": _kernel("cooperative", Case(), 128, 208, 64, cluster=(2, 1)),
    "cooperative_fp8": _kernel("cooperative", Case(a=E4M3), 128, 256, 128, cluster=(2, 1)),
    "cooperative_bf16_nn": _kernel(
        "cooperative", Case(layouts="cccc"), 256, 128, 64, cluster=(1, 2)
    ),
    "cooperative_tf32": _kernel("cooperative", _tf32("rcrr"), 128, 64, 32, stages=3),
    "cooperative_fp8_pair": _kernel("cooperative", Case(a=E5M2, b=E4M3, out=FP32), 128, 64, 64),
    "cooperative_int8_nn": _kernel("cooperative", Case(a=INT8, layouts="ccrr"), 128, 64, 128),
    "cooperative_bf16_int8": _kernel("cooperative", Case(a=BF16, b=INT8), 128, 32, 64),
    "cooperative_8_blocks": _kernel("cooperative", Case(), 128, 64, 128, cluster=(4, 2)),
    "pingpong_short_lines": _kernel("pingpong", Case(layouts="rrrr"), 64, 24, 48, cluster=(1, 4)),
    "pingpong_bf16_nt": _kernel("pingpong", Case(layouts="crrc"), 128, 80, 32, stages=5),
    "pingpong_fp16_sums": _kernel(
        "pingpong", _FP16_SUMS, 64, 128, 64, cluster=(2, 2), accumulator=FP16
    ),
    "pingpong_tf32_tt": _kernel("pingpong", _tf32("rrrr"), 64, 64, 32, cluster=(2, 1)),
    "pingpong_uint8_int8": _kernel("pingpong", Case(a=UINT8, b=INT8), 64, 128, 128, stages=2),
    "pingpong_fp8_fp16": _kernel("pingpong", Case(a=E4M3, b=FP16), 64, 64, 64),
    "multistage_bf16_nt": _kernel("multistage", Case(layouts="crcc"), 128, 64, 32, stages=4),
    "multistage_fp16_sums": _kernel("multistage", _FP16_SUMS, 128, 256, 64, accumulator=FP16),
    "multistage_two_stages": _kernel(
        "multistage", Case(a=FP16, layouts="rrrr"), 64, 64, 32, stages=2
    ),
    "multistage_tf32_nt": _kernel("multistage", _tf32("crrr"), 64, 128, 16),
    "multistage_fp64": _kernel("multistage", Case(a=FP64), 64, 64, 16),
    "multistage_fp64_nt": _kernel("multistage", Case(a=FP64, layouts="crcr"), 32, 32, 16, stages=4),
    "multistage_int8_uint8": _kernel("multistage", Case(a=INT8, b=UINT8), 64, 64, 64),
    "multistage_fp16_uint8": _kernel("multistage", Case(a=FP16, b=UINT8), 128, 128, 64),
    "multistage_int8_bf16": _kernel("multistage", Case(a=INT8, b=BF16), 64, 64, 64),
    "simt_fp32": _kernel("simt", Case(a=FP32, layouts="crrc"), 128, 128, 8),
    "simt_uint8": _kernel("simt", Case(a=UINT8, layouts="rrcr"), 32, 64, 32),
}
