"""Under torch.compile, an op writes where it does eagerly, wherever its tensors start."""

import pytest
import torch
from torch._inductor import config
from torch._inductor.utils import run_and_get_code

import tilewright
from tests import harness

pytestmark = pytest.mark.usefixtures("plain_inductor")


@pytest.fixture(autouse=True)
def _no_cached_graphs():
    """A graph that was compiled for an offset of 0 is right at any, and would hide a fault."""
    torch.compiler.reset()
    with (
        config.patch(fx_graph_cache=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield


def add_lora(y):
    ones, plan = y.new_ones(1, 8, 8), tilewright.LoraPlan(1, 4, y.device)
    plan.update(torch.zeros(4, dtype=torch.int32, device=y.device))
    tilewright.lora_apply(ones[0, :4], [ones], [ones], y, plan)


def add_product(y):
    ones = y.new_ones(8, 8)
    tilewright.gemm(ones[:4], ones, y, beta=1.0, out=y)


def store(keys, values):
    q, k, v = torch.arange(96, device=keys.device).to(keys.dtype).view(4, 3, 1, 8).unbind(1)
    weight, rows = keys.new_ones(8), torch.arange(4, device=keys.device)
    cos_sin = keys.new_ones(4, 8, dtype=torch.float32)
    tilewright.qknorm_rope_store(
        q, k, v, weight, weight, cos_sin, rows, keys, values, 2 * rows, is_neox=True
    )


def beside_its_old_value(y):
    old = y.clone()
    add_lora(y)
    y.sub_(3 * old)


def beside_its_old_values(cache):
    keys, values = cache.unbind()
    old = values.clone()
    store(keys, values)
    cache[1].sub_(3 * old)


def on_a_copy_of_rows(y):
    copy = y[2:6].clone()
    add_lora(copy)
    y[:4].sub_(3 * copy)


def rows(memory):
    return memory.view(-1, 8)


def caches(memory):
    """Three layers' keys and values."""
    return memory.view(3, 2, 2, 4, 1, 8)


# Each step, and how its arguments lie in one buffer.
CASES = {
    "rows": (lambda y: add_lora(y[:4]), lambda m: [rows(m)[2:]]),
    "columns": (lambda y: add_product(y[:, 8:]), lambda m: [m.view(-1, 16)[3:7]]),
    "old_value": (beside_its_old_value, lambda m: [rows(m)[2:6]]),
    "copy_of_input": (on_a_copy_of_rows, lambda m: [rows(m)]),
    "one_cache": (lambda kv: store(*kv), lambda m: [caches(m)[1]]),
    "old_cache": (beside_its_old_values, lambda m: [caches(m)[1]]),
    "two_caches": (store, lambda m: caches(m)[1]),
    "cache_of_bits": (
        lambda kv: store(*kv.view(torch.float16)),
        lambda m: [caches(m.view(torch.int16))[1]],
    ),
}


def buffer(device):
    return torch.randint(-9, 9, [384], device=device).half()


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_the_whole_buffer_is_as_after_an_eager_call(case, dynamic, device):
    step, arguments = CASES[case]
    memory = buffer(device)
    expected = memory.clone()
    step(*arguments(expected))
    assert not expected.equal(memory)
    torch.compile(step, fullgraph=True, dynamic=dynamic)(*arguments(memory))
    harness.assert_same_bits(memory, expected)


@pytest.mark.parametrize("layer", [0, 1])
def test_a_layers_cache_is_not_copied(layer, device):
    step = torch.compile(lambda kv: store(*kv), fullgraph=True)
    _, (code,) = run_and_get_code(step, caches(buffer(device))[layer])
    assert "qknorm_rope_store" in code
    assert "tilewright._copy" not in code
    assert "clone" not in code
