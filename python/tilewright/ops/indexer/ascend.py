"""The indexer's prolog on an Ascend NPU, in one launch.

It has run on Huawei's CPU simulator only.
"""

import functools

import torch
from torch import Tensor

from tilewright._runtime.ascend import Kernels, padded
from tilewright._runtime.backend import Declined, Launch, do_nothing
from tilewright.ops.indexer.calls import Plain, Prolog, head_weight_factor, is_fp8

_PACKED = ("query_panels", "hidden_panels", "hadamards", "column_scales", "layer_norm")
_FRACTAL_BYTES = 32
_MAX_K = 65280  # in whole steps, of the longest row that the cube can load


def pack(w: Plain) -> list[Tensor]:
    """The tensors named in `_PACKED`, as csrc/indexer/ascend/params.h describes them."""
    sizes = Kernels("indexer", w.wk.device).module
    (hidden, head_dim), rank, heads = w.wk.shape, len(w.w_qb), w.w_proj.shape[1]
    if is_fp8(w) or w.w_qb_scale is None:
        raise Declined("it needs the int8 format")
    if not 0 < head_dim <= sizes.WIDTH:
        raise Declined(f"it needs a head size from 1 to {sizes.WIDTH}, and got {head_dim}")
    if max(hidden, rank) > _MAX_K:
        raise Declined(f"it needs hidden and rank up to {_MAX_K}, and got {hidden} and {rank}")

    by_head = w.w_qb.view(rank, heads, head_dim).transpose(0, 1)
    of_x = torch.cat([padded(weight, sizes.WIDTH) for weight in (w.wk, w.w_proj)], dim=1)
    by_panel = of_x.unflatten(1, (-1, sizes.WIDTH)).transpose(0, 1)
    identity = torch.eye(head_dim, dtype=w.wk.dtype, device=w.wk.device)
    hadamards = torch.stack([identity if h is None else h for h in (w.hadamard_q, w.hadamard_k)])
    return [
        _fractals(padded(by_head, sizes.RANK_STEP, sizes.WIDTH)),
        _fractals(padded(by_panel, sizes.HIDDEN_STEP, sizes.WIDTH)),
        _fractals(padded(hadamards, sizes.WIDTH, sizes.WIDTH)),
        padded(w.w_qb_scale.view(heads, head_dim), sizes.WIDTH),
        padded(torch.stack([w.ln_gamma.float(), w.ln_beta.float()]), sizes.WIDTH),
    ]


def indexer_prolog(call: Prolog) -> Launch[Prolog]:
    kernels = Kernels("indexer", call.x.device)
    if call.layout != "ascend":
        raise Declined(f"it needs weights that were packed for it, and not for {call.layout}")
    return functools.partial(_launch, kernels) if len(call.x) else do_nothing


def _fractals(panels: Tensor) -> Tensor:
    """[panels, K, N] as [panels, K / C, N, C], with C values in 32 bytes."""
    return panels.unflatten(1, (-1, _FRACTAL_BYTES // panels.element_size())).mT.contiguous()


def _launch(kernels: Kernels, call: Prolog) -> None:
    assert call.k_scale_cache is not None
    sizes, (tokens, heads, head_dim), rope = kernels.module, call.q.shape, call.cos.shape[1]
    x, q_norm = padded(call.x, sizes.HIDDEN_STEP), padded(call.q_norm, sizes.RANK_STEP)
    partners, signs = _rope_tables(rope, call.is_neox, sizes.ROWS, sizes.WIDTH, x.device)
    inputs = {name: getattr(call, name).contiguous() for name in ("q_norm_scale", "cos", "sin")}
    written = {name: getattr(call, name).contiguous() for name in ("q", "q_scale", "head_weights")}
    written["k_cache"] = call.k_cache if call.k_cache.stride(3) == 1 else call.k_cache.contiguous()
    kernels.launch(
        "prolog",
        tokens=tokens,
        heads=heads,
        head_dim=head_dim,
        rope=rope,
        rank=q_norm.shape[1],
        hidden=x.shape[1],
        eps=call.eps,
        head_weight_factor=head_weight_factor(heads, head_dim),
        x=x,
        q_norm=q_norm,
        slots=call.slots.long().contiguous(),
        partners=partners,
        signs=signs,
        k_scale_cache=call.k_scale_cache,
        cache_slots=call.k_cache.shape[:2].numel(),
        page=call.k_cache.shape[1],
        code_block_stride=written["k_cache"].stride(0),
        code_row_stride=written["k_cache"].stride(1),
        scale_block_stride=call.k_scale_cache.stride(0),
        scale_row_stride=call.k_scale_cache.stride(1),
        **dict(zip(_PACKED, call.packed, strict=True)),
        **inputs,
        **written,
    )
    for name, result in written.items():
        if result is not getattr(call, name):
            getattr(call, name).copy_(result)


@functools.cache
def _rope_tables(
    rope: int, is_neox: bool, rows: int, width: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Where in a tile each value's partner lies, and the sign that it takes."""
    columns = torch.arange(rope, device="cpu")
    partners = columns.roll(rope // 2) if is_neox else columns ^ 1
    places = padded(partners, width) + width * torch.arange(rows, device="cpu")[:, None]
    return places.int().to(device), padded((columns - partners).sign(), width).float().to(device)
