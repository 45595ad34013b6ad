"""Releases of diffusers that are edited to differ: the results stay right, and the log says why."""

import pytest
import torch
from diffusers.models.transformers import transformer_flux as flux
from diffusers.models.transformers import transformer_qwenimage as qwen

from tests.integrations.diffusers.support import (
    LAUNCHES,
    assert_matches,
    inputs,
    notes,
    step,
    transformer,
)
from tilewright.integrations.diffusers import accelerate

pytest_plugins = ["tests.integrations.support"]
pytestmark = pytest.mark.usefixtures("interpreter_only_if_forced")

FLUX = (flux.FluxAttnProcessor, "__call__")
QWEN = (qwen.QwenDoubleStreamAttnProcessor2_0, "__call__")
ROTATE = "if image_rotary_emb is not None:"

DIFFERENCES = {
    "halves": ("flux", FLUX, ("sequence_dim=1", r"\g<0>, use_real_unbind_dim=-2"), "other options"),
    "scaled": ("flux", FLUX, (r"attn.norm_q\(query\)", r"2 * \g<0>"), "raised TypeError"),
    "summed": ("flux", FLUX, (r"attn.norm_k\(key\)", r"torch.neg(\g<0>)"), "raised TypeError"),
    "no_norm": ("qwen", QWEN, (r"attn.norm_k\(img_key\)", "img_key"), "have no norm"),
    "reused": ("qwen", QWEN, (r"attn.to_v\(hidden_states\)", "img_key"), "differs from ours"),
    "backwards": (
        "qwen",
        (qwen, "apply_rotary_emb_qwen"),
        (r"freqs_cis.unsqueeze\(1\)", r"\g<0>.conj()"),
        "differs from ours",
    ),
    "centred": (
        "qwen",
        (qwen.RMSNorm, "forward"),
        (r"\* self.weight", "* (1 + self.weight)"),
        "differs from ours",
    ),
}


@pytest.mark.parametrize("name", DIFFERENCES)
def test_a_release_that_computes_differently(name, rewrite, device, calls, caplog):
    family, function, edit, why = DIFFERENCES[name]
    rewrite(*function, edit)
    model = transformer(family, device)
    assert_matches(model, inputs(model, device))
    assert [why in note for note in notes(caplog)] == [True]
    assert not calls


def test_a_change_elsewhere_takes_effect(rewrite, device, calls):
    rewrite(*FLUX, ("attn_mask=attention_mask", r"\g<0>, scale=0.05"))
    model = transformer("flux", device)
    assert_matches(model, inputs(model, device))
    assert len(calls) == LAUNCHES["flux"]


def test_a_new_argument_is_never_ignored(rewrite, device, calls, caplog):
    use = "if gain:\n        query = gain * query\n    "
    rewrite(*FLUX, (r"\) -> ", ", gain=None) -> "), (ROTATE, use + ROTATE))
    model = transformer("flux", device)
    assert_matches(model, inputs(model, device) | {"joint_attention_kwargs": {"gain": -2}})
    assert ["it is given gain" in note for note in notes(caplog)] == [True]
    assert not calls
    assert_matches(model, inputs(model, device))
    assert len(calls) == LAUNCHES["flux"]


def test_a_class_that_is_patched_later_is_obeyed(rewrite, device, caplog):
    model = transformer("flux", device)
    ours, arguments = accelerate(transformer("flux", device)), inputs(model, device)
    ours.load_state_dict(model.state_dict())
    rewrite(*FLUX, (ROTATE, "if False:"))
    assert torch.equal(step(ours, arguments), step(model, arguments))
    assert ["another __call__" in note for note in notes(caplog)] == [True]
