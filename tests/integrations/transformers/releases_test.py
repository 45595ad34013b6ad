"""Under a release that does not exist yet, logits stay right: from our kernels, or with a warning.

Each release is the installed one with a few edits to its source.
"""

import copy
import pickle

import pytest
import torch
import transformers
from transformers.models.qwen3_5 import modeling_qwen3_5 as modeling

from tests.integrations.support import PREFILL, ROPE, STEP, assert_trial_leaves_no_trace, counts
from tests.integrations.transformers import support
from tests.integrations.transformers.support import assert_matches, logits, notes, qwen
from tilewright.integrations.transformers import accelerate

pytest_plugins = ["tests.integrations.support"]
pytestmark = pytest.mark.usefixtures("interpreter_only_if_forced")

ATTENTION, DELTA_NET = modeling.Qwen3_5Attention, modeling.Qwen3_5GatedDeltaNet
DECODER, NORM = modeling.Qwen3_5DecoderLayer, modeling.Qwen3_5RMSNorm
GATED_NORM = modeling.Qwen3_5RMSNormGated
THEIR_CHUNK, THEIR_RECURRENT = "torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"
EVERY_OP = {ROPE: 3, PREFILL: 1, STEP: 2}
NO_DECORATORS = (r"^(@.*\n)*", "")  # so that no optional package runs in the place of an edit


def new_parameter(text):
    return r"(def .*?)\*\*kwargs", rf"\1{text}, **kwargs"


def new_keyword(function, text):
    return rf"({function}\(.*)\*\*kwargs", rf"\1{text}, **kwargs"


def forward(layer, *edits):
    return layer, "forward", *edits


def rule(name, *edits):
    return modeling, name, NO_DECORATORS, *edits


def before_rope(code):
    return "cos, sin = position_embeddings", rf"\g<0>\n    {code}"


def renamed_cache(layer, call):
    cache = r"\b(cache|cache_params|past_key_values)\b"
    caller = forward(DECODER, (rf"({call}\(.*){cache}=", r"\1memory="))
    return [forward(layer, NO_DECORATORS, (cache, "memory")), caller]


RENAME_EPS = (r"self\.eps", "self.epsilon")
APPLY_GAIN = (r"initial_dtype = query.dtype", r"\g<0>; value = value * gain")
SCALE_QUERIES = before_rope("if gain: query_states = query_states * gain")
SCALE_KEYS = before_rope("if 'gain' in kwargs: key_states *= kwargs.pop('gain')")
GAIN_FOR_ATTENTION = forward(DECODER, new_keyword("self_attn", "gain=3.0"))
GAIN_FOR_RULE = forward(DELTA_NET, new_keyword(THEIR_CHUNK, "gain=-1.0"))
GAIN_FOR_DELTA_NET = forward(DECODER, new_keyword("linear_attn", "gain=0.5"))
SCALE_BETA = (r"b\.sigmoid\(\)", r"\g<0> * (gain or 1)")
NEW_ENTRY = "layers[self.layer_idx].last_gate = g"
RULE_WITH_GAIN = rule(THEIR_CHUNK, new_parameter("gain=1.0"), APPLY_GAIN)

# Edits under which every op is still ours.
HARMLESS = {
    "delta_net_renames_its_cache": renamed_cache(DELTA_NET, "linear_attn"),
    "attention_has_an_unused_argument": [forward(ATTENTION, new_parameter("gain=None"))],
    "attention_has_another_gate": [forward(ATTENTION, ("sigmoid", "tanh"))],
    "delta_net_has_an_unused_argument": [forward(DELTA_NET, new_parameter("gain=None"))],
    "the_rule_has_an_unused_argument": [RULE_WITH_GAIN],
}
# Edits that leave some ops to transformers, and what the one warning must say.
WITHOUT_ROPE = {
    "attention_renames_its_cache": (renamed_cache(ATTENTION, "self_attn"), "given memory"),
    "attention_takes_a_gain": (
        [forward(ATTENTION, new_parameter("gain=None"), SCALE_QUERIES), GAIN_FOR_ATTENTION],
        "given gain",
    ),
    "attention_finds_a_gain_in_its_kwargs": (
        [forward(ATTENTION, SCALE_KEYS), GAIN_FOR_ATTENTION],
        "given gain",
    ),
    "attention_clips_before_the_rotation": (
        [forward(ATTENTION, before_rope("key_states = key_states.clamp(-1, 1)"))],
        "no attribute 'clamp'",
    ),
    "attention_rotates_by_another_name": (
        [forward(ATTENTION, ("apply_rotary_pos_emb", "globals()['apply_rotary_pos_emb']"))],
        "does not use apply_rotary_pos_emb",
    ),
    "the_rotation_is_passed_an_option": (
        [forward(ATTENTION, (r"cos, sin\)", "cos[0], sin[0], unsqueeze_dim=0)"))],
        "given unsqueeze_dim",
    ),
    "the_rotation_turns_the_other_way": (
        [(modeling, "rotate_half", ("return ", "return -"))],
        "its output differs",
    ),
    "the_norm_doubles_its_epsilon": (
        [(NORM, "_norm", (r"self\.eps", "2 * self.eps"))],
        "its output differs",
    ),
    "the_norm_renames_its_epsilon": (
        [
            (NORM, "__init__", RENAME_EPS, (r"super\(\)", "super(Qwen3_5RMSNorm, self)")),
            (NORM, "_norm", RENAME_EPS),
        ],
        "no attribute 'eps'",
    ),
}
WITHOUT_THE_DELTA_NET = {
    "the_rule_takes_a_gain": ([RULE_WITH_GAIN, GAIN_FOR_RULE], "given gain"),
    "only_an_optional_package_takes_a_gain": ([rule(THEIR_CHUNK), GAIN_FOR_RULE], "given gain"),
    "delta_net_takes_a_gain": (
        [forward(DELTA_NET, new_parameter("gain=None"), SCALE_BETA), GAIN_FOR_DELTA_NET],
        "given gain",
    ),
    "the_rule_finds_a_gain_in_the_kwargs": ([RULE_WITH_GAIN, GAIN_FOR_DELTA_NET], "given gain"),
    "delta_net_has_another_beta": (
        [forward(DELTA_NET, (r"b\.sigmoid\(\)", "b.sigmoid() / 2"))],
        "with no cache differs",
    ),
    "delta_net_ignores_its_mask": (
        [forward(DELTA_NET, (r"(padding_states\(hidden_states, )attention_mask", r"\1None"))],
        "its prefill differs",
    ),
    "delta_net_caches_something_new": (
        [forward(DELTA_NET, (r"( +)(\w+)\.update_recurrent_state.*", rf"\g<0>; \2.{NEW_ENTRY}"))],
        "its cache's",
    ),
    "the_gated_norm_doubles_its_epsilon": (
        [(GATED_NORM, "forward", (r"\+ self", "+ 2 * self"))],
        "with no cache differs",
    ),
    "the_rule_renames_its_state": (
        [rule(name, ("initial_state", "start")) for name in (THEIR_CHUNK, THEIR_RECURRENT)]
        + [forward(DELTA_NET, ("initial_state", "start"))],
        "start",
    ),
    "decode_decays_twice": (
        [rule(THEIR_RECURRENT, ("initial_dtype = query.dtype", r"\g<0>; g = 2 * g"))],
        "its cached step differs",
    ),
    "the_l2_norm_has_another_epsilon": (
        [(modeling, "l2norm", (r"\+ eps", "+ 10 * eps"))],
        "with no cache differs",
    ),
}
RELEASES = {name: (edits, None, []) for name, edits in HARMLESS.items()}
RELEASES |= {name: (*row, [ROPE]) for name, row in WITHOUT_ROPE.items()}
RELEASES |= {name: (*row, [PREFILL, STEP]) for name, row in WITHOUT_THE_DELTA_NET.items()}


@pytest.mark.parametrize("release", RELEASES)
def test_a_future_release(device, release, rewrite, calls, caplog):
    edits, difference, theirs = RELEASES[release]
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
    support.assert_close(logits(pickle.loads(saved)), logits(model))
    assert (ROPE in counts(calls), len(notes(caplog))) == (False, 1)


def test_the_number_of_a_release_does_not_count(device, monkeypatch, calls):
    model = qwen("qwen3_5", device)
    monkeypatch.setattr(transformers, "__version__", "9.0.0")
    assert_matches(model)
    assert counts(calls) == EVERY_OP


@pytest.mark.parametrize("family", support.FAMILIES)
def test_the_trial_passes_in_any_setting_and_leaves_no_trace(device, family, caplog):
    model = qwen(family, device, torch.bfloat16)
    config = model.config.to_dict()
    assert_trial_leaves_no_trace(accelerate, model)
    assert not notes(caplog)
    assert model.config.to_dict() == config
