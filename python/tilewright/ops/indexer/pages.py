"""The engines' fp8 cache: each page of bytes holds its keys' codes, and then their fp32 scales."""

import torch
from torch import Tensor

SCALE_BYTES = 4


def split(k_cache: Tensor, k_scale_cache: Tensor | None) -> tuple[Tensor, Tensor]:
    """Views of either format's codes, [blocks, page, 1, d], and scales, [blocks, page, 1, 1]."""
    if k_scale_cache is not None:
        return k_cache, k_scale_cache
    (blocks, page), head_dim = k_cache.shape[:2], k_cache.shape[-1] - SCALE_BYTES
    shape = (blocks, page, 1)
    if not k_cache.numel():
        codes = k_cache.new_empty(*shape, head_dim, dtype=torch.float8_e4m3fn)
        return codes, k_cache.new_empty(*shape, 1, dtype=torch.float32)

    def rows(width: int, offset: int) -> Tensor:
        strides = (k_cache.stride(0) if blocks > 1 else page * width, width, width, 1)
        return k_cache.as_strided((*shape, width), strides, k_cache.storage_offset() + offset)

    codes, scales = rows(head_dim, 0), rows(SCALE_BYTES, page * head_dim)
    return codes.view(torch.float8_e4m3fn), scales.view(torch.float32)
