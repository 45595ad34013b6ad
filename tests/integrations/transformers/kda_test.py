"""Kimi Linear gives transformers' own logits on `chunk_kda` and `recurrent_kda`."""

import copy
import inspect
import pickle

import peft
import pytest
import torch
import transformers
from accelerate.hooks import attach_align_device_hook
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.integrations.support import assert_trial_leaves_no_trace, counts, record_calls
from tests.integrations.transformers import support
from tests.integrations.transformers.support import CACHE, assert_matches, logits, notes, tokens
from tilewright._runtime.backend import in_vectors
from tilewright.integrations.transformers import accelerate, restore

modeling = pytest.importorskip("transformers.models.kimi_linear.modeling_kimi_linear")

pytest_plugins = ["tests.integrations.support"]
pytestmark = pytest.mark.usefixtures("interpreter_only_if_forced")

CHUNK, RECURRENT = "chunk_kda", "recurrent_kda"
SERVED = {CHUNK: 1, RECURRENT: 2}  # in `logits`, by default
KIMI = {name: value for name, value in support.COMMON.items() if name != "head_dim"} | {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_heads": 3,
    "linear_head_dim": 16,
    "num_key_value_heads": 4,
    "kv_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 16,
    "bos_token_id": None,
    **support.EXPERTS,
}
REAL_HEADS = {"linear_num_heads": 2, "linear_head_dim": 128}


def kimi(device, dtype=torch.float16, **options):
    config = transformers.KimiLinearConfig(**copy.deepcopy(KIMI | options))
    return support.build(config, device, dtype)


def kda(model):
    return model.model.layers[0].self_attn


def new_cache(model):
    return transformers.DynamicCache(config=model.config)


@pytest.fixture
def model(device):
    return kimi(device)


@pytest.fixture
def exact(device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    return kimi(device, torch.float32)


@pytest.mark.parametrize("padding", [(0, 0), (0, 66, 5)], ids=["dense", "left_padded"])
@pytest.mark.parametrize("which", ["model", "exact"], ids=["fp16", "fp32"])
def test_prefill_and_32_cached_steps(request, which, padding, calls, caplog):
    model = request.getfixturevalue(which)
    assert_matches(model, lambda model: logits(model, [70] + [1] * 32, padding))
    assert counts(calls) == {CHUNK: 1, RECURRENT: 32}
    assert not notes(caplog)


def test_any_pieces_and_padding(exact):
    ours = accelerate(copy.deepcopy(exact))

    @settings(max_examples=8)
    @given(st.lists(st.sampled_from([1, 2, 3, 64, 65]), min_size=1, max_size=4), st.data())
    def matches(pieces, data):
        padding = data.draw(st.lists(st.integers(0, pieces[0] - 1), min_size=1, max_size=3))
        support.assert_close(logits(ours, pieces, padding), logits(exact, pieces, padding))

    matches()


def test_every_back_end_serves_real_head_sizes(device, backend, calls):
    model = kimi(device, **REAL_HEADS)
    assert_matches(model, lambda model: logits(model, (5, 1), (0, 2)), backend)
    assert counts(calls) == {CHUNK: 1, RECURRENT: 1}


def assert_as_accurate_in_bf16(model, backend=None):
    batch = ([70, 1, 1, 67, 1], (0, 13))
    truth = logits(copy.deepcopy(model).float(), *batch)
    theirs = support.worst_token(logits(model, *batch), truth)
    ours = support.worst_token(logits(accelerate(model, backend=backend), *batch), truth)
    assert ours < 2 * theirs < 0.5


def test_bf16_is_as_accurate_as_transformers(device):
    assert_as_accurate_in_bf16(kimi(device, torch.bfloat16))


@pytest.mark.backends("cuda")
def test_bf16_on_cuda(device, backend):
    assert_as_accurate_in_bf16(kimi(device, torch.bfloat16, **REAL_HEADS), backend)


@pytest.mark.parametrize("rows", [1, 2])
def test_the_kernels_get_aligned_rows_and_raw_gates(model, rows, calls):
    logits(accelerate(model), (1, 1, 7, 1), [0] * rows)
    assert counts(calls) == {CHUNK: 2, RECURRENT: 2}
    for name, call in calls:
        assert in_vectors([call.q, call.k, call.v, call.g, call.o], 8), name
        assert call.A_log.data_ptr() == kda(model).forget_gate.A_log.data_ptr()


@torch.no_grad()
def test_a_step_updates_the_cache_in_place(model, calls):
    cache = new_cache(model)
    logits(accelerate(model), (5, 1), cache=cache)
    assert dict(calls)[RECURRENT].state.data_ptr() == cache.layers[0].recurrent_states[0].data_ptr()


@pytest.mark.skipif(
    "get_recurrent_states_to_keep" not in inspect.getsource(modeling),
    reason="this release cannot roll the state back",
)
def test_a_cache_may_be_rolled_back(exact, calls):
    @torch.no_grad()
    def run(model):
        ids, cache = tokens(model, 2, 12), new_cache(model)
        model(ids[:, :6], **{CACHE: cache})
        cache.layers[0].activate_past_recording(3)
        for guess in (ids[:, 6:7], ids[:, 7:10], ids[:, 5:10]):
            model(guess, **{CACHE: cache})
            cache.crop(-1)
        return model(ids[:, 10:], **{CACHE: cache}).logits

    assert_matches(exact, run)
    assert counts(calls)[RECURRENT] == 9


@torch.no_grad()
def test_a_cache_may_pass_between_us_and_transformers(exact):
    pieces = [6, 1, 1, 3, 1]
    expected, cache, got = logits(exact, pieces), new_cache(exact), []
    for step, piece in enumerate(tokens(exact, 2, 12).split(pieces, dim=1)):
        got.append((accelerate, restore)[step % 2](exact)(piece, **{CACHE: cache}).logits)
    support.assert_close(torch.cat(got, dim=1).flatten(0, 1), expected)


@pytest.mark.parametrize(
    "options",
    [{"num_beams": 3}, {"cache_implementation": "static", "disable_compile": True}],
    ids=["beams", "static"],
)
def test_generate(exact, options, calls):
    options = options | {"input_ids": tokens(exact, 2, 7), "max_new_tokens": 5}
    expected = exact.generate(**options)
    assert torch.equal(accelerate(exact).generate(**options), expected)
    assert counts(calls) == {CHUNK: 1, RECURRENT: 4}


@torch.no_grad()
def test_a_compiled_layer_has_our_ops_in_one_graph(model, monkeypatch):
    """On a GPU, its steps are compiled as `generate` does it: into CUDA graphs."""
    calls = record_calls(monkeypatch, with_arguments=False)  # nothing may keep a graph's tensors
    layer, x = kda(model), torch.randn(2, 10, 64, device=model.device).half()
    expected, cache = layer(x), transformers.StaticCache(model.config, max_cache_len=10)
    accelerate(model)
    torch.compiler.reset()
    how = {"mode": "reduce-overhead"} if x.is_cuda else {"backend": "aot_eager"}
    support.assert_close(torch.compile(lambda: layer(x), fullgraph=True, **how)(), expected)
    step = torch.compile(lambda token: layer(token, cache), fullgraph=True, **how)
    got = [layer(x[:, :5], cache), *(step(x[:, t, None].clone()).clone() for t in range(5, 10))]
    support.assert_close(torch.cat(got, dim=1), expected)
    assert set(counts(calls)) == {CHUNK, RECURRENT}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_autocast(device, dtype, calls):
    model, x = kimi(device, dtype), torch.randn(2, 9, 64, device=device, dtype=dtype)
    with torch.autocast(device.type, torch.float16):
        assert_matches(model, lambda model: kda(model)(x))
    assert counts(calls) == {CHUNK: 1}


def test_adapters_on_the_gate_are_heeded(model, calls):
    bare, targets = logits(model), ["f_a_proj", "f_b_proj"]
    config = peft.LoraConfig(
        "CAUSAL_LM", lora_alpha=64, target_modules=targets, init_lora_weights=False
    )
    adapted = peft.get_peft_model(model, config).eval()
    assert_matches(adapted)
    assert counts(calls) == SERVED
    assert support.worst_token(logits(adapted), bare) > 0.1


@pytest.mark.parametrize("offload", [False, True])
def test_the_hooks_of_a_device_map_keep_working(model, device, offload, calls):
    expected = logits(model)
    attach_align_device_hook(model.model.layers, device, offload=offload)
    support.assert_close(logits(accelerate(model)), expected)
    assert counts(calls) == SERVED


def test_a_pickle_is_served_and_can_be_restored(model, calls):
    expected, attributes = logits(model), set(vars(kda(model)))
    twin = pickle.loads(pickle.dumps(accelerate(model)))
    support.unsettle(model)
    support.assert_close(logits(twin), expected)
    assert torch.equal(logits(restore(twin)), expected)
    assert (counts(calls), set(vars(kda(twin)))) == (SERVED, attributes)


def test_any_convolution_is_served(device, calls):
    assert_matches(kimi(device, linear_conv_kernel_dim=3, hidden_act="gelu"))
    assert counts(calls) == SERVED


@pytest.mark.parametrize(
    "why",
    [
        "needs gradients",
        "forget_gate is wrapped or hooked",
        "cu_seq_lens_q",
        "larger than 256",
        "float64",
    ],
)
def test_what_stays_with_transformers(device, why, calls, caplog):
    dtype = torch.float64 if why == "float64" else torch.float32
    model = kimi(device, dtype, linear_num_heads=1, linear_head_dim=264 if "256" in why else 16)
    x, options = torch.randn(1, 9, 64, device=device, dtype=dtype), {}
    if "hooked" in why:
        kda(model).forget_gate.register_forward_hook(lambda _, __, g: 9 * g)
    if why == "cu_seq_lens_q":
        options[why] = torch.tensor([0, 4, 9], device=device, dtype=torch.int32)
    with torch.set_grad_enabled("gradients" in why):
        expected = kda(model)(x, **options)
        assert torch.equal(kda(accelerate(model))(x, **options), expected)
    assert not calls
    assert [why in note for note in notes(caplog)] == [True]


LAYER, GATE = modeling.KimiLinearDeltaAttention, modeling.KimiLinearForgetGate
THEIR_GATE = r"g = self\.forget_gate\(hidden_states\)"
MASK_THE_GATE = r"\g<0>; g = g if attention_mask is None else g * attention_mask[..., None, None]"
# Edits to the installed source, and what the one warning must say if there is one.
RELEASES = {
    "another_beta": ((LAYER, "forward", (r"torch\.sigmoid", "torch.tanh")), None),
    "another_gate": ((GATE, "forward", ("-decay_rate", "-2 * decay_rate")), "differs"),
    "a_bounded_gate": ((LAYER, "forward", (THEIR_GATE, r"\g<0>.clamp_min(-0.1)")), "differs"),
    "a_masked_gate": ((LAYER, "forward", (THEIR_GATE, MASK_THE_GATE)), "its prefill differs"),
    "a_new_option": ((LAYER, "forward", ("use_qk_l2norm", r"gain=2, \g<0>")), "gain"),
    "no_keywords_for_the_rules": ((LAYER, "forward", (r"True, \*\*kwargs", "True")), "missing"),
    "another_l2_norm": ((modeling, "l2norm", (r"\+ eps", "+ 10 * eps")), "differs"),
}


@pytest.mark.parametrize("release", RELEASES)
def test_a_future_release(model, release, rewrite, calls, caplog):
    edit, difference = RELEASES[release]
    rewrite(*edit)
    assert_matches(model)
    assert counts(calls) == ({} if difference else SERVED)
    assert [difference in note for note in notes(caplog)] == [True] * bool(difference)


def test_the_trial_passes_in_any_setting_and_leaves_no_trace(device, caplog):
    model = kimi(device, torch.bfloat16)
    config = model.config.to_dict()
    assert_trial_leaves_no_trace(accelerate, model)
    assert not notes(caplog)
    assert model.config.to_dict() == config
