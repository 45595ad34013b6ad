"""Seeded, signed inputs for the indexer's ops."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Literal

import torch
from torch import Tensor

from kernels.indexer import pages
from kernels.indexer.reference import Weights

# The keyword arguments of an op. The prolog's "w" is a `Weights`, still to be packed.
Inputs = dict[str, Any]


@dataclass(frozen=True)
class Case:
    """A call of the prolog. The defaults are small enough for a simulator."""

    tokens: int = 5
    hidden: int = 128
    rank: int = 128
    heads: int = 2
    head_dim: int = 128
    rope: int = 64
    page: int = 16
    blocks: int | None = None  # None: a few more slots than tokens
    hadamard: Literal["dense", "real"] | None = "dense"
    norm_dtype: torch.dtype = torch.bfloat16
    index_dtype: torch.dtype = torch.int64
    is_neox: bool = True
    eps: float = 1e-6


@dataclass(frozen=True)
class Search:
    """A call of the top-k. Each sequence is (new tokens, keys)."""

    sequences: tuple[tuple[int, int], ...] = ((3, 70), (1, 5), (6, 41))
    top_k: int = 16
    heads: int = 4
    head_dim: int = 128
    page: int = 16
    index_dtype: torch.dtype = torch.int32
    exact: bool = False  # small whole numbers: fp32 rounds no score, and many scores tie
    fp8: bool = False  # the engines' format, in place of int8


class Draws:
    def __init__(self, device: torch.device, seed: int) -> None:
        self._source: dict[str, Any] = {
            "generator": torch.Generator(device).manual_seed(seed),
            "device": device,
        }

    def uniform(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.rand(shape, **self._source).mul_(2).sub_(1).to(dtype)

    def codes(self, *shape: int, low: int = -128, high: int = 127) -> Tensor:
        return torch.randint(low, high + 1, shape, dtype=torch.int8, **self._source)

    def shuffled(self, count: int) -> Tensor:
        return torch.randperm(count, **self._source)


def hadamard(size: int, device: torch.device) -> Tensor:
    """Sylvester's matrix, scaled to keep lengths. `size` is a power of two."""
    matrix = torch.ones(1, 1, device=device)
    while len(matrix) < size:
        matrix = torch.kron(matrix.new_tensor([[1, 1], [1, -1]]), matrix)
    return (matrix * size**-0.5).bfloat16()


def make_weights(case: Case, draw: Draws, device: torch.device) -> Weights:
    d, columns = case.head_dim, case.heads * case.head_dim

    def mixer() -> Tensor | None:
        if case.hadamard is None:
            return None
        return hadamard(d, device) if case.hadamard == "real" else draw.uniform(d, d)

    return Weights(
        w_qb=draw.codes(columns, case.rank).T,
        w_qb_scale=draw.uniform(columns, 1, dtype=torch.float32),
        wk=draw.uniform(case.hidden, d),
        w_proj=draw.uniform(case.hidden, case.heads),
        ln_gamma=draw.uniform(d, dtype=case.norm_dtype),
        ln_beta=draw.uniform(d, dtype=case.norm_dtype),
        hadamard_q=mixer(),
        hadamard_k=mixer(),
    )


def make_inputs(case: Case, device: torch.device, seed: int = 0) -> Inputs:
    """The caches are already full, the slots are shuffled, and the halves of cos and sin differ."""
    draw, tokens = Draws(device, seed), case.tokens
    w = make_weights(case, draw, device)
    blocks = tokens // case.page + 2 if case.blocks is None else case.blocks
    angles = draw.uniform(tokens, case.rope, dtype=torch.float32) * torch.pi
    return {
        "x": draw.uniform(tokens, case.hidden),
        "q_norm": draw.codes(tokens, case.rank),
        "q_norm_scale": draw.uniform(tokens, 1, dtype=torch.float32) * 1e-3,
        "cos": angles.cos().bfloat16(),
        "sin": angles.sin().bfloat16(),
        "slots": draw.shuffled(max(blocks * case.page, tokens))[:tokens].to(case.index_dtype),
        "k_cache": draw.codes(blocks, case.page, 1, case.head_dim),
        "k_scale_cache": draw.uniform(blocks, case.page, 1, 1, dtype=torch.float16),
        "w": w,
        "eps": case.eps,
        "is_neox": case.is_neox,
    }


def make_paging(search: Search, device: torch.device, seed: int = 0) -> Inputs:
    """A shuffled table that uses every block of the cache once, and the sequences' lengths."""
    new, lengths = ([pair[i] for pair in search.sequences] for i in (0, 1))
    shape = (len(lengths), -(-max(lengths, default=0) // search.page))
    table = Draws(device, seed).shuffled(shape[0] * shape[1]).view(shape)
    return {
        "block_table": table.to(search.index_dtype),
        "seq_lens": torch.tensor(lengths, dtype=search.index_dtype, device=device),
        "cu_seqlens_q": torch.tensor([0, *accumulate(new)], device=device).to(search.index_dtype),
    }


def new_slots(search: Search, block_table: Tensor) -> Tensor:
    """Where each sequence's new tokens belong."""
    offsets = torch.arange(search.page, device=block_table.device)
    slots = (block_table.long()[..., None] * search.page + offsets).flatten(1)
    return torch.cat(
        [slots[i, keys - new : keys] for i, (new, keys) in enumerate(search.sequences)]
    )


def make_search(search: Search, device: torch.device, seed: int = 0) -> Inputs:
    draw, paging = Draws(device, seed), make_paging(search, device, seed)
    queries = (sum(new for new, _ in search.sequences), search.heads)
    keys = (paging["block_table"].numel(), search.page, 1)

    def codes(*shape: int) -> Tensor:
        return draw.codes(*shape, low=-1, high=1) if search.exact else draw.codes(*shape)

    def scales(*shape: int) -> Tensor:
        if search.exact:
            return draw.codes(*shape, low=-2, high=2).half()
        return draw.uniform(*shape, dtype=torch.float16)

    inputs = {
        "q": codes(*queries, search.head_dim),
        "q_scale": scales(*queries, 1),
        "head_weights": scales(*queries),
        "k_cache": codes(*keys, search.head_dim),
        "k_scale_cache": scales(*keys, 1),
        **paging,
        "top_k": search.top_k,
    }
    return as_fp8(inputs) if search.fp8 else inputs


def as_fp8(inputs: Inputs) -> Inputs:
    """An int8 call of the top-k in the engines' format. Codes past 16 are rounded."""
    return inputs | {
        "q": inputs["q"].float().to(torch.float8_e4m3fn),
        "q_scale": None,
        "head_weights": inputs["head_weights"].float() * inputs["q_scale"][..., 0],
        "k_cache": pages.join(inputs["k_cache"], inputs["k_scale_cache"]),
        "k_scale_cache": None,
    }
