"""FLUX and Qwen-Image give what the untouched models do, and our op is what runs."""

import copy
import logging
import pickle
import re

import accelerate as hf_accelerate
import hypothesis
import hypothesis.strategies as st
import peft
import pytest
import torch
from diffusers.hooks import LayerSkipConfig, apply_layer_skip
from diffusers.models.transformers import transformer_flux
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.harness import settings as harness
from tests.integrations.diffusers import support
from tests.integrations.diffusers.support import (
    FAMILIES,
    LAUNCHES,
    assert_close,
    assert_matches,
    attention,
    inputs,
    notes,
    step,
    transformer,
)
from tests.integrations.support import assert_trial_leaves_no_trace
from tilewright.integrations.diffusers import accelerate, restore
from tools.bench import diffusers_step

pytest_plugins = ["tests.integrations.support"]
pytestmark = pytest.mark.usefixtures("interpreter_only_if_forced")


@pytest.fixture(params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture
def model(family, device):
    return transformer(family, device)


@pytest.fixture
def flux(device):
    return transformer("flux", device)


@pytest.fixture
def arguments(model, device):
    return inputs(model, device)


@pytest.fixture
def served(family, calls, caplog):
    """Asserts that this many steps have run wholly on our op."""

    def check(steps=1):
        assert len(calls) == steps * LAUNCHES[family]
        assert not notes(caplog)

    return check


# Results


def test_a_step_with_real_heads(family, device, backend, served):
    model = transformer(family, device, **support.REAL_HEADS)
    assert_matches(model, inputs(model, device, grid=(2, 2), text=2), backend)
    served()


def test_bf16_is_as_near_to_fp32_as_diffusers_is(family, device, served):
    model = transformer(family, device, torch.bfloat16)
    arguments = inputs(model, device)
    wide = {name: x.float() if torch.is_tensor(x) else x for name, x in arguments.items()}
    wide["timestep"] = (wide["timestep"].bfloat16() * 1000).float() / 1000
    exact = step(copy.deepcopy(model).float(), wide)
    theirs, ours = step(model, arguments), step(accelerate(model), arguments)
    assert (ours - exact).norm() < 1.5 * (theirs - exact).norm()
    served()


def test_the_tolerance_sees_swapped_norms(model, arguments):
    expected, layer = step(model, arguments), attention(model)
    layer.norm_q, layer.norm_added_q = layer.norm_added_q, layer.norm_q
    with pytest.raises(AssertionError):
        assert_close(step(model, arguments), expected)


def test_any_sizes_in_turn(model, device):
    ours, sizes = accelerate(copy.deepcopy(model)), st.integers(1, 5)

    @hypothesis.given(batch=sizes, text=sizes, grid=st.tuples(sizes, sizes))
    def check(batch, text, grid):
        arguments = inputs(model, device, batch, text, grid)
        assert_close(step(ours, arguments), step(model, arguments))

    check()


def test_masks(model, arguments, device, served):
    unmasked = step(model, arguments)
    mask = torch.tensor([[1, 1, 1, 0, 0], [0, 1, 0, 1, 1]], device=device).bool()
    if support.is_flux(model):
        joint = torch.cat([mask, mask.new_ones(2, 12)], dim=1)[:, None, None]
        arguments["joint_attention_kwargs"] = {"attention_mask": joint}
    else:
        arguments["encoder_hidden_states_mask"] = mask
    assert_matches(model, arguments)
    served()
    with pytest.raises(AssertionError):
        assert_close(step(model, arguments), unmasked)


def test_an_edit_has_several_images(device, calls):
    model = transformer("qwen", device, zero_cond_t=True)
    assert_matches(model, inputs(model, device) | {"img_shapes": [[(1, 2, 4), (1, 2, 2)]] * 2})
    assert len(calls) == LAUNCHES["qwen"]


def add_lora(model):
    targets = ["to_q", "to_k", "to_v", "add_q_proj", "add_k_proj"]
    model.add_adapter(peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False))


def add_merged_lora(model):
    add_lora(model)
    model.fuse_lora()


def offload_groups(**options):
    def offload(model):
        model.enable_group_offload(model.device, torch.device("cpu"), **options)

    return offload


CHANGES = {
    "fused_projections": lambda model: model.fuse_qkv_projections(),
    "lora": add_lora,
    "merged_lora": add_merged_lora,
    "whole_offload": lambda model: hf_accelerate.cpu_offload_with_hook(model, model.device),
    "block_offload": offload_groups(num_blocks_per_group=1),
    "fp8_storage": lambda model: model.enable_layerwise_casting(torch.float8_e4m3fn, model.dtype),
}


@pytest.mark.parametrize("order", ["before", "after"])
@pytest.mark.parametrize("change", CHANGES)
def test_it_composes_with(change, order, model, arguments, served):
    if order == "after":
        accelerate(model)
    CHANGES[change](model)
    got = step(accelerate(model) if order == "before" else model, arguments)
    assert_close(got, step(restore(model), arguments))
    served()


def test_guidance_may_perturb_attention(device, calls):
    model = transformer("qwen", device)
    arguments = inputs(model, device)
    config = LayerSkipConfig(
        [0], "transformer_blocks", skip_attention=False, skip_attention_scores=True
    )
    apply_layer_skip(accelerate(model), config)
    assert_close(step(model, arguments), step(restore(model), arguments))
    assert calls


@pytest.mark.parametrize("family, whole", [("flux", False), ("qwen", True)])
def test_a_compiled_model_has_our_op_in_its_graphs(model, arguments, whole, served):
    expected = step(model, arguments)
    torch.compiler.reset()
    accelerate(model)
    (model.compile if whole else model.compile_repeated_blocks)(fullgraph=True, backend="aot_eager")
    assert_close(step(model, arguments), expected)
    served()


@pytest.mark.usefixtures("plain_inductor")
@torch.no_grad()
def test_inductor_writes_through_fused_projections(flux, device, calls):
    flux.fuse_qkv_projections()
    layer, (image, text) = attention(flux), torch.randn(2, 2, 3, 64, device=device).half()
    angles = flux.pos_embed(torch.randint(9, (6, 3), device=device))
    expected = torch.cat(layer(image, text, image_rotary_emb=angles))
    torch.compiler.reset()
    accelerate(flux)
    got = torch.compile(layer, fullgraph=True)(image, text, image_rotary_emb=angles)
    assert_close(torch.cat(got), expected)
    assert len(calls) == 4


@pytest.mark.skipif(not harness.ON_GPU, reason="needs a CUDA graph")
def test_a_cuda_graph_follows_its_positions(flux, device):
    arguments, ours = inputs(flux, device), accelerate(copy.deepcopy(flux))
    step(ours, arguments)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = step(ours, arguments)
    arguments["img_ids"].mul_(3)
    graph.replay()
    assert_close(got, step(flux, arguments))


def test_a_pipeline_is_served_with_its_controlnet(flux, device, calls):
    pipeline, request = support.pipeline(flux, device)

    def generate():
        return pipeline(**request, generator=torch.manual_seed(0), output_type="latent").images

    expected = generate()
    assert accelerate(pipeline) is pipeline
    assert_close(generate(), expected)
    assert restore(pipeline) is pipeline
    assert torch.equal(generate(), expected)
    assert len(calls) == 2 * 2 * LAUNCHES["flux"]


# Copies and tables


def test_the_layers_of_a_step_share_their_tables(model, arguments, calls):
    accelerate(model)
    for _ in range(2):
        step(model, arguments)
    assert len({id(call.cos_sin_cache) for _, call in calls}) == 2 * 2


@torch.no_grad()
def test_a_layer_that_is_called_alone_sees_its_angles_change(flux, device):
    layer, x = flux.single_transformer_blocks[0].attn, torch.randn(1, 6, 64, device=device).half()
    angles, others = (flux.pos_embed(torch.randint(9, (6, 3), device=device)) for _ in range(2))
    expected = layer(x, image_rotary_emb=others)
    with pytest.raises(AttributeError):  # a step that fails has ended too
        step(accelerate(flux), inputs(flux, device) | {"img_ids": None})
    layer(x, image_rotary_emb=angles)
    torch._foreach_copy_(angles, others)
    assert_close(layer(x, image_rotary_emb=angles), expected)


def test_fused_projections_are_rotated_where_they_lie(flux, device, calls):
    flux.fuse_qkv_projections()
    step(accelerate(flux), inputs(flux, device))
    assert {call.q.stride(0) for _, call in calls} == {3 * flux.inner_dim}


def test_a_hook_keeps_what_a_projection_gave_it(model, arguments, served):
    add_lora(model)
    model.disable_adapters()
    kept = []
    attention(model).to_k.base_layer.register_forward_hook(lambda *call: kept.append(call[-1]))
    assert_matches(model, arguments)
    assert torch.equal(*kept)
    served()


# What stays with diffusers


def drop_norm_weight(model):
    attention(model).norm_k.weight = None


OBSTACLES = {
    "runs in torch.float32": lambda model: model.float(),
    "offloaded one by one": offload_groups(offload_type="leaf_level"),
    "weights or states are offloaded": lambda model: hf_accelerate.cpu_offload(model, model.device),
    "wrapped, hooked": lambda m: attention(m).norm_q.register_forward_hook(lambda *c: -c[-1]),
    "lack a weight": drop_norm_weight,
}


@pytest.mark.parametrize("why", OBSTACLES)
def test_an_obstacle_leaves_a_right_result_and_one_warning(why, model, device, caplog):
    OBSTACLES[why](model)
    arguments = inputs(model, device)
    expected = step(model, arguments)
    assert_close(step(accelerate(model), arguments).half(), expected.half())
    assert [why in note for note in notes(caplog)] == [True]


def test_autocast_to_another_dtype(family, device, calls, caplog):
    model = transformer(family, device, torch.float32)
    with torch.autocast(device.type, torch.bfloat16):
        assert_matches(model, inputs(model, device))
    assert ["mixes dtypes" in note for note in notes(caplog)] == [True]
    assert not calls


def test_gradients_are_diffusers_own(model, arguments, calls, caplog):
    @sdpa_kernel(SDPBackend.MATH)  # a GPU's others add in any order
    def gradient():
        loss = model(**arguments).sample.float().square().sum()
        return torch.autograd.grad(loss, attention(model).norm_added_k.weight)[0]

    expected, _ = gradient(), accelerate(model)
    torch.testing.assert_close(gradient(), expected)
    assert expected.any()
    assert ["needs gradients" in note for note in notes(caplog)] == [True]
    assert not calls


@pytest.mark.parametrize("rows", [None, 1])
@torch.no_grad()
def test_no_angles_or_one_row_for_all(rows, flux, device, calls, caplog):
    layer, x = flux.single_transformer_blocks[0].attn, torch.randn(1, 6, 64, device=device).half()
    angles = rows and flux.pos_embed(torch.ones(rows, 3, device=device))
    expected, _ = layer(x, image_rotary_emb=angles), accelerate(flux)
    assert torch.equal(layer(x, image_rotary_emb=angles), expected)
    assert len(notes(caplog)) == 1
    assert not calls


def test_another_processor_is_left_alone(flux, device, calls, caplog):
    class FluxAttnProcessor(transformer_flux.FluxAttnProcessor):
        pass

    attention(flux).set_processor(own := FluxAttnProcessor())
    assert_matches(flux, inputs(flux, device))
    assert attention(flux).processor is own
    assert notes(caplog) == ["left to diffusers: layers whose processor is FluxAttnProcessor"]
    assert len(calls) == LAUNCHES["flux"] - 4


def test_processors_may_be_made_anew_as_an_ip_adapters_loader_does(flux, device):
    arguments = inputs(flux, device)
    expected = step(flux, arguments)
    processors = accelerate(flux).attn_processors
    flux.set_attn_processor({name: type(old)() for name, old in processors.items()})
    assert torch.equal(step(flux, arguments), expected)


# The switch


def test_restore_leaves_no_trace_and_keeps_the_attention_backend(model, arguments, calls):
    expected, names, kind = step(model, arguments), {*vars(model)}, type(attention(model).processor)
    attention(accelerate(accelerate(model))).processor._attention_backend = "native"
    restore(model)
    assert vars(attention(model).processor) == {"_attention_backend": "native"}
    assert {type(processor) for processor in model.attn_processors.values()} == {kind}
    assert {*vars(model)} == names
    assert not model._forward_hooks and not model._forward_pre_hooks
    assert torch.equal(step(model, arguments), expected)
    assert not calls


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_served_and_restored_by_itself(clone, model, arguments, served):
    twin = clone(accelerate(model))
    expected = step(restore(model), arguments)
    assert_close(step(twin, arguments), expected)
    assert torch.equal(step(restore(twin), arguments), expected)
    assert not twin._forward_hooks
    served()


def test_the_trial_leaves_no_trace(model, caplog):
    assert_trial_leaves_no_trace(accelerate, model)
    assert not notes(caplog)


def test_the_log_counts_the_layers(flux, caplog):
    with caplog.at_level(logging.INFO, "tilewright.diffusers"):
        accelerate(flux)
        accelerate(torch.nn.Linear(2, 2))
    nothing = "replaced nothing: Linear has no layer that we serve"
    assert caplog.messages == ["replaced 4 FluxAttnProcessor", nothing]


def test_bad_arguments(flux):
    for function in (accelerate, restore):
        with pytest.raises(TypeError, match=r"model must be .* or a pipeline, got str"):
            function("FLUX.1-dev")
    with pytest.raises(ValueError, match=r"backend must be .* got 'fast'"):
        accelerate(flux, backend="fast")


def test_the_step_benchmark_compares_like_with_like(capsys, calls):
    diffusers_step.main(["--heads=1", "--layers", "1", "1", "--size=64", "--text=4", "--rounds=2"])
    (error,) = re.findall(r"differ by (\S+)", capsys.readouterr().out)
    assert float(error) < 0.05
    assert len(calls) == 6 * (1 + 2)
