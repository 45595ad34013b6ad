"""Under a release that does not exist yet, logits stay right: from our kernels, or with a warning.

Each release is the installed one with a few edits to its source.
"""

import copy
import pickle

import pytest
import torch
import transformers
from transformers.models.qwen3_5 import modeling_qwen3_5 as modeling

from tests.integrations.support import random_states
from tests.integrations.transformers.support import (
    CHUNK,
    FAMILIES,
    RECURRENT,
    ROPE,
    TOLERANCE,
    assert_matches,
    counts,
    logits,
    notes,
    qwen,
    worst_token,
)
from tilewright.integrations.transformers import accelerate

pytest_plugins = ["tests.integrations.support"]
pytestmark = pytest.mark.usefixtures("interpreter_only_if_forced")

ATTENTION, DELTA_NET = modeling.Qwen3_5Attention, modeling.Qwen3_5GatedDeltaNet
DECODER, NORM = modeling.Qwen3_5DecoderLayer, modeling.Qwen3_5RMSNorm
THEIR_CHUNK, THEIR_RECURRENT = "torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"
EVERY_OP = {ROPE: 3, CHUNK: 1, RECURRENT: 2}
NO_DECORATORS = (r"^(@.*\n)*", "")  # so that no optional package runs in the place of an edit


def new_parameter(text):
    return r"(def .*?)\*\*kwargs", rf"\1{text}, **kwargs"


def new_keyword(function, text):
    return rf"({function}\(.*)\*\*kwargs", rf"\1{text}, **kwargs"


def renamed_cache(layer, call):
    return [
        (layer, "forward", NO_DECORATORS, (r"\b(cache|cache_params|past_key_values)\b", "memory")),
        (
            DECODER,
            "forward",
            (rf"({call}\(.*)\b(cache|cache_params|past_key_values)=", r"\1memory="),
        ),
    ]


def rule(name, *edits):
    return modeling, name, NO_DECORATORS, *edits


BEFORE_ROPE = r"cos, sin = position_embeddings"
RENAME_EPS = (r"self\.eps", "self.epsilon")
APPLY_GAIN = (r"initial_dtype = query.dtype", r"\g<0>; value = value * gain")

# The edits, the ops that then stay with transformers, and what the one warning must say.
RELEASES = {
    "attention_renames_its_cache": (renamed_cache(ATTENTION, "self_attn"), [ROPE], "given memory"),
    "delta_net_renames_its_cache": (renamed_cache(DELTA_NET, "linear_attn"), [], None),
    "attention_takes_a_gain": (
        [
            (
                ATTENTION,
                "forward",
                new_parameter("gain=None"),
                (BEFORE_ROPE, r"\g<0>\n    if gain: query_states = query_states * gain"),
            ),
            (DECODER, "forward", new_keyword("self_attn", "gain=3.0")),
        ],
        [ROPE],
        "given gain",
    ),
    "attention_finds_a_gain_in_its_kwargs": (
        [
            (
                ATTENTION,
                "forward",
                (BEFORE_ROPE, r"\g<0>\n    if 'gain' in kwargs: key_states *= kwargs.pop('gain')"),
            ),
            (DECODER, "forward", new_keyword("self_attn", "gain=3.0")),
        ],
        [ROPE],
        "given gain",
    ),
    "attention_has_an_unused_argument": (
        [(ATTENTION, "forward", new_parameter("gain=None"))],
        [],
        None,
    ),
    "attention_clips_before_the_rotation": (
        [(ATTENTION, "forward", (BEFORE_ROPE, r"\g<0>; key_states = key_states.clamp(-1, 1)"))],
        [ROPE],
        "no attribute 'clamp'",
    ),
    "attention_has_another_gate": ([(ATTENTION, "forward", ("sigmoid", "tanh"))], [], None),
    "attention_rotates_by_another_name": (
        [(ATTENTION, "forward", ("apply_rotary_pos_emb", "globals()['apply_rotary_pos_emb']"))],
        [ROPE],
        "does not use apply_rotary_pos_emb",
    ),
    "the_rotation_is_passed_an_option": (
        [(ATTENTION, "forward", (r"cos, sin\)", "cos[0], sin[0], unsqueeze_dim=0)"))],
        [ROPE],
        "given unsqueeze_dim",
    ),
    "the_rotation_turns_the_other_way": (
        [(modeling, "rotate_half", ("return ", "return -"))],
        [ROPE],
        "its output differs",
    ),
    "the_norm_doubles_its_epsilon": (
        [(NORM, "_norm", (r"self\.eps", "2 * self.eps"))],
        [ROPE],
        "its output differs",
    ),
    "the_norm_renames_its_epsilon": (
        [
            (NORM, "__init__", RENAME_EPS, (r"super\(\)", "super(Qwen3_5RMSNorm, self)")),
            (NORM, "_norm", RENAME_EPS),
        ],
        [ROPE],
        "no attribute 'eps'",
    ),
    "delta_net_has_another_beta": (
        [(DELTA_NET, "forward", (r"b\.sigmoid\(\)", "b.sigmoid() / 2"))],
        [],
        None,
    ),
    "the_rule_renames_its_state": (
        [rule(name, ("initial_state", "start")) for name in (THEIR_CHUNK, THEIR_RECURRENT)]
        + [(DELTA_NET, "forward", ("initial_state", "start"))],
        [CHUNK, RECURRENT],
        "start",
    ),
    "the_rule_takes_a_gain": (
        [
            rule(THEIR_CHUNK, new_parameter("gain=1.0"), APPLY_GAIN),
            (DELTA_NET, "forward", new_keyword(THEIR_CHUNK, "gain=-1.0")),
        ],
        [CHUNK],
        "given gain",
    ),
    "the_rule_has_an_unused_argument": (
        [rule(THEIR_CHUNK, new_parameter("gain=1.0"), APPLY_GAIN)],
        [],
        None,
    ),
    "only_an_optional_package_takes_a_gain": (
        [rule(THEIR_CHUNK), (DELTA_NET, "forward", new_keyword(THEIR_CHUNK, "gain=-1.0"))],
        [CHUNK],
        "given gain",
    ),
    "the_rule_normalises_by_default": (
        [rule(THEIR_CHUNK, ("l2norm_in_kernel(: bool)?=False", "l2norm_in_kernel=True"))],
        [CHUNK, RECURRENT],
        "by default differs",
    ),
    "decode_decays_twice": (
        [rule(THEIR_RECURRENT, ("initial_dtype = query.dtype", r"\g<0>; g = 2 * g"))],
        [CHUNK, RECURRENT],
        f"{THEIR_RECURRENT} differs",
    ),
    "the_l2_norm_has_another_epsilon": (
        [(modeling, "l2norm", (r"\+ eps", "+ 10 * eps"))],
        [CHUNK, RECURRENT],
        f"{THEIR_CHUNK} differs",
    ),
}


@pytest.mark.parametrize("release", RELEASES)
def test_a_future_release(device, release, rewrite, calls, caplog):
    edits, theirs, difference = RELEASES[release]
    for edit in edits:
        rewrite(*edit)
    layers = ["linear_attention", "full_attention"] * 2  # two of each, and still one warning
    assert_matches(qwen("qwen3_5", device, num_hidden_layers=4, layer_types=layers))
    assert counts(calls) == {op: 2 * count for op, count in EVERY_OP.items() if op not in theirs}
    assert [difference in note for note in notes(caplog)] == [True] * bool(theirs), notes(caplog)


def test_a_pickle_is_judged_by_the_release_that_loads_it(device, rewrite, calls, caplog):
    model = qwen("qwen3_5", device)
    saved = pickle.dumps(accelerate(copy.deepcopy(model)))
    rewrite(modeling, "rotate_half", ("return ", "return -"))
    got = logits(pickle.loads(saved))
    assert worst_token(got, logits(model)) < TOLERANCE[got.dtype]
    assert (ROPE in counts(calls), len(notes(caplog))) == (False, 1)


def test_the_number_of_a_release_does_not_count(device, monkeypatch, calls):
    model = qwen("qwen3_5", device)
    monkeypatch.setattr(transformers, "__version__", "9.0.0")
    assert_matches(model)
    assert counts(calls) == EVERY_OP


@pytest.mark.parametrize("family", FAMILIES)
def test_the_trial_passes_in_any_setting_and_leaves_no_trace(device, family, caplog):
    model = qwen(family, device, torch.bfloat16)
    for module in model.modules():
        module.register_forward_pre_hook(lambda *_: pytest.fail("the trial ran the model"))
    weights, config, states = (
        copy.deepcopy(model.state_dict()),
        model.config.to_dict(),
        random_states(),
    )
    with torch.device("meta"), torch.autocast("cpu"), torch.inference_mode():
        accelerate(model)
    assert not notes(caplog)
    assert random_states() == states
    assert model.config.to_dict() == config
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
