"""The layers of one forward share their tables, and never get stale ones."""

import gc
import weakref

import pytest
import torch

from tests import harness
from tests.integrations.support import PREFILL, ROPE, STEP
from tests.integrations.transformers import support
from tests.integrations.transformers.support import assert_matches, logits, qwen
from tilewright.integrations.transformers import accelerate, restore

pytest_plugins = ["tests.integrations.support"]
pytestmark = pytest.mark.usefixtures("interpreter_only_if_forced")


@pytest.fixture
def model(device):
    return qwen("qwen3", device)


def distinct(calls, op, argument):
    return len({getattr(call, argument).data_ptr() for name, call in calls if name == op})


def test_one_table_serves_a_forward(device, calls):
    layers = ["linear_attention", "full_attention"] * 3
    assert_matches(qwen("qwen3_5", device, num_hidden_layers=6, layer_types=layers))
    assert distinct(calls, ROPE, "cos_sin_cache") == distinct(calls, ROPE, "positions") == 3
    assert distinct(calls, PREFILL, "chunk_indices") == distinct(calls, STEP, "state_indices") == 1


def test_a_table_ends_with_its_forward(model, calls):
    logits(accelerate(model))
    tables = [weakref.ref(call.cos_sin_cache) for _, call in calls]
    calls.clear()
    gc.collect()
    assert [table() for table in tables] == [None] * 6


CHANGES = {
    "cos_in_place": lambda cos, sin: (cos.neg_(), sin),
    "sin_in_place": lambda cos, sin: (cos, sin.neg_()),
    "another_sin": lambda cos, sin: (cos, -sin),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("change", CHANGES)
def test_angles_may_change_between_layers(model, change, mode):
    def hook(layer, args, kwargs):
        angles = CHANGES[change](*kwargs["position_embeddings"])
        return args, kwargs | {"position_embeddings": angles}

    plain = logits(model)
    support.attention(model).register_forward_pre_hook(hook, with_kwargs=True)
    with mode():
        assert_matches(model)
        assert support.worst_token(logits(model), plain) > 0.1


def attending(model):
    """A call of one layer on angles that stay where they are, and a way to move their positions."""
    x = torch.randn(2, 9, 64, device=model.device, dtype=model.dtype)
    positions = torch.arange(9, device=model.device)[None]
    angles = model.model.rotary_emb(x, positions)

    def move():
        for part, new in zip(angles, model.model.rotary_emb(x, 3 * positions), strict=True):
            part.data.copy_(new)  # no version counts this, nor what a graph's replay writes

    return lambda: support.attention(model)(x, angles, None)[0], move


@torch.no_grad()
def test_the_same_angles_may_be_rewritten_between_forwards(model):
    attend, move = attending(accelerate(model))
    before = attend()
    move()
    after = attend()
    restore(model)
    support.assert_close(after, attend())
    assert support.worst_token(after, before) > 0.1


@pytest.mark.gpu
@torch.no_grad()
def test_a_cuda_graph_makes_its_own_table(model):
    attend, move = attending(accelerate(model))
    out = attend()
    replay = harness.replay_of(lambda: out.copy_(attend()))
    move()
    replay()
    restore(model)
    support.assert_close(out, attend())


def test_a_plan_made_in_inference_mode_serves_outside_it(device):
    model = qwen("qwen3_5", device).requires_grad_(False)
    ids = support.tokens(model, 3, 17)
    expected = model(ids).logits
    with torch.inference_mode():
        accelerate(model)(ids)
    support.assert_close(model(ids).logits, expected)
