"""Qwen3-VL, Gemma 3 and GLM-4.5 give transformers' own logits on `qknorm_rope`."""

import copy
import logging
import pickle
from functools import partial

import pytest
import torch
import transformers

from tests.integrations.support import ROPE, assert_trial_leaves_no_trace, counts
from tests.integrations.transformers import support
from tests.integrations.transformers.support import assert_matches, logits, notes, tokens
from tilewright._runtime.backend import in_vectors
from tilewright.integrations.transformers import _models, accelerate, restore
from tilewright.integrations.transformers._attention import Attention, Style

pytest_plugins = ["tests.integrations.support"]
pytestmark = pytest.mark.usefixtures("interpreter_only_if_forced")

IMAGE, MROPE = 0, {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 5, 5]}
TOWER = {"hidden_size": 32, "intermediate_size": 32, "patch_size": 2}
QWEN_TOWER = TOWER | {"depth": 1, "num_heads": 2, "deepstack_visual_indexes": [0]}
QWEN_TOWER |= {"out_hidden_size": 64, "num_position_embeddings": 16}
GEMMA_TOWER = TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8}
GEMMA = {
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 6,
    "query_pre_attn_scalar": 48,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 10.0},
        "full_attention": {"rope_type": "linear", "rope_theta": 1000.0, "factor": 8.0},
    },
}
GLM = {"use_qk_norm": True, "attention_bias": True, "rope_parameters": support.PARTIAL_ROPE}
GLM |= {"n_routed_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


def seeing(kind, tower, **options):
    """Makes the config of a model with a vision tower from the options of its text model."""
    return lambda **text: kind(text_config=text, vision_config=dict(tower), **options)


FAMILIES = {
    "gemma3": (transformers.Gemma3TextConfig, GEMMA),
    "gemma3_vl": (
        seeing(transformers.Gemma3Config, GEMMA_TOWER, image_token_id=IMAGE, mm_tokens_per_image=4),
        GEMMA,
    ),
    "glm4_moe": (transformers.Glm4MoeConfig, GLM),
    "qwen3_vl": (
        seeing(transformers.Qwen3VLConfig, QWEN_TOWER, image_token_id=IMAGE),
        {"rope_parameters": MROPE},
    ),
    "qwen3_vl_moe": (
        seeing(transformers.Qwen3VLMoeConfig, QWEN_TOWER, image_token_id=IMAGE),
        {"rope_parameters": MROPE} | support.EXPERTS,
    ),
}
every_family = pytest.mark.parametrize("family", FAMILIES)


def build(family, device, dtype=torch.float16, **options):
    kind, own = FAMILIES[family]
    return support.build(kind(**copy.deepcopy(support.COMMON | own | options)), device, dtype)


@every_family
@pytest.mark.parametrize("padding", [(0, 0), (0, 11, 5)], ids=["dense", "left_padded"])
def test_prefill_and_cached_steps(device, family, padding, calls, caplog):
    assert_matches(build(family, device), lambda model: logits(model, [13, 3] + [1] * 8, padding))
    assert counts(calls) == {ROPE: 20}
    assert all(in_vectors([call.q, call.k, call.cos_sin_cache], 8) for _, call in calls)
    assert not notes(caplog)


def with_images(model):
    """Two prompts with an image each, at different places. The second is padded on the left."""
    ids, mask = tokens(model, 2, 14), torch.ones(2, 14, dtype=torch.long, device=model.device)
    mask[1, :3], ids[1, :3] = 0, 1
    noise = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    if model.config.model_type == "gemma3":
        ids[0, 2:6] = ids[1, 7:11] = IMAGE
        images = {"pixel_values": noise(2, 3, 8, 8), "token_type_ids": (ids == IMAGE).long()}
    else:
        ids[0, 2:8] = ids[1, 6:10] = IMAGE
        images = {
            "pixel_values": noise(4 * 6 + 8 * 2, 3 * 2 * 2 * 2),
            "image_grid_thw": torch.tensor([[1, 4, 6], [1, 8, 2]]),
            "mm_token_type_ids": (ids == IMAGE).int(),
        }
    images["pixel_values"] = images["pixel_values"].to(model.dtype)
    images = {name: tensor.to(model.device) for name, tensor in images.items()}
    return images | {"input_ids": ids, "attention_mask": mask}


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_vl_moe", "gemma3_vl"])
@torch.no_grad()
def test_a_padded_batch_of_images_and_the_steps_after_it(device, family, calls):
    model = build(family, device)
    if family == "gemma3_vl":  # it starts as zeros, which would blind the model
        model.model.multi_modal_projector.mm_input_projection_weight.normal_(std=0.2)
    inputs, continuation = with_images(model), tokens(model, 2, 4).tolist()

    def run(model):
        steps = model.generate(
            **inputs,
            max_new_tokens=4,
            prefix_allowed_tokens_fn=lambda row, ids: [continuation[row][len(ids) - 14]],
            output_logits=True,
            return_dict_in_generate=True,
        )
        prefill = model(**inputs).logits[inputs["attention_mask"].bool()]
        return torch.cat([prefill, *steps.logits]).half()

    assert_matches(model, run)
    assert counts(calls) == {ROPE: 10}
    seen = run(model)
    inputs["pixel_values"].neg_()
    assert support.worst_token(run(model), seen) > 0.2


@pytest.mark.parametrize(
    ("family", "head_dim"), [("gemma3", 256), ("glm4_moe", 128), ("qwen3_vl", 128)]
)
def test_every_back_end_serves_real_head_sizes(device, family, head_dim, backend, calls):
    model = build(family, device, head_dim=head_dim)
    assert_matches(model, lambda model: logits(model, (5, 1), (0, 2)), backend)
    assert counts(calls) == {ROPE: 4}


@every_family
def test_bf16_is_as_accurate_as_transformers(device, family):
    model, batch = build(family, device, torch.bfloat16), ([20, 1, 1, 1], (0, 13))
    truth = logits(copy.deepcopy(model).float(), *batch)
    theirs = support.worst_token(logits(model, *batch), truth)
    assert support.worst_token(logits(accelerate(model), *batch), truth) < 2 * theirs < 0.5


def test_a_compiled_gemma_has_our_op_in_one_graph(device, calls):
    model = build("gemma3", device)
    expected = logits(model, [9])
    torch.compiler.reset()
    accelerate(model).compile(fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        got = model(tokens(model, 2, 9), use_cache=False).logits
    support.assert_close(got.flatten(0, 1), expected)
    assert counts(calls) == {ROPE: 2}


def test_a_hook_on_gemmas_norm_sees_the_heads_first(device, calls, caplog):
    model, shapes = build("gemma3", device), set()
    support.attention(model).q_norm.register_forward_hook(lambda _, __, q: shapes.add(q.shape))
    assert_matches(model, lambda model: logits(model, [9]))
    assert (shapes, counts(calls), len(notes(caplog))) == ({(2, 4, 9, 32)}, {ROPE: 1}, 1)


def test_glm_without_its_norms_stays_with_transformers(device, calls, caplog):
    """As GLM-4.5-Air is, even beside a model of the same class that has them."""
    full, air = (build("glm4_moe", device, use_qk_norm=norms) for norms in (True, False))
    expected = logits(air)
    with caplog.at_level(logging.INFO, "tilewright"):
        accelerate(torch.nn.ModuleList([full, air]))
    assert torch.equal(logits(air), expected)
    assert not calls
    assert caplog.messages == [
        "left to transformers: Glm4MoeAttention, as it has no q_norm and k_norm",
        "replaced the forward of 2 Glm4MoeAttention",
    ]


def test_a_wrong_line_in_the_table_fails_its_trial(device, monkeypatch, calls, caplog):
    plain_norms = Style(_models.ZERO_CENTERED._replace(weight_offset=0.0), rope_by_layer_type=True)
    monkeypatch.setitem(_models.LAYERS, "Gemma3Attention", partial(Attention, plain_norms))
    assert_matches(build("gemma3", device))
    assert not calls
    assert ["its output differs" in note for note in notes(caplog)] == [True]


@every_family
def test_a_pickle_is_served_and_can_be_restored(device, family, calls):
    model = build(family, device)
    expected, twin = logits(model), pickle.loads(pickle.dumps(accelerate(model)))
    support.assert_close(logits(twin), expected)
    assert torch.equal(logits(restore(twin)), expected)
    assert counts(calls) == {ROPE: 6}


@every_family
def test_the_trial_passes_in_any_setting_and_leaves_no_trace(device, family, caplog):
    model = build(family, device, torch.bfloat16)
    config = model.config.to_dict()
    assert_trial_leaves_no_trace(accelerate, model)
    assert not notes(caplog)
    assert model.config.to_dict() == config
