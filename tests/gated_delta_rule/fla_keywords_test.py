"""flash-linear-attention's keywords mean what they do there, or are refused by name."""

from functools import partial

import pytest
import torch

import tilewright
from kernels.workload import relative_error
from tests import harness
from tests.gated_delta_rule import kda_support, support

PREFILLS = ("chunk_gated_delta_rule", "chunk_kda")
DECODES = ("recurrent_gated_delta_rule", "recurrent_kda")
every_op = pytest.mark.parametrize("op", PREFILLS + DECODES)
decodes = pytest.mark.parametrize("op", DECODES)
INITIAL_STATES = {
    "plain": torch.clone,
    "bf16": torch.Tensor.bfloat16,
    "transposed": lambda x: x.mT.contiguous().mT,
    "misaligned": lambda x: torch.cat([x.flatten()[:1], x.flatten()])[1:].view(x.shape),
    "none": lambda x: None,
}


@pytest.fixture
def step(op):
    return partial(getattr(tilewright, op), backend="torch")


@pytest.fixture
def inputs(op, device):
    make = kda_support.make if "kda" in op else support.make
    return make("engine" if op in PREFILLS else "decode_engine", device, lengths=(2, 2))


def without(inputs, *names):
    return {name: value for name, value in inputs.items() if name not in names}


def assert_same_call(step, theirs, ours):
    got, expected = (harness.outcome(step, inputs) for inputs in (theirs, ours))
    shared = got.keys() & expected.keys()
    harness.assert_same_bits(*({name: x[name] for name in shared} for x in (got, expected)))


@every_op
def test_a_call_in_its_spelling_is_ours_and_compiles_whole(step, inputs):
    theirs = without(inputs, "state_v_first") | {
        "transpose_state_layout": True,
        "use_gate_in_kernel": True,
        "cu_seqlens_cpu": torch.tensor([0, 2, 4]),
        "safe_gate": True,
        "chunk_size": 32,
        "head_first": False,
        "allow_neg_eigval": False,
        "cp_context": None,
    }
    assert_same_call(step, theirs, inputs)
    harness.assert_compiles_whole(lambda **own: step(**own), theirs, compiler="eager")


@every_op
def test_gates_that_are_not_for_the_kernel_are_taken_as_they_are(step, inputs):
    inputs["g"] = -inputs["g"].abs()
    ours = without(inputs, "A_log", "dt_bias", "lower_bound")
    assert_same_call(step, inputs | {"use_gate_in_kernel": False}, ours)
    assert_same_call(step, without(inputs, "A_log", "dt_bias") | {"safe_gate": True}, ours)


@pytest.mark.parametrize("op", ["chunk_kda", "recurrent_kda"])
def test_safe_gate_false_does_not_pass_raw_gates_off_as_final(step, inputs):
    raw = without(inputs, "A_log", "dt_bias") | {"safe_gate": False}
    harness.assert_refused(step, raw, ValueError, "A_log must be given with lower_bound")


@every_op
def test_gates_for_the_kernel_need_no_bias(step, inputs):
    theirs = without(inputs, "dt_bias") | {"use_gate_in_kernel": True}
    assert_same_call(step, theirs, inputs | {"dt_bias": 0 * inputs["dt_bias"]})


@decodes
@pytest.mark.parametrize("tokens", [0, 2])
@pytest.mark.parametrize("v_first", [False, True])
@pytest.mark.parametrize("form", INITIAL_STATES)
@pytest.mark.backends("torch", "triton", "cuda")
def test_a_decode_step_with_an_initial_state_returns_a_new_one(
    op, inputs, form, v_first, tokens, backend
):
    inputs |= {name: inputs[name][:, :tokens] for name in ("q", "k", "v", "g", "beta")}
    given = (inputs["state"] if v_first else inputs["state"].mT)[:2].float().contiguous()
    inputs = without(inputs, "state", "state_indices", "out") | {"state_v_first": v_first}
    step = partial(getattr(tilewright, op), **inputs, backend=backend)
    start = INITIAL_STATES[form](given)
    state = given.zero_() if start is None else given.copy_(start)
    before = state.clone()

    pair = step(initial_state=start, output_final_state=True)
    o, nothing = step(initial_state=start)

    harness.assert_same_bits(pair, (step(state=state), state))
    harness.assert_same_bits((o, nothing), (pair[0], None))
    assert start is None or torch.equal(start.float(), before)


@pytest.mark.parametrize("op", DECODES[:1])
def test_on_any_back_end_that_step_is_the_prefill(inputs, backend):
    inputs |= {"initial_state": inputs["state"][:2].half(), "output_final_state": True}
    inputs = without(inputs, "state", "state_indices", "out")
    got = tilewright.recurrent_gated_delta_rule(**inputs, backend=backend)
    expected = tilewright.chunk_gated_delta_rule(**inputs, backend="torch")
    assert max(map(relative_error, got, expected)) < 1e-2


@every_op
@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"head_first": True}, ValueError, "head_first must be False, as it is not implemented"),
        ({"allow_neg_eigval": True}, ValueError, "allow_neg_eigval must be False"),
        ({"return_intermediate_states": True}, ValueError, "return_intermediate_states must be"),
        ({"cp_context": object()}, ValueError, "cp_context must be None"),
        ({"gk": torch.ones(2)}, ValueError, "gk must be None, .* got a Tensor"),
        ({"use_gate_in_kernel": True, "A_log": None}, ValueError, "A_log must be given with use_"),
        ({"use_gate_in_kernel": 1}, TypeError, "use_gate_in_kernel must be a bool"),
        ({"transpose_state_layout": True}, ValueError, "state_v_first must be left out"),
        ({"sacle": 1.0}, TypeError, "got an unexpected keyword argument 'sacle'"),
    ],
)
def test_what_is_not_implemented_is_refused(op, step, inputs, keywords, error, message):
    harness.assert_refused(step, inputs | keywords, error, f"^{op}: {message}")


@decodes
def test_what_only_a_decode_step_refuses(op, step, inputs):
    bare = without(inputs, "state", "state_indices")
    start, v = inputs["state"][:2].to(inputs["v"].dtype), inputs["v"]
    overlapping = {"initial_state": start, "out": start.flatten()[: v.numel()].view(v.shape)}
    for call, error, message in (
        (inputs | {"cu_seqlens": torch.arange(3)}, ValueError, "cu_seqlens must be None"),
        (inputs | {"output_final_state": True}, ValueError, "state must be None beside"),
        (bare | {"initial_state": inputs["state"]}, ValueError, "initial_state must be of shape"),
        (bare | overlapping, ValueError, "out must be apart from initial_state"),
        (bare, TypeError, "state must be a tensor"),
    ):
        harness.assert_refused(step, call, error, f"^{op}: {message}")
