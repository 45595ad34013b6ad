"""The engines' pages of bytes: each holds its keys' e4m3 codes, and then their fp32 scales."""

import torch
from torch import Tensor


def join(codes: Tensor, scales: Tensor) -> Tensor:
    """uint8 [blocks, page, d + 4], of codes and scales in the shapes of the int8 caches."""
    blocks, page, _, head_dim = codes.shape
    rows = (codes.float().to(torch.float8_e4m3fn), scales.float())
    pages = torch.cat([part.view(torch.uint8).flatten(1) for part in rows], dim=1)
    return pages.view(blocks, page, head_dim + 4)


def parts(pages: Tensor) -> tuple[Tensor, Tensor]:
    """What `join` was given, as fp32 copies."""
    (blocks, page), head_dim = pages.shape[:2], pages.shape[-1] - 4
    codes, scales = pages.flatten(1).split([page * head_dim, page * 4], dim=1)
    codes = codes.reshape(blocks, page, 1, head_dim).view(torch.float8_e4m3fn)
    scales = pages.new_empty(scales.numel()).copy_(scales.flatten()).view(torch.float32)
    return codes.float(), scales.view(blocks, page, 1, 1)
