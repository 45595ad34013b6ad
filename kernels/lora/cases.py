"""The shapes that multi-LoRA is tested and timed at, its inputs, and its error bounds."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernels.lora import reference
from kernels.models import LLAMA_3_8B, Model
from kernels.workload import Benchmarks, Step, Workload


class Case(NamedTuple):
    """Each sequence is `length` consecutive tokens of one adapter."""

    sequences: int
    length: int
    adapters: int
    rank: int
    k: int
    widths: tuple[int, ...]
    dtype: torch.dtype = torch.bfloat16

    @property
    def tokens(self) -> int:
        return self.sequences * self.length

    def __str__(self) -> str:
        widths, dtype = "+".join(map(str, self.widths)), str(self.dtype).removeprefix("torch.")
        batch = f"{self.sequences}x{self.length}"
        return f"t{batch}_l{self.adapters}_r{self.rank}_k{self.k}_n{widths}_{dtype}"


HALF_DTYPES = (torch.float16, torch.bfloat16)
MODEL_WIDTHS = (
    128, 256, 512, 896, 1024, 1152, 1216, 1280, 1536, 1664, 2048, 2240, 2304, 2368, 2432, 2560,
    2752, 3072, 3328, 3456, 3584, 3712, 4096, 4480, 4608, 4736, 4864, 5120, 5504, 5632, 5888, 6144,
    6400, 6848, 6912, 7168, 7424, 8192, 8960, 9216, 9472, 10240, 11008, 11264, 13824, 14336, 14784,
    14848, 15360, 18944, 22016, 22528, 24576, 27392, 27648, 29568, 29696, 32000, 32256, 32512,
    32768, 33024, 36864, 43264, 49152, 49408, 60544, 60672, 64000, 64256, 102400, 102656, 128000,
    128256,
)  # fmt: skip
_SHARD_WIDTHS = sorted({width // ways for width in MODEL_WIDTHS for ways in (1, 2, 8, 16, 64)})

# The two parameter grids of vLLM's LoRA kernel tests.
BATCH_GRID = [
    Case(sequences, 128, adapters, rank, 2049, (2049,) * slices, dtype)
    for sequences, adapters, rank, slices, dtype in product(
        (1, 4, 16, 32), (1, 8, 32, 128), (1, 4, 8, 16, 32, 64, 128, 256), (1, 2, 3), HALF_DTYPES
    )
]
WIDTH_GRID = [
    Case(4, 128, 4, 32, width, (width,) * slices, dtype)
    for width, slices, dtype in product(_SHARD_WIDTHS, (1, 2, 3), HALF_DTYPES)
]
DECODE_GRID = [
    Case(tokens, 1, adapters, rank, 4096, widths, dtype)
    for tokens, adapters, rank, widths, dtype in product(
        (1, 7, 32, 129, 256), (1, 8, 32), (8, 16, 32, 64), ((4096,), (4096, 512, 1024)), HALF_DTYPES
    )
]


def random_ids(case: Case, device: torch.device) -> Tensor:
    """The first sequence takes the last slot; the others take any, or the base model."""
    ids = torch.randint(-1, case.adapters, (case.sequences,), dtype=torch.int32, device=device)
    ids[:1].fill_(case.adapters - 1)
    return ids.repeat_interleave(case.length)


def random_operands(case: Case, device: torch.device) -> dict[str, Any]:
    """x, a, b and y: signed, and scaled so that x, hidden, y and the update are all about 1."""

    def normal(*shape: int, terms: int = 1) -> Tensor:
        return torch.empty(shape, dtype=case.dtype, device=device).normal_(0, max(terms, 1) ** -0.5)

    return {
        "x": normal(case.tokens, case.k),
        "a": [normal(case.adapters, case.rank, case.k, terms=case.k) for _ in case.widths],
        "b": [normal(case.adapters, width, case.rank, terms=case.rank) for width in case.widths],
        "y": normal(case.tokens, sum(case.widths)),
    }


def packed(a: Sequence[Tensor], ranks: Tensor | None) -> Tensor:
    """The slices' rows in one tensor. A slot of true rank r has slice s from row s * r on."""
    padded, rank = torch.cat(list(a), dim=1), a[0].shape[1]
    if ranks is None:
        return padded
    slots, rows = (torch.arange(size, device=ranks.device) for size in padded.shape[:2])
    pitches = ranks.clamp(1, rank)[:, None]
    sources = rows // pitches * rank + rows % pitches
    return padded[slots[:, None], sources.clamp_max(len(rows) - 1)]  # the last row is padding


# The error of an fp32 sum, relative to the sum of its terms' magnitudes. Tensor cores truncate.
SUM_ERROR = 2.0**-17


def rounding_error(
    exact: Tensor, error: Tensor | float, dtype: torch.dtype, range_of: torch.dtype | None = None
) -> Tensor:
    """How far from `exact` a value within `error` of it can be once rounded to `dtype`.

    With `range_of`, it takes only its precision from `dtype`.
    """
    min_normal = torch.finfo(range_of or dtype).smallest_normal
    return error + (exact.abs() + error).clamp(min=min_normal) * (torch.finfo(dtype).eps / 2)


def shrink_error(
    x: Tensor, a: Sequence[Tensor], ids: Tensor, scale: float | Tensor, ranks: Tensor | None
) -> Tensor:
    """A bound on the error of each element of hidden, before it is rounded."""
    size = scale.abs() if isinstance(scale, Tensor) else abs(scale)
    return SUM_ERROR * reference.shrink(x.abs(), [part.abs() for part in a], ids, size, ranks)


def expand_error(
    hidden: Tensor,
    hidden_error: Tensor | float,
    b: Sequence[Tensor],
    y: Tensor,
    ids: Tensor,
    offset: int,
    ranks: Tensor | None,
) -> Tensor:
    """A bound on the error of each element of y before it is rounded, from that of hidden after."""
    error = hidden_error + SUM_ERROR * hidden.abs()
    added = torch.finfo(torch.float32).eps * y.double().abs().nan_to_num(0, 0)
    return reference.expand(error, [part.abs() for part in b], added, ids, offset, True, ranks)


class Batch(NamedTuple):
    """Who a benchmark's tokens belong to."""

    ids: Tensor  # on the host
    slots: int
    prefill: bool  # what an engine would tell the kernels that ask for its phase
    ranks: tuple[int, ...] | None = None  # each slot's true rank


class Layer(NamedTuple):
    """A benchmark's inputs."""

    case: Case  # of the first projection; the others differ in K and widths alone
    ids: Tensor
    prefill: bool
    ranks: Tensor | None  # the weights past them are zero
    projections: list[dict[str, Any]]


def _make_layer(cases: Sequence[Case], batch: Batch, device: torch.device) -> Layer:
    projections, ranks = [random_operands(case, device) for case in cases], None
    if batch.ranks:
        ranks = torch.tensor(batch.ranks, dtype=torch.int32, device=device)
        padding = torch.arange(cases[0].rank, device=device) >= ranks[:, None]
        for projection in projections:
            for down, up in zip(projection["a"], projection["b"], strict=True):
                down.masked_fill_(padding[:, :, None], 0)
                up.masked_fill_(padding[:, None, :], 0)
    return Layer(cases[0], batch.ids.to(device, torch.int32), batch.prefill, ranks, projections)


def plain_update(batch: Batch, device: torch.device) -> Callable[..., Tensor]:
    """`lora_apply` as one would write it in PyTorch, with the tokens grouped beforehand."""
    groups = [(batch.ids == slot).nonzero()[:, 0].to(device) for slot in range(batch.slots)]

    def project(x: Tensor, a: list[Tensor], b: list[Tensor], y: Tensor) -> Tensor:
        for slot, rows in enumerate(groups):
            own = x[rows]
            parts = [own @ down[slot].T @ up[slot].T for down, up in zip(a, b, strict=True)]
            y.index_add_(0, rows, torch.cat(parts, dim=1))
        return y

    return project


def workload(model: Model, rank: int, batch: Batch, device: torch.device) -> Workload:
    """The four adapted projections of one layer."""
    tokens, adapters = len(batch.ids), batch.slots
    cases = [Case(tokens, 1, adapters, rank, *shape) for shape in model.projections.values()]
    counts = batch.ids[batch.ids >= 0].bincount(minlength=adapters)
    ranks = torch.tensor(batch.ranks or (rank,) * adapters)
    weights = sum(case.k + width for case in cases for width in case.widths)  # for each rank
    read, written = sum(case.k for case in cases), sum(sum(case.widths) for case in cases)
    moved = int(ranks[counts > 0].sum()) * weights + int(counts.sum()) * (read + 2 * written)

    def ours(tilewright: ModuleType, layer: Layer, backend: str | None) -> Step:
        plan = tilewright.LoraPlan(adapters, tokens, device)
        plan.update(layer.ids)
        apply = partial(tilewright.lora_apply, plan=plan, ranks=layer.ranks, backend=backend)
        calls = [partial(apply, **projection) for projection in layer.projections]
        outputs = [projection["y"] for projection in layer.projections]

        def step() -> list[Tensor]:
            for call in calls:
                call()
            return outputs

        return step

    def plain(layer: Layer) -> Step:
        project = plain_update(batch, device)
        return lambda: [project(**projection) for projection in layer.projections]

    return Workload(
        bytes_moved=2 * moved,
        bytes_held=2 * (adapters * rank * weights + tokens * (read + written)),
        flops=2 * int(counts @ ranks) * weights,
        inputs=partial(_make_layer, cases, batch, device),
        ours=ours,
        plain=plain,
        expected=lambda layer: [reference.apply(**one, ids=layer.ids) for one in layer.projections],
        tolerance=5e-3,
    )


def even_batch(sequences: int, length: int, adapters: int) -> Batch:
    """With every adapter equally busy."""
    shuffled = torch.randperm(sequences, generator=torch.Generator().manual_seed(0))
    return Batch((shuffled % adapters).repeat_interleave(length), adapters, prefill=length > 1)


# The rank and the batch of each benchmark.
BATCHES = {
    "decode_t1_l1_r16": (16, even_batch(1, 1, 1)),
    "decode_t32_l8_r16": (16, even_batch(32, 1, 8)),
    "decode_t32_l32_r16": (16, even_batch(32, 1, 32)),
    "decode_t128_l8_r64": (64, even_batch(128, 1, 8)),
    "decode_t256_l32_r32": (32, even_batch(256, 1, 32)),
    "prefill_t2048_l8_r16": (16, even_batch(16, 128, 8)),
    "prefill_t8192_l8_r64": (64, even_batch(16, 512, 8)),
}
BENCHMARKS: Benchmarks = {
    name: partial(workload, LLAMA_3_8B, *batch) for name, batch in BATCHES.items()
}
