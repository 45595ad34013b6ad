"""What the suites of LoRA on experts share: inputs, a step, and the oracle's verdict."""

import torch

import tilewright
from kernels.lora import moe_cases, moe_reference
from tests import harness
from tests.lora.support import NAN, indices
from tilewright.ops.lora.moe import api, cuda
from tilewright.ops.lora.moe.plan import UPDATE

ROUTING = ("ids", "topk_ids", "expert_map", "adapter_enabled")
_PER_TOKEN = ("x", "y", "ids", "topk_ids", "topk_weights")
_DEFAULTS = dict.fromkeys(["expert_map", "adapter_enabled", "topk_weights", "ranks"])


def make_inputs(case, device, *, offset=0, **options):
    """Random inputs with no padding. With an `offset`, y has as many spare columns on its right."""
    inputs = moe_cases.random_operands(case, device)
    columns = sum(case.widths) + 2 * offset
    inputs["y"] = inputs["y"].new_empty(case.tokens, case.top_k, columns).normal_()
    inputs["ids"] = indices(torch.randperm(case.tokens) % max(case.adapters, 1), device)
    experts = max(case.experts, case.top_k)
    inputs["topk_ids"], _ = moe_cases.random_routes(case.tokens, case.top_k, experts, device)
    fixed = {"experts": case.experts, "offset": offset, "scale": 0.75, "accumulate": True}
    return inputs | _DEFAULTS | fixed | options


def mixed_inputs(case, device, **options):
    """Inputs that use every option.

    Some tokens have no adapter, a third slot is disabled, and a quarter of the router's experts are
    elsewhere. Ranks are full, one short, about half and 1, by turns over adapters and slices.
    """
    slots, slices = torch.arange(case.adapters), torch.arange(len(case.widths))
    ranks = torch.tensor([case.rank, case.rank - 1, case.rank // 2 + 1, 1])
    routed = case.experts + -(-case.experts // 3)
    places = torch.randperm(routed)
    topk_ids, weights = moe_cases.random_routes(case.tokens, case.top_k, routed, device)
    defaults = {
        "ids": indices((torch.randperm(case.tokens) + 1) % (case.adapters + 1) - 1, device),
        "topk_ids": topk_ids,
        "topk_weights": weights * torch.randn_like(weights).sign(),
        "expert_map": indices(torch.where(places < case.experts, places, -1), device),
        "adapter_enabled": indices(torch.arange(case.adapters + 1) != 2, device),
        "scale": ((1 + slots / case.adapters) * (-1) ** slots).to(device),
        "ranks": indices(ranks[(slots + slices[:, None]) % 4], device),
        "offset": 8,
    }
    return make_inputs(case, device, **defaults | options)


def groups_of(inputs):
    sizes = len(inputs["a"][0]), inputs["experts"]
    ids, topk_ids, *options = (inputs[name] for name in ROUTING)
    return moe_reference.groups(ids, topk_ids, *sizes, *options)


def poisoned(inputs):
    """The same inputs, with NaN in all that no pair may read."""
    groups, (slots, experts, rank, _) = groups_of(inputs), inputs["a"][0].shape
    numbers = torch.arange(max(slots * experts, rank), device=groups.device)
    unused = ~torch.isin(numbers[: slots * experts], groups).view(slots, experts, 1)
    ranks = inputs["ranks"].expand(len(inputs["a"]), -1)
    unread = unused | (numbers[:rank] >= ranks[:, :, None, None])
    padding = groups < 0 if inputs["x"].dim() == 3 else (groups < 0).all(dim=1)
    return inputs | {
        "x": inputs["x"].masked_fill(padding[..., None], NAN),
        "a": [a.masked_fill(m[..., None], NAN) for a, m in zip(inputs["a"], unread, strict=True)],
        "b": [b.masked_fill(m[:, :, None], NAN) for b, m in zip(inputs["b"], unread, strict=True)],
        "topk_weights": inputs["topk_weights"].masked_fill(groups < 0, NAN),
    }


def some_tokens(inputs, rows):
    return inputs | {name: inputs[name][rows] for name in _PER_TOKEN if inputs[name] is not None}


def make_plan(inputs, spare_tokens=3, **options):
    (tokens, top_k), device = inputs["topk_ids"].shape, inputs["topk_ids"].device
    sizes = len(inputs["a"][0]), inputs["experts"], tokens + spare_tokens, top_k
    return tilewright.MoeLoraPlan(*sizes, device, **options)


def update(plan, backend, *, ids, topk_ids, expert_map, adapter_enabled, **_):
    options = {"expert_map": expert_map, "adapter_enabled": adapter_enabled}
    plan.update(ids, topk_ids, **options, backend=backend)


def call(plan, backend, *, x, a, b, y, scale, offset, topk_weights, ranks, accumulate, **_):
    options = {"topk_weights": topk_weights, "ranks": ranks, "accumulate": accumulate}
    tilewright.lora_moe_apply(x, a, b, y, plan, scale, offset, **options, backend=backend)


def make_step(backend, inputs, sorter=None):
    """It updates a plan of its own, and calls the op. The interpreter would sort slowly."""
    plan, sorter = make_plan(inputs), sorter or (backend if harness.ON_GPU else "torch")

    def step(**inputs):
        update(plan, sorter, **inputs)
        call(plan, backend, **inputs)

    return step


def force_schedule(monkeypatch, tile=16, cluster=1):
    """Of the CUDA kernels, for calls of any size."""
    monkeypatch.setattr(cuda, "_choose_tile", lambda *_: tile)
    monkeypatch.setattr(cuda, "_choose_cluster", lambda *_: cluster)
    for op in (UPDATE, api.APPLY):
        monkeypatch.setattr(op, "_launches", {})


def result(backend, inputs, sorter=None):
    """What the op leaves in a copy of y."""
    y = inputs["y"].clone()
    make_step(backend, inputs, sorter)(**inputs | {"y": y})
    return y


def assert_close(y, inputs):
    """`y` is within its bound of what the oracle makes of `inputs`. Padding has kept its bits."""
    groups, offset = groups_of(inputs), inputs["offset"]
    names = "x", "a", "b", "y", "experts", "scale", "topk_weights", "ranks"
    dense = moe_reference.as_dense(groups=groups, **{name: inputs[name] for name in names})
    exact = moe_reference.apply(dense, offset, inputs["accumulate"])
    harness.assert_within(y.flatten(0, 1), exact, moe_cases.error_bound(dense, exact, offset))
    harness.assert_same_bits(y[groups < 0], inputs["y"][groups < 0])


def assert_right(backend, inputs, sorter=None):
    assert_close(result(backend, inputs, sorter), inputs)
