"""An accelerated Qwen gives transformers' own logits, in prefill and over cached steps."""

import copy
import functools
import inspect
import logging
import pickle

import peft
import pytest
import torch
import transformers
from accelerate.hooks import attach_align_device_hook, remove_hook_from_module
from transformers.cache_utils import LinearAttentionLayer

from tests import harness
from tests.integrations.support import PREFILL, ROPE, STEP, counts
from tests.integrations.transformers import support
from tests.integrations.transformers.support import assert_matches, logits, notes, qwen, tokens
from tilewright._runtime.backend import in_vectors
from tilewright.integrations import peft as peft_integration
from tilewright.integrations.transformers import accelerate, restore
from tilewright.integrations.transformers._packing import STARTS

pytest_plugins = ["tests.integrations.support"]
pytestmark = pytest.mark.usefixtures("interpreter_only_if_forced")


@pytest.fixture
def model(device):
    return qwen("qwen3_5", device)


@pytest.mark.parametrize("padding", [(0, 0), (0, 66, 5)], ids=["dense", "left_padded"])
@pytest.mark.parametrize("family", support.FAMILIES)
def test_prefill_and_32_cached_steps(device, family, padding, calls):
    assert_matches(qwen(family, device), lambda model: logits(model, [70] + [1] * 32, padding))
    hybrid = "layer_types" in support.FAMILIES[family][1]
    assert counts(calls) == ({ROPE: 33, PREFILL: 1, STEP: 32} if hybrid else {ROPE: 66})


@pytest.mark.parametrize("family", ["qwen3_next", "qwen3_5"])
def test_in_fp32_the_delta_rule_is_ours_and_close(device, family, calls, caplog, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    model = qwen(family, device, torch.float32)
    assert_matches(model, lambda model: logits(model, [70] + [1] * 32, (0, 66, 5)))
    assert counts(calls) == {PREFILL: 1, STEP: 32}
    (note,) = notes(caplog)
    assert "Attention, as it runs in torch.float32" in note


@pytest.mark.parametrize("family", ["qwen3_next", "qwen3_5"])
def test_every_back_end_serves_real_head_sizes(device, family, backend):
    sizes = support.REAL_HEADS | {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
    model = qwen(family, device, **sizes)
    assert_matches(model, lambda model: logits(model, (5, 1), (0, 2)), backend)


@torch.no_grad()
def test_forcing_cuda_leaves_an_fp16_prefill_to_the_default(model):
    """No call of these head sizes can run on `cuda`, so what is still forced is refused."""
    layer, cache = support.delta_net(model), transformers.DynamicCache(config=model.config)
    x = torch.randn(2, 5, 64, device=model.device, dtype=model.dtype)
    expected = layer(x)
    accelerate(model, backend="cuda")
    support.assert_close(layer(x, cache), expected)
    with pytest.raises(ValueError, match="gated_delta_step: the cuda back end"):
        layer(x[:, :1], cache)
    with pytest.raises(ValueError, match="gated_delta_prefill: the cuda back end"):
        layer.bfloat16()(x.bfloat16())


@pytest.mark.backends("cuda")
@pytest.mark.parametrize("family", ["qwen3_next", "qwen3_5"])
@torch.no_grad()
def test_a_delta_net_on_cuda_through_beams_and_packing(device, family, backend):
    """In bf16, so it is held against fp32. Beams leave the cache in transformers' own layout."""
    model = qwen(family, device, torch.bfloat16, **support.REAL_HEADS)
    x, lengths = torch.randn(2, 140, 64, device=device).bfloat16(), [70, 1, 1, 67, 1]
    bounds = packed(x[:1, :, 0], lengths)

    def through_a_cache(model):
        layer, cache = support.delta_net(model), transformers.DynamicCache(config=model.config)
        outputs = []
        for step, piece in enumerate(x.to(model.dtype).split(lengths, dim=1)):
            if step == 2:
                cache.layers[0].reorder_cache(torch.tensor([1, 1]))
            outputs.append(layer(piece, cache))
        return torch.cat(outputs, dim=1)

    exact = copy.deepcopy(model).float()
    truth = through_a_cache(exact)
    alone = torch.cat([support.delta_net(exact)(s.float()) for s in x[:1].split(lengths, 1)], 1)
    bound = 2 * support.worst_token(through_a_cache(model), truth)
    layer = support.delta_net(accelerate(model, backend=backend))
    assert support.worst_token(through_a_cache(model), truth) < bound < 0.2
    starts = bounds.pop("position_ids") == 0
    for packing in (bounds, {STARTS: starts}):
        assert support.worst_token(layer(x[:1], **packing), alone) < bound


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("family", ["qwen3_next", "qwen3_5"])
def test_the_kernels_get_aligned_rows(device, family, rows, calls):
    logits(accelerate(qwen(family, device)), (1, 1, 7), [0] * rows)
    assert counts(calls) == {ROPE: 3, PREFILL: 2, STEP: 1}
    for name, call in calls:
        if name == ROPE:
            assert in_vectors([call.q, call.k, call.cos_sin_cache], 8)
        else:
            assert in_vectors([call.qkv, call.z, call.o, call.state], 8), name


@pytest.mark.parametrize("beams", [False, True])
@torch.no_grad()
def test_a_step_updates_the_cache_in_place(model, calls, beams):
    ids, cache = tokens(model, 2, 6), transformers.DynamicCache(config=model.config)
    accelerate(model)(ids[:, :5], **{support.CACHE: cache})
    if beams:
        cache.reorder_cache(torch.tensor([1, 1]))
    model(ids[:, 5:], **{support.CACHE: cache})
    step, own = dict(calls)[STEP], cache.layers[0]
    assert step.state.data_ptr() == own.recurrent_states[0].data_ptr()
    assert step.conv_state.data_ptr() == own.conv_states[0][..., 1:].data_ptr()


@torch.no_grad()
def test_a_cache_of_another_batch_is_still_refused(model):
    """Our ops would take the rows that it lacks for padding."""
    layer, cache = support.delta_net(model), transformers.DynamicCache(config=model.config)
    x = torch.randn(3, 1, 64, device=model.device, dtype=model.dtype)
    accelerate(model)
    layer(x[:2], cache)
    with pytest.raises(RuntimeError):
        layer(x, cache)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_next", "qwen3_5"])
def test_bf16_is_as_accurate_as_transformers(device, family):
    """Both sides round a lot, so each is held against fp32. A GPU takes Qwen3-Next's sizes."""
    sizes = {"hidden_size": 2048, "num_attention_heads": 16, "initializer_range": 0.02}
    if family != "qwen3":
        sizes |= support.REAL_HEADS | {"linear_num_key_heads": 16, "linear_num_value_heads": 32}
    model = qwen(family, device, torch.bfloat16, **sizes if harness.ON_GPU else {})
    batch = ([300 if harness.ON_GPU else 20] + [1] * 32, (0, 13))
    truth = logits(copy.deepcopy(model).float(), *batch)
    theirs = support.worst_token(logits(model, *batch), truth)
    assert support.worst_token(logits(accelerate(model), *batch), truth) < 2 * theirs < 0.5


@pytest.mark.parametrize("pieces", [(1, 1, 2), (2, 66, 1, 3)])
def test_a_prompt_may_be_short_or_continue_from_the_cache(model, pieces):
    assert_matches(model, lambda model: logits(model, pieces))


def test_no_cache(model, calls):
    with torch.inference_mode():
        assert_matches(model, lambda model: model(tokens(model, 2, 9), use_cache=False).logits)
    assert counts(calls) == {ROPE: 1, PREFILL: 1}


@pytest.mark.parametrize("kind", ["static", "recording"])
def test_other_caches(model, kind):
    def run(model):
        if kind == "static":
            cache = transformers.StaticCache(model.config, max_cache_len=16)
        else:
            cache = transformers.DynamicCache(config=model.config)
            cache.layers[0].activate_past_recording()
        return logits(model, padding=(0, 3), cache=cache)

    assert_matches(model, run)


@pytest.mark.skipif(
    "recurrent_states_to_keep"
    not in inspect.signature(LinearAttentionLayer.activate_past_recording).parameters,
    reason="this release cannot roll a delta net's state back",
)
def test_a_cache_may_be_rolled_back(model):
    @torch.no_grad()
    def run(model):
        ids, cache = tokens(model, 2, 12), transformers.DynamicCache(config=model.config)
        model(ids[:, :6], **{support.CACHE: cache})
        cache.layers[0].activate_past_recording(3)
        for guess in (ids[:, 6:7], ids[:, 7:10], ids[:, 5:10]):
            model(guess, **{support.CACHE: cache})
            cache.crop(-1)
        return model(ids[:, 10:], **{support.CACHE: cache}).logits

    assert_matches(model, run)


def test_a_cache_may_pass_between_us_and_transformers(model):
    expected, ids = logits(model, [6] + [1] * 4), tokens(model, 2, 10)
    cache, got = transformers.DynamicCache(config=model.config), []
    for step, piece in enumerate(ids.split([6] + [1] * 4, dim=1)):
        with torch.no_grad():
            (accelerate, restore)[step % 2](model)
            got.append(model(piece, **{support.CACHE: cache}).logits)
    support.assert_close(torch.cat(got, dim=1).flatten(0, 1), expected)


def test_beam_search(device, calls):
    model = qwen("qwen3_next", device, torch.float32)
    options = {"input_ids": tokens(model, 2, 7), "num_beams": 3, "max_new_tokens": 5}
    expected = model.generate(**options)
    assert torch.equal(accelerate(model).generate(**options), expected)
    assert counts(calls)[STEP] == 4


def test_generate_with_a_static_cache(device, calls):
    model = qwen("qwen3_5", device, torch.float32)
    options = {"max_new_tokens": 5, "cache_implementation": "static", "disable_compile": True}
    expected, _ = model.generate(tokens(model, 2, 7), **options), accelerate(model)
    for _ in range(2):  # transformers may reset its cache and use it again
        assert torch.equal(model.generate(tokens(model, 2, 7), **options), expected)
    assert counts(calls) == {PREFILL: 2, STEP: 8}


YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0}
VARIANTS = {
    "yarn": {"rope_parameters": YARN | {"original_max_position_embeddings": 8192}},
    "dynamic": {"rope_parameters": YARN | {"rope_type": "dynamic"}, "max_position_embeddings": 4},
    "window": {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
    "bias_and_eps": {"attention_bias": True, "rms_norm_eps": 0.1},
    "eager": {"attention": "eager"},
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_variants_of_attention(device, variant, calls):
    model = qwen("qwen3", device, **VARIANTS[variant])
    assert_matches(model, lambda model: logits(copy.deepcopy(model)))  # dynamic RoPE has a memory
    assert counts(calls) == {ROPE: 6}


def test_attention_weights_are_returned(device):
    model = qwen("qwen3_5", device, attention="eager")
    ids = tokens(model, 2, 9)
    with torch.no_grad():
        assert_matches(model, lambda model: model(ids, output_attentions=True).attentions[-1])


def test_qwen3_5_with_an_image(device, calls):
    """Its tokens have three different positions, and its vision tower is left alone."""
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    vision |= {"patch_size": 2, "out_hidden_size": 64, "num_position_embeddings": 16}
    text = copy.deepcopy(support.COMMON | support.HYBRID | support.MROPE)
    config = transformers.Qwen3_5Config(text_config=text, vision_config=vision, image_token_id=0)
    model = support.unsettle(transformers.Qwen3_5ForConditionalGeneration(config)).to(device).half()
    ids = tokens(model, 1, 12)
    ids[0, 2:8] = config.image_token_id
    inputs = {
        "pixel_values": torch.randn(4 * 6, 3 * 2 * 2 * 2, device=device),
        "image_grid_thw": torch.tensor([[1, 4, 6]], device=device),
        "mm_token_type_ids": (ids == config.image_token_id).int(),
    }
    with torch.no_grad():
        assert_matches(model, lambda model: model(ids, **inputs).logits)
    assert counts(calls) == {ROPE: 1, PREFILL: 1}


@pytest.mark.parametrize("family", ["qwen3", "qwen3_next"])
def test_a_compiled_model_has_our_ops_in_one_graph(device, family, calls):
    model = qwen(family, device, mlp_only_layers=[0, 1])
    expected = logits(model, (5, 1))
    torch.compiler.reset()
    accelerate(model).compile(fullgraph=True, backend="aot_eager")
    cache = transformers.StaticCache(model.config, max_cache_len=8)
    support.assert_close(logits(model, (5, 1), cache=cache), expected)
    assert counts(calls) == ({ROPE: 4} if family == "qwen3" else {ROPE: 2, PREFILL: 1, STEP: 1})


@torch.no_grad()
def test_steps_under_inductor_update_the_cache(model):
    """As `generate` compiles them with a static cache: on a GPU, into CUDA graphs."""
    layer, x = support.delta_net(model), torch.randn(2, 10, 64, device=model.device).half()
    expected, cache = layer(x), transformers.StaticCache(model.config, max_cache_len=10)
    accelerate(model)
    torch.compiler.reset()
    step = torch.compile(lambda token: layer(token, cache), fullgraph=True, mode="reduce-overhead")
    got = [layer(x[:, :5], cache), *(step(x[:, t, None].clone()).clone() for t in range(5, 10))]
    support.assert_close(torch.cat(got, dim=1), expected)


@pytest.mark.parametrize("order", ["before_peft", "after_peft"])
def test_it_composes_with_mixed_adapters(model, order, calls):
    targets = ["q_proj", "k_proj", "o_proj", "in_proj_qkv", "in_proj_a", "out_proj"]

    def lora(rank):
        return peft.LoraConfig("CAUSAL_LM", r=rank, target_modules=targets, init_lora_weights=False)

    if order == "before_peft":
        accelerate(model)
    mixed = peft.get_peft_model(model, lora(4), "sql")
    mixed.add_adapter("french", lora(8))
    if order == "after_peft":
        accelerate(mixed)
    batch = {"padding": (0, 3, 1), "adapter_names": ["french", "__base__", "sql"]}
    ours_alone = logits(mixed.eval(), **batch)
    calls.clear()
    both = logits(peft_integration.accelerate(mixed), **batch)
    served = {ROPE: 3, PREFILL: 1, STEP: 2, "lora_apply": 18, "lora_plan_update": 2}
    assert counts(calls) == served
    expected = logits(restore(peft_integration.restore(mixed)), **batch)
    assert counts(calls) == served
    support.assert_close(ours_alone, expected)
    support.assert_close(both, expected)


def test_later_changes_to_the_weights_are_seen(model):
    before = logits(accelerate(model))
    support.attention(model).q_norm.weight.data.neg_()
    support.delta_net(model).A_log = torch.nn.Parameter(support.delta_net(model).A_log.float() + 3)
    got = logits(model)
    support.assert_close(got, logits(restore(model)))
    assert support.worst_token(got, before) > 0.2


def test_gradients_come_from_transformers(model, calls, caplog):
    def gradient(model):
        model.zero_grad()
        model(tokens(model, 2, 9)).logits.float().mean().backward()
        return support.delta_net(model).in_proj_qkv.weight.grad.flatten()

    assert_matches(model, gradient)
    assert not calls
    assert ["needs gradients" in note for note in notes(caplog)] == [True, True]


def test_a_frozen_model_is_served_with_grad_mode_on(model, calls):
    assert_matches(model.requires_grad_(False), lambda model: model(tokens(model, 2, 9)).logits)
    assert counts(calls) == {ROPE: 1, PREFILL: 1}


def hook_a_norm(layer):
    layer.k_norm.register_forward_hook(lambda module, args, output: -output)


def wrap_a_norm(layer):
    layer.q_norm = torch.nn.Sequential(layer.q_norm, torch.nn.Tanh())


def patch_a_norm(layer):
    layer.q_norm.forward = torch.tanh


def change_an_eps(layer):
    layer.k_norm.eps = 1.0


def watch_a_projection(layer):
    layer.k_proj.register_forward_hook(lambda module, args, output: None)


def patch_the_layer(layer):
    original = layer.forward
    layer.forward = lambda **inputs: (-original(**inputs)[0], None)


@pytest.mark.parametrize(
    "change",
    [hook_a_norm, wrap_a_norm, patch_a_norm, change_an_eps, watch_a_projection, patch_the_layer],
)
def test_altered_attention_stays_with_transformers(model, change, calls, caplog):
    change(support.attention(model))
    assert_matches(model)
    assert counts(calls) == {PREFILL: 1, STEP: 2}
    (note,) = notes(caplog)
    assert "Qwen3_5Attention" in note


ALTERED = {
    "hooked": lambda net: net.norm.register_forward_hook(lambda module, args, output: -output),
    "gated by tanh": lambda net: setattr(net.norm, "activation", "tanh"),
    "4 taps and relu": lambda net: setattr(net, "activation", "relu"),
}


@pytest.mark.parametrize("why", ALTERED)
def test_an_altered_delta_net_stays_with_transformers(model, why, calls, caplog):
    ALTERED[why](support.delta_net(model))
    assert_matches(model)
    assert counts(calls) == {ROPE: 3}
    (note,) = notes(caplog)
    assert why in note


def test_a_sigmoid_gate_and_a_convolution_with_a_bias(model, calls):
    net = support.delta_net(model)
    net.norm.activation = "sigmoid"
    net.conv1d.bias = torch.nn.Parameter(torch.randn_like(net.conv1d.weight[:, 0, 0]))
    assert_matches(model)
    assert counts(calls) == {ROPE: 3, PREFILL: 1, STEP: 2}


def test_a_decorator_on_the_delta_net_keeps_running(model, monkeypatch, calls):
    kind, seen = type(support.delta_net(model)), []
    original = kind.forward

    @functools.wraps(original)
    def watched(layer, *args, **kwargs):
        seen.append(layer)
        return original(layer, *args, **kwargs)

    monkeypatch.setattr(kind, "forward", watched)
    logits(accelerate(model))
    assert (seen.count(support.delta_net(model)), counts(calls)[STEP]) == (3, 2)


@pytest.mark.parametrize("order", ["before", "after"])
def test_a_decorator_on_the_class_keeps_running(model, order, monkeypatch, calls, caplog):
    kind, plain = type(support.attention(model)), logits(model)
    original = kind.forward

    @functools.wraps(original)
    def negated(*args, **kwargs):
        return -original(*args, **kwargs)[0], None

    if order == "after":
        accelerate(model)
    monkeypatch.setattr(kind, "forward", negated)
    got = logits(accelerate(model) if order == "before" else model)
    assert (counts(calls)[ROPE], len(notes(caplog))) == ((3, 0) if order == "before" else (0, 1))
    support.assert_close(got, logits(restore(model)))
    assert support.worst_token(got, plain) > 0.2


def test_oversized_heads_stay_with_transformers(device, calls, caplog):
    assert_matches(qwen("qwen3_5", device, head_dim=528, linear_value_head_dim=264))
    assert not calls
    assert len(notes(caplog)) == 2


def packed(ids, lengths):
    """What transformers' flattening collator gives. Samples run on from row to row."""
    bounds = torch.tensor([0, *lengths], device=ids.device).cumsum(0).int()
    positions = torch.cat([torch.arange(length) for length in lengths]).to(ids.device)
    return {"position_ids": positions.view_as(ids), "cu_seq_lens_q": bounds}


def each_alone(model, ids, lengths):
    return torch.cat([model(sample[None]).logits[0] for sample in ids.flatten().split(lengths)])


@torch.no_grad()
@pytest.mark.parametrize(("rows", "lengths"), [(1, [5, 1, 2, 66]), (2, [4, 1, 3, 2, 6])])
@pytest.mark.parametrize("bounds", ["given", "from_positions"])
@pytest.mark.parametrize("family", ["qwen3_next", "qwen3_5", "qwen3_5_moe"])
def test_packed_samples_do_not_see_each_other(device, family, bounds, rows, lengths, calls, caplog):
    model = qwen(family, device)
    ids = tokens(model, rows, sum(lengths) // rows)
    expected, packing = each_alone(model, ids, lengths), packed(ids, lengths)
    if bounds == "from_positions":
        del packing["cu_seq_lens_q"]
    got = accelerate(model)(ids, use_cache=False, **packing).logits
    support.assert_close(got.flatten(0, 1), expected)
    assert counts(calls) == {ROPE: 1, PREFILL: 1}
    assert not notes(caplog)


@torch.no_grad()
def test_one_compiled_graph_keeps_any_packing_apart(model):
    ids, packings = tokens(model, 2, 70), ([70, 70], [4, 66, 1, 1, 68], [1] * 140)
    alone = [each_alone(model, ids, lengths) for lengths in packings]
    torch.compiler.reset()
    accelerate(model).compile(fullgraph=True, backend="aot_eager")
    for lengths, expected in zip(packings, alone, strict=True):
        got = model(ids, position_ids=packed(ids, lengths)["position_ids"], use_cache=False).logits
        support.assert_close(got.flatten(0, 1), expected)


@pytest.mark.skipif(not harness.ON_GPU, reason="needs a CUDA graph")
@torch.no_grad()
def test_a_cuda_graph_keeps_any_packing_apart(model):
    layer, x = support.delta_net(model), torch.randn(1, 70, 64, device=model.device).half()
    alone = torch.cat([layer(sample) for sample in x.split([4, 1, 65], dim=1)], dim=1)
    bounds, out = packed(x[..., 0], [30, 30, 10])["cu_seq_lens_q"], torch.empty_like(x)
    accelerate(model)
    replay = harness.replay_of(lambda: out.copy_(layer(x, cu_seq_lens_q=bounds)))
    bounds.copy_(packed(x[..., 0], [4, 1, 65])["cu_seq_lens_q"])
    replay()
    support.assert_close(out, alone)


@torch.no_grad()
@pytest.mark.parametrize("mask", [False, True])
def test_samples_that_flash_attention_keeps_apart_stay_apart_before_it(mask, device, monkeypatch):
    """With a cache, as by default. The first layer is a delta net, so any attention will do."""
    model, lengths = qwen("qwen3_next", device), [7, 5]
    ids = tokens(model, 1, sum(lengths))

    def first_layer(ids, **options):
        return model(ids, output_hidden_states=True, **options).hidden_states[1]

    alone = torch.cat([first_layer(sample) for sample in ids.split(lengths, dim=1)], dim=1)
    options = {"position_ids": packed(ids, lengths)["position_ids"]}
    options |= {"attention_mask": torch.ones_like(ids)} if mask else {}
    attentions = transformers.AttentionInterface._global_mapping
    monkeypatch.setitem(
        attentions, "flash_attention_2", lambda _, q, *a, **k: (q.transpose(1, 2), None)
    )
    model.config._attn_implementation = "flash_attention_2"
    accelerate(model)
    support.assert_close(first_layer(ids, **options), alone)


@pytest.mark.parametrize("case", ["cache", "mask", "gradients", "restored"])
def test_positions_that_restart_do_not_always_pack(model, case):
    ids = tokens(model, 1, 9)
    options = {"position_ids": packed(ids, [4, 5])["position_ids"], "use_cache": case == "cache"}
    if case == "mask":
        options["attention_mask"] = torch.ones_like(ids)
    with torch.set_grad_enabled(case == "gradients"):
        expected = model(ids, **options).logits.detach()
        accelerate(accelerate(model))
        got = (restore(model) if case == "restored" else model)(ids, **options).logits.detach()
    support.assert_close(got, expected)


@torch.no_grad()
@pytest.mark.parametrize("lengths", [[4, 5], [1, 2]])
def test_packed_samples_stay_apart_in_a_delta_net_with_a_new_cache(model, lengths):
    layer, cache = support.delta_net(model), transformers.DynamicCache(config=model.config)
    x = torch.randn(1, sum(lengths), 64, device=model.device, dtype=model.dtype)
    alone = torch.cat([layer(sample) for sample in x.split(lengths, dim=1)], dim=1)
    accelerate(model)
    got = layer(x, cache, cu_seq_lens_q=packed(x[..., 0], lengths)["cu_seq_lens_q"])
    support.assert_close(got, alone)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_autocast(device, dtype, calls):
    with torch.autocast(device.type, torch.float16):
        assert_matches(qwen("qwen3_5", device, dtype))
    assert counts(calls) == ({ROPE: 3} if dtype == torch.float16 else {}) | {PREFILL: 1, STEP: 2}


@torch.no_grad()
def test_autocast_to_the_other_16_bits(device, calls):
    """Of the layer alone, since the rest of the model would round to bf16."""
    model, x = qwen("qwen3_5", device, torch.bfloat16), torch.randn(2, 9, 64, device=device)
    with torch.autocast(device.type, torch.float16):
        assert_matches(model, lambda model: support.delta_net(model)(x.bfloat16()))
    assert counts(calls) == {PREFILL: 1}


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("order", ["before_the_map", "after_the_map"])
def test_the_hooks_of_a_device_map_keep_working(model, device, order, offload, calls):
    expected = logits(model)
    if order == "before_the_map":
        accelerate(model)
    attach_align_device_hook(model.model.layers, device, offload=offload)
    if order == "after_the_map":
        accelerate(model)
    support.assert_close(logits(model), expected)
    assert len(calls) == (3 if offload else 6)
    calls.clear()
    assert torch.equal(logits(restore(model)), expected)
    assert not calls
    remove_hook_from_module(model, recurse=True)
    logits(accelerate(model))
    assert len(calls) == 6


def test_restore_undoes_any_number_of_accelerates(model, calls):
    def attributes():
        return [set(vars(layer)) for layer in (support.attention(model), support.delta_net(model))]

    expected, keys, before = logits(model), list(model.state_dict()), attributes()
    assert accelerate(accelerate(model)) is model
    assert list(model.state_dict()) == keys
    assert restore(restore(model)) is model
    assert torch.equal(logits(model), expected)
    assert attributes() == before
    assert not calls


def test_other_models_are_left_alone(model, device, calls):
    accelerate(model)
    logits(qwen("qwen3_5", device))
    assert not calls


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_accelerated_and_independent(model, clone, calls):
    twin = clone(accelerate(model))
    before = logits(model)
    support.unsettle(model)
    calls.clear()
    assert torch.equal(logits(twin), before)
    assert len(calls) == 6


def test_accelerate_logs_what_it_replaced(model, caplog):
    with caplog.at_level(logging.INFO, "tilewright"):
        accelerate(model)
        accelerate(torch.nn.Linear(2, 2))
    assert caplog.messages == [
        "replaced the forward of 1 Qwen3_5GatedDeltaNet, 1 Qwen3_5Attention",
        "replaced nothing: Linear has no layer that we serve",
    ]


def test_accelerate_refuses_what_it_does_not_know(model, calls):
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got str"):
        accelerate("Qwen/Qwen3-8B")
    with pytest.raises(ValueError, match=r"backend must be .* got 'fast'"):
        accelerate(model, backend="fast")
    logits(model)
    assert not calls
