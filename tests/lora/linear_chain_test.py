"""Dependent calls of `lora_linear` give the same bits with no sync between them.

Its GEMM may start beside its shrink, and so before the kernel ahead of both has ended. Each chain
holds one kind of hazard, and yields wherever the careful run syncs.
"""

import pytest
import torch

import tilewright
from kernels.lora.cases import Case
from tests import harness
from tests.lora import linear_support as linear
from tests.lora import support as lora

pytestmark = [pytest.mark.gpu, pytest.mark.backends("cuda", "triton")]

WIDTH, LINKS = 2048, 6
# x and out have one shape, and weight, a and b hold a whole number of their rows.
BATCHES = {
    "decode": Case(32, 1, 4, 16, WIDTH, (WIDTH,)),
    "few_tiles": Case(256, 1, 16, 16, WIDTH, (WIDTH,)),
    "prefill": Case(768, 1, 2, 384, WIDTH, (WIDTH,)),
    "scattered_prefill": Case(2048, 1, 8, 256, WIDTH, (WIDTH,)),
}
_HEAD_START_CYCLES = 10_000_000  # lets Python queue a whole chain before any of it runs


def out_becomes_x(call, plan, x, out, **_):
    for _ in range(LINKS):
        yield call(x=x, out=out)
        x, out = out, x


def each_result_is_new_and_may_take_the_last_ones_memory(call, plan, x, out, **_):
    for _ in range(LINKS):
        yield (x := call(x=x, out=None))
    out.copy_(x)


def a_gemm_writes_x(call, plan, x, weight, out, **_):
    for _ in range(LINKS):
        yield call()
        yield tilewright.gemm(out, weight.T, out=x)


def a_call_with_no_adapter_lies_between(call, plan, x, out, ids, **_):
    """A shrink that ends at once must not let its GEMM pass the kernel ahead."""
    nobody = tilewright.LoraPlan(plan.max_loras, plan.max_tokens, ids.device)
    yield nobody.update(torch.full_like(ids, -1))
    for _ in range(LINKS):
        yield call()
        yield call(plan=nobody, x=out, out=x)


def the_plan_changes(call, plan, x, out, ids, **_):
    for batch in [ids.roll(1), torch.full_like(ids, -1), ids.clamp(max=0), ids.flip(0)] * 2:
        yield plan.update(batch)
        yield call(x=x, out=out)
        x, out = out, x


def torch_writes_the_operands(call, plan, x, out, weight, a, b, bias, scale, ranks, **_):
    for tensor in (ranks, scale, bias, weight, *a, *b):
        yield tensor.copy_(tensor.flip(-1))
        yield call(x=x, out=out)
        x, out = out, x


def it_writes_the_next_calls_operands(call, plan, x, out, weight, a, b, **_):
    """Unlike torch's kernels, ours let their successor start early."""
    constant = {"x": x / 32, "weight": weight.clone(), "a": [a[0].clone()], "b": [b[0].clone()]}
    for weights in (weight, a[0], b[0]):
        yield call(**constant, bias=None, out=weights.view(-1, WIDTH)[: len(x)])
        yield call(x=x, out=out)
        x, out = out, x


def it_writes_the_next_calls_bias_scales_and_ranks(call, plan, x, out, scale, **_):
    """As a rank, the bits of two floats clamp to 0 or to R by a sign."""
    spare, slots = torch.zeros_like(x), len(scale)
    options = {"scale": spare[-2].view(torch.float32)[:slots], "bias": spare[-1]}
    for _ in range(3):
        yield call(x=x, out=spare)
        yield call(x=x, out=out, ranks=spare[-3].view(torch.int32)[:slots], **options)
        x, out = out, x


@pytest.mark.parametrize("case", BATCHES.values(), ids=list(BATCHES))
@pytest.mark.parametrize(
    "chain",
    [
        out_becomes_x,
        each_result_is_new_and_may_take_the_last_ones_memory,
        a_gemm_writes_x,
        a_call_with_no_adapter_lies_between,
        the_plan_changes,
        torch_writes_the_operands,
        it_writes_the_next_calls_operands,
        it_writes_the_next_calls_bias_scales_and_ranks,
    ],
)
def test_chain(chain, case, backend, device):
    inputs = linear.make_inputs(case, device)
    inputs["scale"] /= 4
    plan = lora.make_plan(inputs)

    def run(pause, **own):
        def call(plan=plan, **changes):
            return linear.call(backend, plan, **own | changes)

        torch.cuda._sleep(_HEAD_START_CYCLES)
        plan.update(own["ids"])
        for _ in chain(call, plan, **own):
            pause()

    assert harness.assert_chain_keeps_its_order(run, inputs)["out"].isfinite().all()
