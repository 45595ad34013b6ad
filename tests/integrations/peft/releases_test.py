"""Under a PEFT that does not exist yet, logits stay right: from our kernels, or with a warning.

Each release is the installed one with a few edits to its source.
"""

import peft
import pytest
import torch
from peft.tuners.lora import Embedding, Linear, LoraLayer, LoraModel

from tests.integrations.peft.support import adapt, assert_matches, llama
from tests.integrations.support import assert_trial_leaves_no_trace
from tilewright.integrations.peft import accelerate

pytest_plugins = ["tests.integrations.support"]
pytestmark = [
    pytest.mark.filterwarnings("ignore:The following .*_pattern keys did not match"),
    pytest.mark.usefixtures("interpreter_only_if_forced"),
]

MIXED, HOOKS = "_mixed_batch_forward", "_enable_peft_forward_hooks"
SCALING = r"scaling = self\.scaling\[active_adapter\]"
READ_NAMES = r"adapter_names = kwargs.pop\('adapter_names', None\)"


def scaled_by(factor, *edits):
    return LoraLayer, MIXED, *edits, (SCALING, rf"\g<0> * {factor}")


def passes_gain(gain):
    return Linear, "forward", ("adapter_names=adapter_names", rf"\g<0>, gain={gain}")


# The edits, and what the one warning must say if PEFT then keeps the batch.
RELEASES = {
    "renames_an_argument": (
        [
            (LoraLayer, MIXED, ("adapter_names", "names")),
            (Linear, "forward", ("adapter_names=adapter_names", "names=adapter_names")),
        ],
        f"{MIXED} takes (self, x, args, names, kwargs)",
    ),
    "takes_a_gain": (
        [scaled_by("gain", ("adapter_names:", r"gain=1, \g<0>")), passes_gain("2")],
        "gain",
    ),
    "finds_a_gain_in_its_kwargs": (
        [
            scaled_by("gain", ("variant_kwargs = ", r"gain = kwargs.pop('gain') or 1; \g<0>")),
            passes_gain("2 if x.shape[-1] > 8 else None"),
        ],
        "given gain",
    ),
    "heeds_another_argument_of_the_model": (
        [(LoraModel, HOOKS, (READ_NAMES, r"\g<0>[:: -1 if kwargs.get('logits_to_keep') else 1]"))],
        "calls with logits_to_keep",
    ),
    "heeds_another_attribute_of_a_layer": (
        [scaled_by("(2 if self.in_features > 8 else 1)")],
        "reads in_features",
    ),
    "has_other_arithmetic": ([scaled_by("1.1")], "differs from ours"),
    "orders_beams_differently": (
        [(LoraModel, HOOKS, (r"\[n for n in adapter_names .*", "adapter_names * num_beams"))],
        "differs from ours",
    ),
    "goes_round_our_patch": (
        [(Linear, "forward", (rf"self\.{MIXED}\(", f"LoraLayer.{MIXED}(self, "))],
        f"does not reach {MIXED}",
    ),
    "is_only_refactored": ([(LoraLayer, MIXED, ("sub_batch", "rows"))], None),
}


def assert_right(device, difference, calls, caplog):
    model = accelerate(adapt(llama(device, torch.float32)))
    for _ in range(2):
        assert_matches(model, logits_to_keep=3)
    notes = [message for message in caplog.messages if "left to PEFT" in message]
    assert [difference in note for note in notes] == [True] * bool(difference), notes
    assert bool(calls) == (difference is None)


@pytest.mark.parametrize("release", RELEASES)
def test_a_future_release(device, release, rewrite, calls, caplog):
    edits, difference = RELEASES[release]
    for edit in edits:
        rewrite(*edit)
    assert_right(device, difference, calls, caplog)


def test_a_release_that_lacks_a_name(device, rewrite, monkeypatch, calls, caplog):
    for owner, name in ((LoraLayer, MIXED), (Linear, "forward"), (Embedding, "forward")):
        rewrite(owner, name, ("VARIANT_KWARG_KEYS", "['alora_offsets']"))
    monkeypatch.delattr("peft.tuners.lora.layer.VARIANT_KWARG_KEYS")
    assert_right(device, "no attribute 'VARIANT_KWARG_KEYS'", calls, caplog)


def test_the_number_of_a_release_does_not_count(device, monkeypatch, calls, caplog):
    monkeypatch.setattr(peft, "__version__", "9.0.0")
    assert_right(device, None, calls, caplog)


def test_the_trial_passes_in_any_setting_and_leaves_no_trace(device, caplog):
    assert_trial_leaves_no_trace(accelerate, adapt(llama(device, torch.bfloat16)))
    assert "left to PEFT" not in caplog.text
