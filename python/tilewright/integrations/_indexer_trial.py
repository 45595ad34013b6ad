"""What trials of the indexer against a server's own share."""

import torch
from torch import Tensor

from tilewright.integrations._compatibility import Incompatible
from tilewright.integrations._trial import Normal

_LEAST_SHARED = 0.99  # of a row's keys. Only scores at the very cut may fall either way


def random_codes(draw: Normal, *shape: int) -> Tensor:
    return (64 * draw(*shape)).to(torch.float8_e4m3fn)


def random_pages(draw: Normal, blocks: int, page: int, head_dim: int) -> Tensor:
    """`draw` gives fp32."""
    parts = random_codes(draw, blocks, page * head_dim), draw(blocks, page).sigmoid()
    return torch.cat([part.view(torch.uint8) for part in parts], 1).view(blocks, page, -1)


def keys_in(page: Tensor, head_dim: int) -> Tensor:
    """The values that one page's bytes stand for, with a row for each key."""
    slots = page.numel() // (head_dim + 4)
    codes, scales = page.flatten().split([slots * head_dim, slots * 4])
    keys = codes.view(torch.float8_e4m3fn).view(slots, head_dim).float()
    return keys * scales.view(torch.float32)[:, None]


def require_same_keys(ours: Tensor, theirs: Tensor) -> None:
    """In any order, but with each row's padding last."""
    for one, other in zip(ours.cpu(), theirs.cpu(), strict=True):
        if not torch.equal(one >= 0, other >= 0):
            raise Incompatible("it selects another number of keys than we do")
        if (shared := float(torch.isin(one[one >= 0], other).float().mean())) < _LEAST_SHARED:
            raise Incompatible(f"only {shared:.0%} of the keys that it selects are ours")
