"""`MoeLoraPlan`: its table, its updates between replays, its elastic mode, and what it refuses."""

from functools import partial

import pytest
import torch

import tilewright
from kernels.lora.moe_cases import Case
from tests import harness
from tests.lora import moe_support as moe
from tests.lora.support import indices
from tilewright.ops.lora.table import TILE_FIELDS, TILE_SIZES, TOKENS_FIELD, Layout

SMALL = Case(5, 2, 2, 3, 8, 16, (8,))
LARGE = Case(700, 4, 2, 8, 16, 512, (256, 8))


def assert_sorted(plan, groups):
    """Each live pair is in just one tile, of its own group, and only a group's last is not full."""
    layout = Layout(plan.max_loras * plan.num_experts, plan.max_tokens * plan.top_k)
    table, groups = plan._table.tolist(), groups.flatten().tolist()
    assert table[TOKENS_FIELD] == len(groups)
    assert table[layout.ids : layout.ids + len(groups)] == groups
    found, counts = [], {}
    for tile in range(table[0]):
        record = layout.tiles(TILE_SIZES[0]) + tile * TILE_FIELDS
        group, start, count = table[record : record + 3]
        found += [
            (pair, group) for pair in table[layout.order + start : layout.order + start + count]
        ]
        counts.setdefault(group, []).append(count)
    assert sorted(found) == [(pair, group) for pair, group in enumerate(groups) if group >= 0]
    assert all(min(own[:-1], default=16) >= 16 and own[-1] > 0 for own in counts.values())


@pytest.mark.parametrize(
    ("tokens", "top_k", "adapters", "experts"),
    [
        (0, 2, 2, 3),
        pytest.param(40, 3, 4, 4, marks=pytest.mark.sanitizer),
        pytest.param(1300, 4, 3, 5, marks=[pytest.mark.gpu, pytest.mark.sanitizer]),
        pytest.param(1365, 3, 2, 7, marks=pytest.mark.gpu),
        pytest.param(12_000, 6, 3, 50, marks=pytest.mark.gpu),
        pytest.param(200, 8, 128, 128, marks=pytest.mark.gpu),
        pytest.param(32, 8, 16, 128, marks=pytest.mark.gpu),
        pytest.param(400, 8, 5, 333, marks=pytest.mark.gpu),
        pytest.param(2100, 8, 64, 256, marks=pytest.mark.gpu),
    ],
)
def test_the_table(tokens, top_k, adapters, experts, backend, device):
    case = Case(tokens, top_k, adapters, experts, 0, 0, (0,))
    plan = moe.make_plan(moe.make_inputs(case, device))
    for inputs in (moe.make_inputs(case, device), moe.mixed_inputs(case, device)):
        moe.update(plan, backend, **inputs)
        assert_sorted(plan, moe.groups_of(inputs))


@harness.cuda_kernels
def test_more_groups_than_cuda_sorts(backend, device):
    inputs = moe.make_inputs(Case(9, 2, 130, 128, 8, 8, (8,)), device)
    plan = moe.make_plan(inputs)
    with pytest.raises(ValueError, match="up to 16384 experts of all adapters"):
        moe.update(plan, backend, **inputs)
    moe.update(plan, None, **inputs)
    moe.call(plan, backend, **inputs | {"y": (y := inputs["y"].clone())})
    moe.assert_close(y, inputs)


@pytest.mark.parametrize("name", ["ids", "topk_ids", "expert_map"])
def test_an_index_out_of_range_is_padding_or_is_refused(name, backend, device):
    inputs = moe.mixed_inputs(SMALL._replace(tokens=9, experts=4), device)
    limit = {"ids": 2, "topk_ids": 6, "expert_map": 4}[name]
    inputs[name] = inputs[name].long()
    inputs[name].view(-1)[:4] = torch.tensor([limit, -2, 1 << 32, 1 - (1 << 32)])
    plan, guards = moe.make_plan(inputs), harness.Guards()
    inputs |= {name: guards.place(inputs[name], "stepped") for name in moe.ROUTING}
    moe.update(plan, backend, **inputs)
    assert_sorted(plan, moe.groups_of(inputs))
    with harness.check_indices(), pytest.raises(ValueError, match=rf"{name} must be -1 or in"):
        moe.update(plan, backend, **inputs)


def test_opcheck_of_the_update(backend, device):
    inputs = moe.mixed_inputs(SMALL, device)
    harness.assert_opcheck(partial(moe.update, moe.make_plan(inputs), backend), inputs)


def served(inputs, routed):
    """The call's inputs, with the routes of another batch, and padding where that has none."""
    both = min(len(inputs["ids"]), len(routed["ids"]))
    ids, topk_ids = torch.full_like(inputs["ids"], -1), inputs["topk_ids"].clone()
    ids[:both], topk_ids[:both] = routed["ids"][:both], routed["topk_ids"][:both]
    return inputs | {"ids": ids, "topk_ids": topk_ids}


@harness.gpu_kernels
@pytest.mark.parametrize("captured", [1, 30, 700])
def test_a_replay_is_safe_after_any_update(captured, backend, device):
    inputs = moe.make_inputs(LARGE._replace(tokens=captured), device)
    plan, guards = moe.make_plan(inputs, spare_tokens=7000), harness.Guards()
    y = guards.place(inputs["y"], written=True)
    moe.update(plan, backend, **inputs)
    replay = harness.replay_of(partial(moe.call, plan, backend, **inputs | {"y": y}))
    for tokens in (7000, 0, 31, 1, 200):
        routed = moe.make_inputs(LARGE._replace(tokens=tokens), device)
        moe.update(plan, backend, **routed)
        y.copy_(inputs["y"])
        replay()
        moe.assert_close(y, served(inputs, routed))
    guards.assert_intact()


@pytest.mark.sanitizer
@pytest.mark.parametrize(("ids", "routed", "rows"), [(40, 40, 2), (3, 5, 5), (40, 3, 4)])
def test_an_elastic_plan_serves_the_tokens_that_all_have(ids, routed, rows, backend, device):
    whole = moe.make_inputs(SMALL._replace(tokens=40, adapters=1), device)
    plan, inputs = moe.make_plan(whole, elastic=True), moe.some_tokens(whole, slice(rows))
    plan.update(whole["ids"][:ids], whole["topk_ids"][:routed], backend=backend)
    with harness.among_guards(inputs, ["y"]) as placed:
        moe.call(plan, backend, **placed)
    moe.assert_close(placed["y"], served(inputs, moe.some_tokens(whole, slice(min(ids, routed)))))


def test_one_trace_of_an_elastic_plan_follows_idle(device):
    inputs = moe.make_inputs(SMALL, device)
    plan = moe.make_plan(inputs, elastic=True)

    def layer(**inputs):
        moe.update(plan, None, **inputs)
        moe.call(plan, None, **inputs)

    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    plan.idle = True
    for step in (layer, compiled):
        harness.assert_same_bits(harness.outcome(step, inputs)["y"], inputs["y"])
    assert plan.idle and not plan._table.any()
    plan.idle = False
    with torch.compiler.set_stance("fail_on_recompile"):
        moe.assert_close(harness.outcome(compiled, inputs)["y"], inputs)


@harness.gpu_kernels
@pytest.mark.parametrize("tokens", [2, 60, 1500])
def test_layers_that_share_a_plan_keep_their_order(tokens, backend, device):
    """Each layer's routes, ranks and input come from the kernel just ahead."""
    inputs = moe.make_inputs(Case(tokens, 4, 3, 16, 16, 256, (256,), per_pair=True), device)
    inputs |= {"scale": 0.25, "ranks": indices([16, 3, 8], device)}
    plan = moe.make_plan(inputs)

    def chain(between, **own):
        routes = [(own["topk_ids"] * 3 + layer) % 17 for layer in range(6)]
        for layer, topk_ids in enumerate(routes):
            moe.update(plan, backend, **own | {"topk_ids": topk_ids})
            for _ in range(2):
                between()
                moe.call(plan, backend, **own)
                own["x"], own["y"] = own["y"], own["x"]
            between()
            if layer % 3 == 2:
                own["ranks"].copy_(own["ranks"].roll(1))

    harness.assert_chain_keeps_its_order(chain, inputs)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda i: {"topk_ids": i["topk_ids"][:4]}, "topk_ids must be 5 rows long"),
        (lambda i: {"topk_ids": i["topk_ids"][:, :1]}, r"topk_ids must be of shape \[T, 2\]"),
        (lambda i: {"ids": i["ids"].repeat(2), "topk_ids": i["topk_ids"].repeat(2, 1)}, "at most"),
        (lambda i: {"adapter_enabled": i["ids"][:1]}, "adapter_enabled must be at least 2 long"),
        (lambda i: {"x": i["x"][:4], "y": i["y"][:4]}, "x must be 5 rows long"),
        (lambda i: {"x": i["x"][:, None]}, r"x must be of shape \[T, 2, K\]"),
        (lambda i: {"y": i["y"].flatten(0, 1)}, r"y must be of shape \[5, 2, columns\]"),
        (lambda i: {"a": [i["a"][0][:, :2]]}, r"a\[0\] must be of shape \[2, 3, R, 16\]"),
        (lambda i: {"b": [i["b"][0][..., :4]]}, r"b\[0\] must be of shape \[2, 3, N, 8\]"),
        (lambda i: {"b": i["b"] * 2}, "a and b must be one tensor each .* got 1 and 2"),
        (lambda i: {"offset": 1}, "y must be at least 9 columns wide"),
        (lambda i: {"ranks": i["ids"]}, r"ranks must be of shape \[2\]"),
        (lambda i: {"topk_weights": i["x"].float()}, r"topk_weights must be of shape \[5, 2\]"),
    ],
)
def test_shapes_that_disagree_are_refused(change, message, device):
    inputs = moe.make_inputs(SMALL, device)
    step = moe.make_step("torch", inputs)
    harness.assert_refused(step, inputs | change(inputs), ValueError, message)


def test_bad_plans_are_refused(device):
    with pytest.raises(ValueError, match="MoeLoraPlan: top_k must be from 0"):
        tilewright.MoeLoraPlan(1, 2, 3, -1, device)
    with pytest.raises(ValueError, match=r"max_tokens \* top_k must be from 0"):
        tilewright.MoeLoraPlan(1, 2, 1 << 29, 8, device)
    with pytest.raises(ValueError, match="idle must be False, as the plan is not elastic"):
        tilewright.MoeLoraPlan(1, 2, 3, 1, device).idle = True
    with pytest.raises(TypeError, match="plan must be a MoeLoraPlan, got LoraPlan"):
        moe.call(tilewright.LoraPlan(2, 5, device), None, **moe.make_inputs(SMALL, device))
