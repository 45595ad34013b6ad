"""The parts of the gated delta rule: its oracle, its tolerances, and each stage of a chunk."""

import pytest
import torch
import triton.language as tl

from kernels.gated_delta_rule import cases, reference
from kernels.gated_delta_rule.cases import PATHS, Case
from tests import harness
from tests.gated_delta_rule.support import BF16, INF, assert_right, oracle
from tilewright._runtime.triton_support import kernel
from tilewright.ops.gated_delta_rule import stages as in_torch
from tilewright.ops.gated_delta_rule.triton import stages as in_triton

CPU = torch.device("cpu")


# The oracle and the tolerances


@pytest.mark.parametrize("decay", [0.0, 1e-3, 1.0])
def test_the_chunked_oracle_equals_the_rule(decay):
    case = Case((450, 0, 200, 1), key_dim=12, value_dim=5, decay=decay)
    arguments = cases.for_reference(cases.make_inputs(case, CPU))
    arguments["g"][0, 300, 0] = -INF
    chunked = reference.gated_delta_rule(**arguments, rule=reference.chunk_by_chunk)
    for got, expected in zip(chunked, reference.gated_delta_rule(**arguments), strict=True):
        harness.assert_within(got, expected, 1e-11)


def lose_one_write(inputs):
    beta = inputs["beta"].clone()
    beta[0, 64] = 0
    return {"beta": beta}


FAULTS = {
    "gates_one_token_late": lambda x: {"g": x["g"].roll(1, dims=1)},
    "decay_10_percent_off": lambda x: {"g": 1.1 * x["g"]},
    "scale_2_percent_off": lambda x: {"scale": 1.02 * 128**-0.5},
    "one_write_lost": lose_one_write,
    "state_transposed": lambda x: {"initial_state": x["initial_state"].mT},
    "bound_off_by_one": lambda x: {"cu_seqlens": torch.tensor([0, 69, 69, 73])},
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_kernel_fails_the_loosest_tolerance(fault):
    inputs = cases.make_inputs(PATHS["plain"], CPU)
    o, final = oracle(inputs)
    assert_right(inputs, inputs, o.to(BF16), final.float())
    o, final = oracle(inputs | FAULTS[fault](inputs))
    with pytest.raises(AssertionError, match="the error is"):
        assert_right(inputs, inputs, o.to(BF16), final.float())


# The stages, on one chunk with K = V = 64, so that every matrix is 64 x 64


def torch_stages(q, k, v, state, g, beta):
    q, k, v, state, g, beta = (x[None, None].clone() for x in (q, k, v, state, g, beta))
    decays = in_torch.gate_sums(g)
    system = in_torch.scaled_kkt(k, beta, decays)
    inverse = in_torch.solve(system)
    w, u = in_torch.w_and_u(inverse, k, v, beta, decays)
    owners = torch.zeros(1, dtype=torch.int64, device=q.device)
    states, new_values = in_torch.state_pass(k, w, u, decays, owners, state)
    o = in_torch.output(q, k, new_values, states, decays)
    return torch.cat([decays.between, system, inverse, w, u, new_values, state, o])[:, 0]


@kernel
def _one_chunk(matrices, vectors, results):
    rows = tl.arange(0, 64)
    tile = rows[:, None] * 64 + rows[None, :]
    q, k = tl.load(matrices + tile), tl.load(matrices + 4096 + tile)
    v, state = tl.load(matrices + 2 * 4096 + tile), tl.load(matrices + 3 * 4096 + tile)
    g, beta = tl.load(vectors + rows), tl.load(vectors + 64 + rows)
    since_start, between, to_end, whole = in_triton.gate_sums(g)
    system = in_triton.scaled_kkt(in_triton.mma(k, tl.trans(k), None), beta, between)
    inverse = in_triton.solve(system, True)
    w = in_triton.w_or_u(inverse * (beta * since_start)[None, :], k)
    u = in_triton.w_or_u(inverse * beta[None, :], v)
    last, operand, new_values = in_triton.state_pass(state, w, u, to_end[:, None] * k, whole)
    scores = between * in_triton.mma(q, tl.trans(k), None)
    o = in_triton.output(q, since_start, scores, operand, new_values)
    parts = (between, system, inverse, w, u, new_values, last, o)
    for index in tl.static_range(8):
        tl.store(results + index * 4096 + tile, parts[index])


def triton_stages(q, k, v, state, g, beta):
    results = q.new_empty(8, 64, 64)
    _one_chunk[(1,)](torch.stack([q, k, v, state]), torch.stack([g, beta]), results, num_stages=1)
    return results


def by_definition(q, k, v, state, g, beta):
    sums = g.cumsum(0)[:, None]
    between = (sums - sums.T).exp().tril()
    system = (beta[:, None] * between * (k @ k.T)).tril(-1)
    inverse = torch.linalg.inv(torch.eye(64) + system)
    w, u = inverse @ (beta[:, None] * sums.exp() * k), inverse @ (beta[:, None] * v)
    o, last = reference.token_by_token(q, k, v, g, beta, state)
    return torch.stack([between, system, inverse, w, u, u - w @ state, last, o])


@pytest.mark.backends("torch", "triton")
@pytest.mark.skipif(harness.ON_GPU, reason="the ops' own tests cover the stages there")
def test_each_stage_meets_its_definition(backend):
    q, k = torch.nn.functional.normalize(torch.randn(2, 64, 64) + 0.5, dim=-1)
    inputs = (q, k, *torch.randn(2, 64, 64), -0.05 * torch.rand(64), torch.rand(64))
    got = (torch_stages if backend == "torch" else triton_stages)(*inputs)
    harness.assert_within(got, by_definition(*(x.double() for x in inputs)), 2e-5)
