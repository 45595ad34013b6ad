"""Turns a `GemmConfig` into a kernel: fills in what it leaves open, or says why there is none."""

from collections.abc import Iterator

import torch

from tilewright._runtime import modes
from tilewright.ops.gemm.config import SCHEDULES, GemmConfig
from tilewright.ops.gemm.cuda import tuning
from tilewright.ops.gemm.cuda.candidates import Choice, candidates
from tilewright.ops.gemm.cuda.gpu import Gpu
from tilewright.ops.gemm.cuda.kernels import CUTLASS_SM90, FP8, TYPES, Kernel, Operands, simt
from tilewright.ops.gemm.cuda.problem import Problem

_SHARED_BYTES = 225 << 10  # of a block's 227 KiB, less barriers and alignment
_STORE_BUFFER_BYTES = 32 << 10  # which a Hopper kernel uses if its stages leave room
_MAX_USUAL_STAGES = 8


def pins_a_kernel(config: GemmConfig) -> bool:
    fields = config.tile, config.stages, config.cluster, config.schedule
    return any(fields) or config.accumulator == torch.float16


def matches(config: GemmConfig, kernel: Kernel) -> bool:
    if kernel.schedule not in SCHEDULES:
        return kernel.schedule == "persistent" and not pins_a_kernel(config)
    wanted = config.tile, config.stages, config.cluster, config.schedule
    own = kernel.tile, kernel.stages, kernel.cluster, kernel.schedule
    agrees = all(x is None or x == y for x, y in zip(wanted, own, strict=True))
    return agrees and config.accumulator != torch.float16


def resolve(config: GemmConfig, problem: Problem, gpu: Gpu) -> Choice:
    """Raises `ValueError` if no kernel fits both the config and the operands."""
    prebuilt = [c for c in candidates(problem, gpu.num_sms) if matches(config, c.kernel)]
    if prebuilt := [choice for choice in prebuilt if choice.problem == problem]:
        return prebuilt[0] if modes.batch_invariant else tuning.fastest(prebuilt, gpu)
    reasons = {}
    for schedule in _schedules(config, problem):
        side = problem.transposed() if _transposes(schedule, problem.operands) else problem
        kernel = _complete(config, schedule, side)
        if (reason := next(_faults(kernel, side, config), None)) is None:
            return Choice(kernel, side)
        reasons[schedule] = reason
    listed = "; ".join(f"{schedule} {reason}" for schedule, reason in reasons.items())
    raise ValueError(f"gemm: no kernel fits config for these operands: {listed}")


def _schedules(config: GemmConfig, problem: Problem) -> tuple[str, ...]:
    if config.schedule:
        return (config.schedule,)
    if modes.batch_invariant and not problem.a.has_vector_rows:
        return ("simt",)  # whether columns start on 16 bytes depends on M
    return (*CUTLASS_SM90, "multistage", "simt")


def _transposes(schedule: str, operands: Operands) -> bool:
    """Hopper widens or turns an operand in registers, and only its first one can pass there."""
    if schedule not in CUTLASS_SM90:
        return False
    if TYPES[operands.a] != TYPES[operands.b]:
        return TYPES[operands.b] == 1
    return operands.widest != 2 and not operands.b_is_k_major


def _complete(config: GemmConfig, schedule: str, problem: Problem) -> Kernel:
    if schedule == "simt":
        return simt(problem.accumulator, config.tile) if config.tile else simt(problem.accumulator)
    operands = problem.operands
    accumulator = "f16" if config.accumulator == torch.float16 else problem.accumulator
    if schedule == "multistage":
        side = 64 if accumulator == "f64" else 128
        tile = config.tile or (side, side, 128 // operands.widest)
        return Kernel(schedule, operands, accumulator, tile, config.stages or 3)
    tile = config.tile or (128 if schedule == "cooperative" else 64, 128, 128 // operands.widest)
    room = (_SHARED_BYTES - _STORE_BUFFER_BYTES) // _stage_bytes(operands, tile)
    stages = config.stages or max(2, min(room, _MAX_USUAL_STAGES))
    return Kernel(schedule, operands, accumulator, tile, stages, config.cluster or (1, 1))


def _stage_bytes(operands: Operands, tile: tuple[int, ...]) -> int:
    return (tile[0] * TYPES[operands.a] + tile[1] * TYPES[operands.b]) * tile[2]


def _faults(kernel: Kernel, problem: Problem, config: GemmConfig) -> Iterator[str]:
    if kernel.schedule not in CUTLASS_SM90 and config.cluster not in (None, (1, 1)):
        yield f"has no clusters, got {config.cluster}"
    if kernel.schedule == "simt":
        yield from _simt_faults(kernel, config)
    else:
        yield from _operand_faults(problem)
        if kernel.schedule in CUTLASS_SM90:
            yield from _cutlass_sm90_type_faults(kernel.operands)
            yield from _cutlass_sm90_shape_faults(kernel)
        else:
            yield from _multistage_faults(kernel, problem)
    if kernel.stages < 2:
        yield f"needs at least 2 stages, got {kernel.stages}"
    if (size := kernel.stages * _stage_bytes(kernel.operands, kernel.tile)) > _SHARED_BYTES:
        yield f"has {_SHARED_BYTES >> 10} KiB of shared memory, and its stages take {size >> 10}"


def _simt_faults(kernel: Kernel, config: GemmConfig) -> Iterator[str]:
    if not {*kernel.tile[:2]} <= {32, 64, 128} or kernel.tile[2] not in (8, 16, 32):
        yield f"takes a tile with M and N of 32, 64 or 128 and K of 8, 16 or 32, got {kernel.tile}"
    if config.stages not in (None, kernel.stages):
        yield f"has {kernel.stages} stages, got {config.stages}"


def _operand_faults(problem: Problem) -> Iterator[str]:
    if problem.is_exact_fp32:
        yield "would round fp32 operands, and so needs allow_tf32"
    for name, operand in zip(
        "ba" if problem.is_transposed else "ab", (problem.a, problem.b), strict=True
    ):
        if not operand.has_vectors:
            yield f"needs rows or columns of {name} that are contiguous and start on 16 bytes"


def _cutlass_sm90_type_faults(operands: Operands) -> Iterator[str]:
    a, b, a_is_k_major, b_is_k_major = operands
    if a == "f64":
        yield "has no fp64"
    if (TYPES[a] != TYPES[b] or b in FP8) and not (a_is_k_major and b_is_k_major):
        yield "takes fp8 and mixed operands only as a row-major a and a column-major b"
    if operands.widest != 2 and not b_is_k_major:
        yield "needs a row-major a or a column-major b, unless both have 16 bits"


def _cutlass_sm90_shape_faults(kernel: Kernel) -> Iterator[str]:
    (rows, columns, tile_k), (down, across) = kernel.tile, kernel.cluster
    a, b, a_is_k_major, _ = kernel.operands
    row_step = 128 if kernel.schedule == "cooperative" else 64
    column_step = max(8 * down, 16 if TYPES[b] == 1 else 8)
    # An operand that passes through registers is fetched four instructions ahead.
    in_registers = TYPES[a] != TYPES[b] or (TYPES[a] != 2 and not a_is_k_major)
    k_step = (128 if in_registers else 32) // TYPES[b]
    if not {down, across} <= {1, 2, 4} or down * across > 8:
        yield f"takes a cluster of up to 8 blocks, with sides of 1, 2 or 4, got {kernel.cluster}"
    if rows % row_step or columns % column_step or tile_k % k_step or max(kernel.tile) > 256:
        steps = (row_step, column_step, k_step)
        yield f"takes a tile of multiples of {steps}, each up to 256, got {kernel.tile}"
    if b in FP8 and tile_k > 128:
        yield f"takes an fp8 tile with K up to 128, as its accumulator is short, got {kernel.tile}"
    registers = rows * columns // (2 * row_step) * TYPES[kernel.accumulator] // 4
    if b in FP8:
        registers += columns // (4 if columns > 128 else 2)  # for a run of short sums
    if registers > 256:
        yield f"has too few registers for the accumulator of the tile {kernel.tile}"


def _multistage_faults(kernel: Kernel, problem: Problem) -> Iterator[str]:
    a, b, a_is_k_major, b_is_k_major = operands = kernel.operands
    rows, columns, tile_k = kernel.tile
    if a in FP8 or b in FP8:
        yield "has no fp8"
    if 1 in (TYPES[a], TYPES[b]) and not (a_is_k_major and b_is_k_major):
        yield "takes 8-bit operands only as a row-major a and a column-major b"
    lines = (
        (a, problem.k if a_is_k_major else problem.m),
        (b, problem.k if b_is_k_major else problem.n),
    )
    if a != "f64" and any(TYPES[name] * length % 16 for name, length in lines):
        yield "needs operands whose contiguous rows or columns are a multiple of 16 bytes long"
    sides, most = ((32, 64, 128), 128 * 128) if a == "f64" else ((64, 128, 256), 128 * 256)
    narrow = a == "f64" or TYPES[a] != TYPES[b]
    tile_ks = [size // operands.widest for size in ((128,) if narrow else (64, 128))]
    if not {rows, columns} <= {*sides} or rows * columns > most or tile_k not in tile_ks:
        expected = f"M and N among {sides}, M * N up to {most} and K among {tuple(tile_ks)}"
        yield f"takes a tile with {expected}, got {kernel.tile}"
