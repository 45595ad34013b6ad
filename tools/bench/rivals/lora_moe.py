"""SGLang's LoRA on experts: its routing, kernels and tiles for Hopper, on one stream."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernels.lora.moe_cases import Layer
from kernels.workload import Step


class _Projection(NamedTuple):
    """As SGLang keeps it: slices in one tensor, and one axis for all adapters' experts."""

    x: Tensor
    a: Tensor
    b: Tensor
    y: Tensor
    edges: tuple[int, ...]


def _lay_out(
    x: Tensor, a: list[Tensor], b: list[Tensor], y: Tensor, topk_weights: Tensor | None = None
) -> _Projection:
    """The routing weights are not timed, since it applies them as it sums the experts."""
    if topk_weights is not None:
        x = (x * topk_weights[..., None]).to(x.dtype).flatten(0, 1)
    down, up = (torch.cat(slices, dim=2).flatten(0, 1) for slices in (a, b))
    return _Projection(x, down, up, y, tuple(accumulate((part.shape[2] for part in b), initial=0)))


def sglang(layers: Sequence[Layer]) -> list[Step]:
    from sglang.kernels.ops.lora.common.lora_a import grouped_lora_a, per_row_lora_a
    from sglang.kernels.ops.lora.common.lora_b import grouped_lora_b, slice_geometry
    from sglang.kernels.ops.lora.moe.activation import ActivationFn
    from sglang.srt.lora.moe.plan import AFamily, Site, resolve_plans
    from sglang.srt.lora.moe.routing import build_moe_routes
    from sglang.srt.lora.utils import Phase
    from sglang.srt.lora.workspace import LoraWorkspace

    case, ids, topk_ids, prefill, _ = layers[0]
    chosen = resolve_plans(
        architecture="sm90",
        is_shared_outer=False,
        physical_rank=case.rank,
        activation=ActivationFn.SILU,
        hidden_size=case.k,
        num_local_experts=case.experts,
        quant_family="bf16",
        vendor="cutedsl",
    )[Phase.PREFILL if prefill else Phase.DECODE]
    plan, tiles, workspace = chosen.plan, chosen.tiles.config_for(case.tokens), LoraWorkspace()
    workspace.begin_forward(graph_mode=True)

    def project(one: _Projection, shrink: Any, routes: Any) -> Tensor:
        hidden, by_group = one.x.new_empty(topk_ids.numel(), one.a.shape[1]), routes.aligned(False)
        by_row = shrink.family is AFamily.PER_ROW
        kernel, route = (
            (per_row_lora_a, routes.raw(False)) if by_row else (grouped_lora_a, by_group)
        )
        of_a, of_b = tiles.for_a(shrink.site), tiles.for_b(shrink.site)
        kernel(one.x, one.a, hidden, route, config=of_a, pair_input=shrink.site is Site.DOWN)
        grouped_lora_b(
            *(hidden, one.b, one.y.flatten(0, 1), by_group),
            geometry=slice_geometry(one.edges, of_b["BLOCK_SIZE_N"], ids.device),
            config=of_b,
            add_inplace=True,
            zero_sentinel=False,
        )
        return one.y

    def step(gate_up: _Projection, down: _Projection) -> list[Tensor]:
        routes = build_moe_routes(
            plan,
            topk_ids=topk_ids,
            token_lora_mapping=ids,
            num_local_experts=case.experts,
            max_loras=case.adapters,
            block_size=tiles.routing_block_size,
            workspace=workspace,
        )
        return [project(gate_up, plan.gate_up_a, routes), project(down, plan.down_a, routes)]

    return [partial(step, *(_lay_out(**one) for one in layer.projections)) for layer in layers]
