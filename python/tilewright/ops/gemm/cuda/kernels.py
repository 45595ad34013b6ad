"""Describes a CUDA kernel, writes its source, and lists the kernels that are built ahead of time.

Bazel runs this file with the paths of sources to write, so it imports only the standard library.
"""

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

# The bytes of each.
TYPES = {"f64": 8, "f32": 4, "bf16": 2, "f16": 2, "e4m3": 1, "e5m2": 1, "i8": 1, "u8": 1, "i32": 4}
FP8 = ("e4m3", "e5m2")
CUTLASS_SM90 = ("cooperative", "pingpong")
SHARDS = 8  # the prebuilt kernels share this many sources, as each parses CUTLASS anew
# Rows, columns and stages. The wide ones serve a narrow N with a long K.
_SWAP_AB_SHAPES = (16, 64, 8), (32, 64, 8), (64, 64, 6), (128, 64, 8), (96, 128, 7), (128, 128, 6)


class Operands(NamedTuple):
    """An operand is K-major if it is contiguous along K: a row-major a, or a column-major b."""

    a: str
    b: str
    a_is_k_major: bool = True
    b_is_k_major: bool = True

    @property
    def widest(self) -> int:
        return max(TYPES[self.a], TYPES[self.b])


class Kernel(NamedTuple):
    schedule: str  # one of GemmConfig's, or "persistent", "swap_ab" or "overlap"
    operands: Operands
    accumulator: str
    # A persistent kernel chooses these three at run time, and is named for a large tile's.
    tile: tuple[int, ...]
    stages: int
    cluster: tuple[int, ...] = (1, 1)
    has_block_scales: bool = False
    adds_runs: bool = False  # see csrc/common/cuda/gemm/runs.cuh

    @property
    def name(self) -> str:
        """That of its symbol. As in BLAS, "tn" is a row-major a and a column-major b."""
        a, b, a_is_k_major, b_is_k_major = self.operands
        layouts = "nt"[a_is_k_major] + "tn"[b_is_k_major]
        tile, cluster = ("x".join(map(str, sizes)) for sizes in (self.tile, self.cluster))
        types = f"{a}_{b}_{layouts}_{self.accumulator}" + "_blocks" * self.has_block_scales
        return f"{self.schedule}_{types}_{tile}_{self.stages}_{cluster}" + "_runs" * self.adds_runs

    @property
    def header(self) -> str:
        if self.schedule in ("persistent", "swap_ab"):
            return f"csrc/common/cuda/gemm/{self.schedule}.cuh"
        stem = "cutlass_sm90" if self.schedule in CUTLASS_SM90 else self.schedule
        return f"csrc/gemm/cuda/{stem}.cuh"

    @property
    def definition(self) -> str:
        a, b, a_is_k_major, b_is_k_major = self.operands
        types = f"element::{a}, {a_is_k_major:d}, element::{b}, {b_is_k_major:d}"
        sizes = ", ".join(map(str, (*self.tile, self.stages, *self.cluster)))
        description = f"Description<{types}, element::{self.accumulator}, {sizes}>"
        if self.has_block_scales:
            description = f"BlockScaled<{description}>"
        if self.adds_runs:
            description = f"InRuns<{description}>"
        launcher = f"{self.schedule.title().replace('_', '')}<{description}>"
        return f"TILEWRIGHT_GEMM({self.name}, {launcher})"


def simt(accumulator: str, tile: tuple[int, ...] = (64, 64, 16)) -> Kernel:
    """It reads its operands' types and strides at run time."""
    return Kernel("simt", Operands(accumulator, accumulator), accumulator, tile, stages=2)


def source(kernels: Sequence[Kernel]) -> str:
    lines = ["#define NDEBUG"]  # an assert in a mainloop would serialise its wgmmas
    if any(map(_needs_rare_wgmma, kernels)):
        lines.append("#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED")
    lines += [f'#include "{header}"' for header in sorted({kernel.header for kernel in kernels})]
    return "\n".join([*lines, *(kernel.definition for kernel in kernels), ""])


def _needs_rare_wgmma(kernel: Kernel) -> bool:
    """CUTLASS leaves other widths out unless asked, as they are slow to compile."""
    is_rare = kernel.tile[1] not in (8, 16, 32, 64, 96, 128, 192, 256)
    return kernel.schedule in CUTLASS_SM90 and is_rare


def _prebuilt() -> Iterator[Kernel]:
    for name, accumulator in ("bf16", "f32"), ("f16", "f32"), ("e4m3", "f32"), ("i8", "i32"):
        k_major, tile_k = Operands(name, name), 128 // TYPES[name]
        for *tile, stages in _SWAP_AB_SHAPES:
            yield Kernel("swap_ab", k_major, accumulator, (*tile, tile_k), stages)
        persistent = Kernel("persistent", k_major, accumulator, (256, 128, tile_k), 4, (2, 1))
        yield persistent
        if accumulator == "f32":
            yield persistent._replace(tile=(128, 128, tile_k), adds_runs=True)
        if name in FP8:
            yield Kernel("overlap", k_major, accumulator, (128, 128, tile_k), 6)
        else:
            yield Kernel("pingpong", k_major, accumulator, (128, 128, tile_k), 6, (2, 1))
        if TYPES[name] == 2:
            plain = k_major._replace(b_is_k_major=False)
            yield Kernel("cooperative", plain, accumulator, (128, 256, tile_k), 4, (2, 1))
            yield Kernel("pingpong", plain, accumulator, (64, 128, tile_k), 8)
    yield from map(simt, ("f32", "f64", "i32"))


_PLAIN = tuple(_prebuilt())
PREBUILT = (*_PLAIN, *(k._replace(has_block_scales=True) for k in _PLAIN if k.operands.a in FP8))


def prebuilt_sources() -> list[str]:
    """Kernels of a kind are dealt out in turn, so that the sources take about as long."""
    kernels = sorted(PREBUILT, key=lambda kernel: kernel.header)
    return [source(kernels[shard::SHARDS]) for shard in range(SHARDS)]


if __name__ == "__main__":
    for path, text in zip(sys.argv[1:], prebuilt_sources(), strict=True):
        Path(path).write_text(text)
