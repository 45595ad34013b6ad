"""Dependent calls with no sync between them give the bits that they give one at a time.

With programmatic dependent launch a kernel starts while the one ahead of it still runs. Each chain
holds one kind of hazard, and yields wherever the careful run syncs.
"""

import pytest
import torch

import tilewright
from kernels.lora.cases import Case
from tests import harness
from tests.lora import support as lora

pytestmark = [pytest.mark.gpu, pytest.mark.backends("cuda", "triton")]

WIDTH = 2048
# x and y have one shape, and a and b hold a whole number of their rows.
BATCHES = {
    "decode": Case(32, 1, 4, 16, WIDTH, (WIDTH,)),
    # These two launch the kernels of small and of large batches, and one kind finds no work.
    "dense": Case(1024, 1, 9, 256, WIDTH, (WIDTH,)),
    "sparse": Case(1024, 1, 64, 256, WIDTH, (WIDTH,)),
    "strided": Case(32, 1, 4, 17, WIDTH - 1, (WIDTH - 1,)),
}
LINKS = 6
_HEAD_START_CYCLES = 10_000_000  # lets Python queue a whole chain before any of it runs


def y_becomes_x(call, plan, x, y, **_):
    for _ in range(LINKS):
        yield call("apply", x=x, y=y)
        x, y = y, x


def one_y_takes_every_sum(call, plan, **_):
    for _ in range(LINKS):
        yield call("apply")
        yield call("expand")


def one_hidden_serves_every_layer(call, plan, x, y, **_):
    for _ in range(LINKS):
        yield call("shrink", x=x)
        yield call("expand", y=y)
        x, y = y, x


def a_call_with_no_work_lies_between(call, plan, x, y, ids, ranks, **_):
    """Kernels that end at once must not let the next one pass the one before."""
    idle = tilewright.LoraPlan(plan.max_loras, plan.max_tokens, ids.device)
    no_ranks = torch.zeros_like(ranks)
    yield idle.update(torch.full_like(ids, -1))
    for _ in range(LINKS):
        yield call("apply", x=x, y=y)
        yield call("apply", plan=idle)
        yield call("apply", ranks=no_ranks)
        x, y = y, x


def the_plan_changes(call, plan, ids, **_):
    for batch in [ids.roll(1), torch.full_like(ids, -1), ids.clamp(max=0), ids.flip(0)] * 2:
        yield plan.update(batch)
        yield call("apply")


def torch_writes_the_adapters(call, plan, a, b, scale, ranks, **_):
    for _ in range(2):
        for tensor in (ranks, scale, *a, *b):
            yield tensor.copy_(tensor.flip(-1))
            yield call("apply")
            yield tensor.bitwise_xor_(5) if tensor is ranks else tensor.neg_()
            yield call("apply")


def lora_writes_the_weights(call, plan, x, a, b, **_):
    """Unlike torch's kernels, ours let their successor start early."""
    constant = {"a": [a[0].clone()], "b": [b[0].clone()]}
    for weights in [a[0], b[0]] * (LINKS // 2):
        yield call("apply", **constant, y=weights.view(-1, x.shape[1])[: len(x)], scale=0.01)
        yield call("apply")


def lora_writes_the_scales_and_ranks(call, plan, hidden, scale, **_):
    """As a rank, the bits of a float clamp to 0 or to R by its sign."""
    slots = len(scale)
    for link in range(LINKS):
        yield call("shrink", scale=(-0.25) ** (link % 2 + 1), ranks=None)
        yield call(
            "apply", scale=hidden[0, :slots, 0], ranks=hidden[0, :slots, 1].view(torch.int32)
        )


CHAINS = [
    y_becomes_x,
    one_y_takes_every_sum,
    one_hidden_serves_every_layer,
    a_call_with_no_work_lies_between,
    the_plan_changes,
    torch_writes_the_adapters,
    lora_writes_the_weights,
    lora_writes_the_scales_and_ranks,
]


@pytest.mark.parametrize("case", BATCHES.values(), ids=list(BATCHES))
@pytest.mark.parametrize("chain", CHAINS)
def test_chain(chain, case, backend, device):
    inputs = lora.mixed_inputs(case, device, offset=0)
    inputs["scale"] /= 4
    plan = lora.make_plan(inputs)

    def run(pause, **own):
        def call(op, plan=plan, **changes):
            lora.call(op, backend, plan, **{**own, **changes})

        torch.cuda._sleep(_HEAD_START_CYCLES)
        plan.update(own["ids"])
        for _ in chain(call, plan, **own):
            pause()

    assert harness.assert_chain_keeps_its_order(run, inputs)["y"].isfinite().all()
