"""The checks that both of the indexer's ops make."""

import torch
from torch import Tensor

from tilewright._runtime.checks import Checker
from tilewright._runtime.overlap import has_address
from tilewright.ops.indexer.pages import SCALE_BYTES


def count_tokens(op: str, name: str, tensor: Tensor) -> int:
    """Just enough checking to allocate the outputs. The op does the rest."""
    if not isinstance(tensor, Tensor):
        Checker(op).wrong_type(name, "a tensor", type(tensor).__name__)
    return tensor.shape[0] if tensor.ndim else 0


def absent(check: Checker, name: str, value: object, reason: str) -> None:
    if value is not None:
        check.wrong_type(name, f"None {reason}", type(value).__name__)


def caches(
    check: Checker,
    keys: Tensor,
    scales: Tensor | None,
    head_dim: int,
    *,
    is_fp8: bool,
    written: bool,
) -> None:
    if is_fp8:
        _pages(check, keys, head_dim, written=written)
        absent(check, "k_scale_cache", scales, "in the fp8 format, whose pages hold the scales")
        return
    check.tensor("k_cache", keys, ["blocks", "page", 1, head_dim], [torch.int8], written=written)
    check.tensor("k_scale_cache", scales, [*keys.shape[:2], 1, 1], [torch.float16], written=written)


def _pages(check: Checker, pages: Tensor, head_dim: int, *, written: bool) -> None:
    one_head = [1] * (isinstance(pages, Tensor) and pages.ndim == 4)
    shape: list[int | str] = ["blocks", "page", *one_head, head_dim + SCALE_BYTES]
    check.tensor("k_cache", pages, shape, [torch.uint8], written=written)
    if head_dim % SCALE_BYTES:
        check.wrong_value("the head size", f"a multiple of {SCALE_BYTES} in fp8", head_dim)
    if not (pages.numel() and has_address(pages)):
        return
    starts = (pages.data_ptr(), pages.storage_offset(), pages.stride(0) * (len(pages) > 1))
    if not pages[0].is_contiguous() or any(start % SCALE_BYTES for start in starts):
        expected = f"made of contiguous pages that start on {SCALE_BYTES} bytes"
        got = f"strides {list(pages.stride())} at offset {pages.storage_offset()}"
        check.wrong_value("k_cache", expected, got)
