"""A plan's table is the one that `lora/table.py` describes, whichever back end writes it."""

import hypothesis
import pytest
import torch
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode

import tilewright
from tests import harness
from tilewright.ops.lora.table import (
    SPREAD_FIELD,
    TILE_FIELDS,
    TILE_SIZES,
    TOKENS_FIELD,
    Layout,
    max_tiles,
)

STALE = 77


@pytest.fixture(params=["torch", "triton"])
def sorter(request):
    """Every back end's ops take a plan from either."""
    return request.param


def expected_parts(ids, max_loras, max_tokens):
    """The values that an update must leave, by where they start."""
    layout = Layout(max_loras, max_tokens)
    ids = [adapter if 0 <= adapter < max_loras else -1 for adapter in ids]
    groups = {adapter: [] for adapter in sorted(set(ids), key=lambda one: (one < 0, one))}
    for token, adapter in enumerate(ids):
        groups[adapter].append(token)
    parts = [(TOKENS_FIELD, [len(ids)]), (layout.ids, ids)]
    parts.append((layout.order, [token for group in groups.values() for token in group]))
    groups.pop(-1, None)
    meetings = {(token // 128, adapter % 64) for token, adapter in enumerate(ids) if adapter >= 0}
    parts.append((SPREAD_FIELD, [len(meetings)]))
    for field, size in enumerate(TILE_SIZES):
        records, start = [], 0
        for adapter, group in groups.items():
            for first in range(0, len(group), size):
                records += [adapter, start + first, min(size, len(group) - first), group[first]]
            start += len(group)
        tiles = len(records) // TILE_FIELDS
        assert tiles <= max_tiles(size, len(ids), max_loras)
        parts += [(field, [tiles]), (layout.tiles(size), records)]
    return parts


def assert_sorts(ids, max_loras, sorter, spare_tokens=5):
    plan = tilewright.LoraPlan(max_loras, len(ids) + spare_tokens, ids.device)
    guards = harness.Guards()
    plan._table = guards.place(plan._table.fill_(STALE), written=True)
    plan.update(ids, backend=sorter)
    table = plan._table.tolist()
    for start, values in expected_parts(ids.tolist(), max_loras, plan.max_tokens):
        assert table[start : start + len(values)] == values
    guards.assert_intact()


@pytest.mark.parametrize(
    ("tokens", "max_loras"),
    [
        (0, 0),
        (0, 4),
        (3, 0),
        (1, 1),
        (65, 1),
        (40, 255),
        (40, 256),
        pytest.param(150, 3, marks=pytest.mark.sanitizer),
        pytest.param(70, 600, marks=pytest.mark.sanitizer),
        (4, 1 << 30),
    ],
)
def test_random_ids(tokens, max_loras, sorter, device):
    ids = torch.randint(-1, max_loras, (tokens,), dtype=torch.int32, device=device)
    ids[1:2], ids[2:3] = -1, max_loras - 1
    assert_sorts(ids, max_loras, sorter)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tokens", "max_loras"), [(1025, 8), (8192, 128), (8193, 300), (70_000, 5), (70_000, 70_000)]
)
def test_large_batches(tokens, max_loras, sorter, device):
    assert_sorts(torch.randint(-1, max_loras, (tokens,), device=device), max_loras, sorter, 0)


def test_a_program_that_places_many_tokens(device, monkeypatch):
    monkeypatch.setattr("tilewright.ops.lora.triton.launch._MAX_SORTERS", 2)
    assert_sorts(torch.randint(-1, 3, (1100,), device=device), 3, "triton")


@pytest.mark.parametrize("count", [16, 17, 64])
def test_groups_that_fill_their_tiles_or_just_spill(count, sorter, device):
    assert_sorts(torch.tensor([1, -1, 0], device=device).repeat(count), 2, sorter, 0)


def test_values_out_of_range_are_padding(sorter, device):
    ids = [3, 4, -2, 1 << 32, (1 << 32) + 1, -(1 << 32), 0, (1 << 63) - 1, -(1 << 63), 1 << 31]
    assert_sorts(torch.tensor(ids, device=device), 4, sorter)


@pytest.mark.parametrize("layout", ["offset", "stepped"])
def test_ids_may_be_a_view(layout, sorter, device):
    ids = torch.randint(4, (20,), dtype=torch.int32, device=device)
    assert_sorts(harness.Guards().place(ids, layout), 4, sorter)


def test_ids_may_be_broadcast(sorter, device):
    assert_sorts(torch.tensor([2], device=device).expand(20), 4, sorter)


@hypothesis.given(st.lists(st.integers(-2, 6), max_size=100), st.integers(0, 6), st.integers(0, 70))
def test_any_ids(sorter, device, ids, max_loras, spare_tokens):
    ids = torch.tensor(ids, dtype=torch.int64, device=device)
    assert_sorts(ids, max_loras, sorter, spare_tokens)


def test_a_plan_is_updated_in_place_in_and_out_of_inference_mode(sorter, device):
    ids = torch.tensor([1, 0], device=device)
    with torch.inference_mode():
        plan = tilewright.LoraPlan(2, 2, device)
        plan.update(ids, backend=sorter)
    address = plan._table.data_ptr()
    plan.update(ids, backend=sorter)
    assert plan._table.data_ptr() == address


def test_an_update_reads_no_value_on_the_host():
    """A capture could not hold such a read, and a tensor with no data refuses it."""
    with harness.check_indices(False):
        plan = tilewright.LoraPlan(8, 300, "meta")
        plan.update(torch.empty(200, dtype=torch.int32, device="meta"), backend="torch")


@pytest.mark.gpu
def test_an_update_never_syncs_and_replays(sorter, device):
    plan = tilewright.LoraPlan(8, 300, device)

    def step(ids):
        plan._table.zero_()
        plan.update(ids, backend=sorter)
        return plan._table.clone()

    one, other = ({"ids": torch.randint(-1, 8, (300,), device=device)} for _ in range(2))
    harness.assert_never_syncs(step, one)
    harness.assert_repeatable(step, one)
    harness.assert_graph_replays(step, one, other)


def apply_to(plan, x_rows, y_rows):
    ones = [torch.ones(1, 2, 2)]
    tilewright.lora_apply(torch.ones(x_rows, 2), ones, ones, torch.ones(y_rows, 2), plan)


def test_an_elastic_plan_names_what_is_wrong():
    plan, ids = tilewright.LoraPlan(1, 8, "cpu", elastic=True), torch.zeros(3, dtype=torch.int32)
    with pytest.raises(ValueError, match="x must be at most max_tokens = 8 rows long, got 9"):
        apply_to(plan, 9, 9)
    with pytest.raises(ValueError, match="y must be 5 rows long"):
        apply_to(plan, 5, 4)
    with pytest.raises(TypeError, match="idle must be a bool"):
        plan.update(ids, idle=(ids < 0).all())
    with pytest.raises(ValueError, match="idle must be False, as the plan is not elastic"):
        tilewright.LoraPlan(1, 8, "cpu").update(ids, idle=True)


def test_an_elastic_plan_serves_fake_tensors():
    with FakeTensorMode(), torch.profiler.profile() as profile:
        apply_to(tilewright.LoraPlan(1, 8, "cpu", elastic=True), 5, 5)
    assert "tilewright::lora_apply" in {event.name for event in profile.events()}
