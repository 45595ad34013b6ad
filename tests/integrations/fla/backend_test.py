"""Through FLA's own functions, our ops give what its kernels do, or leave the call to them."""

import functools
import inspect
import logging

import hypothesis
import hypothesis.strategies as st
import pytest
import torch
import torch.nn.functional as F
import transformers
from fla import backends
from fla.ops import gated_delta_rule, kda
from transformers.integrations import hub_kernels
from transformers.models.olmo_hybrid import modeling_olmo_hybrid

from kernels.gated_delta_rule import kda_reference, reference
from kernels.workload import relative_error
from tests.harness import settings as harness
from tests.integrations.support import counts
from tilewright.integrations.fla import _obstacles, register, unregister
from tilewright.integrations.fla._entries import ENTRIES

pytest_plugins = ["tests.integrations.support"]
pytestmark = pytest.mark.usefixtures("interpreter_only_if_forced")

FUNCTIONS = {
    "chunk_gated_delta_rule": gated_delta_rule.chunk_gated_delta_rule,
    "chunk_kda": kda.chunk_kda,
}
STEPS = {
    "chunk_gated_delta_rule": gated_delta_rule.fused_recurrent_gated_delta_rule,
    "chunk_kda": kda.fused_recurrent_kda,
}
ENTRY = {entry.op.__name__: entry for entry in ENTRIES}
RAW = {"use_qk_l2norm_in_kernel": True, "use_beta_sigmoid_in_kernel": True}

every_op = pytest.mark.parametrize("op", FUNCTIONS)


@pytest.fixture(autouse=True)
def _unregistered_afterwards():
    yield
    unregister()


def inputs(op, device, batch=2, tokens=3, heads=(2, 2), dims=(16, 8), dtype=torch.float32):
    normal = functools.partial(torch.randn, device=device)
    q, k = F.normalize(normal(2, batch, tokens, heads[0], dims[0]), dim=-1).to(dtype)
    channels = [dims[0]] * op.endswith("kda")
    return {
        "q": q,
        "k": k,
        "v": normal(batch, tokens, heads[1], dims[1]).to(dtype),
        "g": -normal(batch, tokens, heads[1], *channels).abs() / 4,
        "beta": normal(batch, tokens, heads[1]).sigmoid(),
        "initial_state": normal(batch, heads[1], *dims),
        "output_final_state": True,
    }


def gates(arguments):
    g = arguments["g"]
    A_log, dt_bias = (torch.randn(n, device=g.device) for n in (g.shape[2], g[0, 0].numel()))
    return {"A_log": A_log, "dt_bias": dt_bias}


def flas_own(op, arguments):
    """Its recurrent kernel, which takes a prefill's arguments too, and runs in the interpreter."""
    return STEPS[op](**arguments)


def assert_close(got, expected, tolerance=1e-4):
    for ours, theirs in zip(got, expected, strict=True):
        if theirs is None:
            assert ours is None
        else:
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
            assert relative_error(ours, theirs) < tolerance


def notes(caplog):
    return [message for message in caplog.messages if "left to FLA" in message]


@pytest.fixture
def next_backend(monkeypatch):
    """Stands behind us in a prefill's registry, since FLA's chunked kernels need a GPU."""

    def add(op):
        registry = backends._function_registries[inspect.unwrap(FUNCTIONS[op])]
        backend = backends.BaseBackend()
        backend.implementation = lambda *args, **kwargs: "theirs"
        monkeypatch.setitem(registry._backends, "next", backend)

    return add


# Results


@every_op
def test_real_heads_against_fp64(op, device, backend, calls, caplog):
    arguments = inputs(op, device, 1, 70, (1, 1), (128, 128), torch.bfloat16)
    arguments |= gates(arguments) | RAW
    register(backend=backend)
    got = FUNCTIONS[op](**arguments, use_gate_in_kernel=True)
    arguments["state"] = arguments.pop("initial_state")
    del arguments["output_final_state"]
    oracle = kda_reference.kda if op.endswith("kda") else reference.gated_delta_rule
    assert relative_error(got, oracle(**arguments)) < 1e-2
    assert counts(calls) == {op: 1}
    assert not notes(caplog)


@pytest.mark.skipif(not harness.ON_GPU, reason="needs FLA's chunked kernels")
@every_op
def test_by_default_we_match_flas_kernels_on_a_gpu(op, device, calls):
    arguments = inputs(op, device, 2, 300, (4, 4), (128, 128), torch.bfloat16)
    arguments |= gates(arguments) | RAW | {"use_gate_in_kernel": True}
    expected, _ = FUNCTIONS[op](**arguments), register()
    assert_close(FUNCTIONS[op](**arguments), expected, 2e-2)
    assert counts(calls) == {op: 1}


@every_op
def test_any_mix_of_options_means_what_it_does_to_fla(op, device, calls):
    register(backend="torch")
    flags = [*RAW, "use_gate_in_kernel", "state_v_first", "output_final_state"]
    options = {name: st.booleans() for name in flags} | {"scale": st.sampled_from([None, 0.7])}
    if op.endswith("kda"):
        options["lower_bound"] = st.sampled_from([None, -3.0])

    @hypothesis.settings(max_examples=12)
    @hypothesis.given(st.fixed_dictionaries(options), st.booleans(), st.booleans())
    def check(options, has_state, has_bias):
        arguments = inputs(op, device, heads=(2 if op.endswith("kda") else 1, 2))
        arguments |= gates(arguments) | options
        state = arguments["initial_state"]
        state = state.mT.contiguous() if options["state_v_first"] else state
        arguments["initial_state"] = state.clone() if has_state else None
        arguments["dt_bias"] = arguments["dt_bias"] if has_bias else None
        calls.clear()
        assert_close(FUNCTIONS[op](**arguments), flas_own(op, arguments))
        assert counts(calls) == {op: 1}
        assert not has_state or torch.equal(arguments["initial_state"], state)

    check()


@every_op
def test_packed_sequences_with_arguments_by_position(op, device, calls):
    bounds = torch.tensor([0, 4, 4, 9])
    arguments = inputs(op, device, batch=1, tokens=9) | {"cu_seqlens": bounds.to(device)}
    arguments["initial_state"] = torch.randn(3, 2, 16, 8, device=device)
    expected = flas_own(op, arguments | {"scale": 0.5})
    register(backend="torch")
    operands = [arguments.pop(name) for name in ("q", "k", "v", "g", "beta")]
    hints = {"cu_seqlens_cpu": bounds, "use_graph": True, "max_num_seqs": 3}
    assert_close(FUNCTIONS[op](*operands, 0.5, **arguments, **hints), expected)
    assert counts(calls) == {op: 1}


def test_kimis_call(device, calls):
    arguments = inputs("chunk_kda", device) | {"output_final_state": None, "lower_bound": -5.0}
    arguments |= gates(arguments) | {"use_gate_in_kernel": True}
    arguments["A_log"] = torch.nn.Parameter(arguments["A_log"].view(1, 1, 2, 1))
    register(backend="torch")
    with torch.no_grad():
        assert_close(kda.chunk_kda(**arguments, safe_gate=True), flas_own("chunk_kda", arguments))
    assert counts(calls) == {"chunk_kda": 1}


@pytest.mark.skipif(
    not harness.ON_GPU and hasattr(hub_kernels, "_PACKAGE_SUPPORTED_DEVICES"),
    reason="this transformers does not call FLA on a CPU",
)
@torch.no_grad()
def test_a_model_is_served_with_no_change(device, calls, monkeypatch):
    config = transformers.OlmoHybridConfig(
        vocab_size=32,
        hidden_size=32,
        intermediate_size=32,
        num_attention_heads=2,
        num_hidden_layers=2,
        layer_types=["linear_attention", "full_attention"],
        pad_token_id=0,
        eos_token_id=None,
        initializer_range=0.3,
    )
    model = transformers.OlmoHybridForCausalLM(config).to(device).eval()
    prompt = torch.randint(1, 32, (2, 9), device=device)

    def logits():
        options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
        return model.generate(prompt, **options).logits

    register(backend="torch")
    got = logits()
    plain = inspect.unwrap(modeling_olmo_hybrid.torch_chunk_gated_delta_rule)
    monkeypatch.setattr(modeling_olmo_hybrid, "torch_chunk_gated_delta_rule", plain)
    assert_close(got, logits())
    assert counts(calls) == {"chunk_gated_delta_rule": 1}


# What stays with FLA

DECLINED_PREFILLS = {
    "given allow_neg_eigval": lambda a: {"allow_neg_eigval": True},
    "given cp_context": lambda a: {"cp_context": object()},
    "given return_intermediate_states": lambda a: {"return_intermediate_states": True},
    "given chunk_size": lambda a: {"chunk_size": 32},
    "given transpose_state_layout": lambda a: {"transpose_state_layout": True},
    "given novelty": lambda a: {"novelty": None},
    "needs gradients": lambda a: {"initial_state": a["initial_state"].requires_grad_()},
    "lacks one A_log": lambda a: {"use_gate_in_kernel": True},
    "no lower_bound": lambda a: gates(a) | {"use_gate_in_kernel": True, "safe_gate": True},
    "one beta for each head": lambda a: {"beta": a["v"].sigmoid()},
    "mixes dtypes": lambda a: {"g": a["g"].half()},
    "runs in torch.float64": lambda a: {"q": a["q"].double()},
    "heads above 256": lambda a: {"v": a["v"].repeat(1, 1, 1, 33)},
}


@pytest.mark.parametrize("why", DECLINED_PREFILLS)
@every_op
def test_a_prefill_goes_to_the_next_backend(op, why, device, next_backend, calls, caplog):
    arguments = inputs(op, device)
    arguments |= DECLINED_PREFILLS[why](arguments)
    register(backend="torch")
    next_backend(op)
    assert [FUNCTIONS[op](**arguments) for _ in range(2)] == ["theirs"] * 2
    assert [why in note for note in notes(caplog)] == [True]
    assert not calls


def test_kda_with_more_value_heads_goes_there_too(device, next_backend, caplog):
    register(backend="torch")
    next_backend("chunk_kda")
    assert kda.chunk_kda(**inputs("chunk_kda", device, heads=(1, 2))) == "theirs"
    assert ["more value heads" in note for note in notes(caplog)] == [True]


@pytest.mark.parametrize(
    "op, dim, dtype, why",
    [
        ("chunk_gated_delta_rule", 128, torch.float16, None),
        ("chunk_gated_delta_rule", 64, torch.bfloat16, "heads of 128"),
        ("chunk_gated_delta_rule", 128, torch.float32, "float32"),
        ("chunk_kda", 128, torch.float16, "float16"),
        ("chunk_kda", 128, torch.bfloat16, None),
    ],
)
def test_the_limits_for_speed(op, dim, dtype, why, monkeypatch):
    q = torch.empty(64, 1, 32, dim, dtype=dtype, device="meta")
    arguments = {"q": q, "v": q}
    assert "off Hopper" in _obstacles.would_not_gain(ENTRY[op], arguments)
    monkeypatch.setattr(_obstacles, "_is_hopper", lambda device: True)
    obstacle = _obstacles.would_not_gain(ENTRY[op], arguments)
    assert why in obstacle if why else obstacle is None


def test_bad_input_gets_an_error(device):
    arguments = inputs("chunk_kda", device)
    with pytest.raises(ValueError, match=r"backend must be .* got 'fast'"):
        register(backend="fast")
    register(backend="torch")
    with pytest.raises(TypeError, match="multiple values for argument 'q'"):
        kda.chunk_kda(arguments["q"], **arguments)
    with pytest.raises(ValueError, match="initial_state"):
        kda.chunk_kda(**arguments | {"initial_state": arguments["initial_state"][:1]})


# The switch, and other releases


@every_op
def test_unregister_hands_every_call_back(op, device, next_backend, calls, caplog):
    arguments, state = inputs(op, device), torch.get_rng_state()
    register()
    register(backend="torch")
    assert torch.equal(torch.get_rng_state(), state)
    FUNCTIONS[op](**arguments)
    unregister()
    next_backend(op)
    assert FUNCTIONS[op](**arguments) == "theirs"
    assert counts(calls) == {op: 1}


DIFFERENCES = {
    "its output differs": (kda, "naive_kda_gate", lambda g, **_: -g.abs()),
    "does not take A_log": (kda.chunk, "chunk_kda", lambda q, k, v, g, beta, dt_bias: None),
    "asks no back end": (kda.chunk, "chunk_kda", inspect.unwrap(kda.chunk_kda)),
}


@pytest.mark.parametrize("why", DIFFERENCES)
def test_a_release_that_differs_keeps_that_function(why, monkeypatch, caplog):
    module, name, replacement = DIFFERENCES[why]
    monkeypatch.setattr(module, name, replacement)
    with caplog.at_level(logging.INFO, "tilewright.fla"):
        register()
    assert "chunk_kda, as" in notes(caplog)[0] and why in notes(caplog)[0]
    assert "registered for chunk_gated_delta_rule" in caplog.messages[-1]
    assert "chunk_kda" not in caplog.messages[-1]
