"""On a device or a MIG slice that cannot hold large clusters, `cuda` takes smaller ones."""

import hypothesis
import pytest
import torch
from hypothesis import strategies as st

from kernels.lora.cases import Case
from tests import harness
from tests.lora import support as lora
from tilewright._runtime.backend import DoesNotFit
from tilewright.ops.lora.cuda import config, launch
from tilewright.ops.lora.cuda.config import Device, PrefillExpand, Work

HEAVY = Case(3, 1, 2, 64, 8192, (264,))  # its invariant order needs clusters of 8


def fitted(work, max_cluster, **options):
    """The steps that a device ends up with, or None if it has to decline."""
    device = Device(16)
    while True:
        try:
            steps = config.choose(work, device, **options)
        except DoesNotFit:
            return None
        clustered = (step for step in steps if not isinstance(step, PrefillExpand))
        refused = next((step for step in clustered if step.cluster > max_cluster), None)
        if refused is None:
            return steps
        device = device.refusing(refused)


@hypothesis.settings(max_examples=200)
@hypothesis.given(lora.shapes, st.sampled_from([1, 2, 4, 8]), st.booleans(), st.booleans())
def test_every_batch_is_served_in_one_order_or_none_is(shape, max_cluster, vectorised, invariant):
    options = {"vectorised": vectorised, "batch_invariant": invariant}
    works = [Work(tokens, slots, *shape) for tokens in (1, 33, 700, 40_000) for slots in (1, 128)]
    schedules = [fitted(work, max_cluster, **options) for work in works]
    if None in schedules:
        assert not any(schedules)
        assert not vectorised or (invariant and max_cluster < 8)
        assert invariant or max_cluster == 1
    else:
        orders = {step.sum_order for steps in schedules for step in steps}
        assert orders == {fitted(works[0], 16, **options)[0].sum_order}


@pytest.fixture
def limit_clusters(monkeypatch):
    """A function that makes the device refuse larger clusters. It returns the sizes refused."""
    bind = launch.bind

    def limit(max_cluster):
        def bind_if_it_fits(*call, launches, **plan):
            cluster = max(getattr(kernel.step, "cluster", 1) for kernel in launches)
            if cluster > max_cluster:
                refused.append(cluster)
                raise DoesNotFit("the cluster is too large")
            return bind(*call, launches=launches, **plan)

        refused = []
        monkeypatch.setattr(launch, "bind", bind_if_it_fits)
        lora.forget_signatures(monkeypatch)
        return refused

    return limit


@harness.cuda_kernels
@pytest.mark.parametrize("max_cluster", [1, 2, 4])
@pytest.mark.parametrize("tokens", [3, 1100])
def test_smaller_clusters_are_right(tokens, max_cluster, backend, device, limit_clusters):
    inputs = lora.mixed_inputs(HEAVY._replace(sequences=tokens), device)
    lora.assert_right(inputs, backend)  # an op's first signature is read in Python, and only once
    refused = limit_clusters(max_cluster)
    lora.assert_right(inputs, backend)
    assert refused

    refused.clear()
    lora.assert_right(inputs, backend)
    assert not refused, "a signature asks only once"


@harness.cuda_kernels
@pytest.mark.parametrize("op", ["shrink", "apply"])
@pytest.mark.parametrize("rank", [16, 64], ids=["a smaller cluster", "the other kind of kernel"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
def test_the_invariant_bits_stay(dtype, rank, op, backend, device, limit_clusters):
    inputs = lora.mixed_inputs(HEAVY._replace(rank=rank, k=14336, dtype=dtype), device)
    with harness.batch_invariant():
        expected = lora.result(op, backend, inputs)
        refused = limit_clusters(8)
        harness.assert_same_bits(lora.result(op, backend, inputs), expected)
    assert refused


@harness.cuda_kernels
def test_the_next_back_end_serves_an_order_that_does_not_fit(backend, device, limit_clusters):
    inputs = lora.mixed_inputs(HEAVY, device)
    limit_clusters(4)
    with harness.batch_invariant():
        step = lora.make_step("apply", backend, inputs)
        harness.assert_refused(step, inputs, ValueError, "cannot hold the clusters")
        lora.assert_right(inputs, None)
