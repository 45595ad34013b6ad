"""SGLang's own loader finds the plug-in, which then has its turn around each model's loading."""

from tests.integrations.sglang.wheel import support

# isort: split

import runpy

import torch
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.runtime_context import get_exec

import tilewright
from tilewright._runtime import modes
from tilewright.integrations import sglang as integration

pytest_plugins = ["tests.integrations.sglang.wheel.support"]


def test_is_inert_without_the_variable(load_plugins, log):
    before = dict(vars(ModelRunner))
    load_plugins()
    support.load_model(torch.nn.Identity())
    assert dict(vars(ModelRunner)) == before
    assert not log("INFO")


def test_logs_one_line_for_a_model(plugin, log):
    support.load_model(torch.nn.Identity())
    assert log("INFO") == [
        f"tilewright {tilewright.__version__} runs nothing in this model. "
        "Left to SGLang: all else, for which the plug-in has no kernels."
    ]
    assert not log("WARNING")


def test_info_says_that_it_is_served(load_plugins, capsys):
    runpy.run_module(integration.__name__)
    assert "verdict: served under TILEWRIGHT_SGLANG=1" in capsys.readouterr().out


def test_deterministic_inference_makes_our_ops_batch_invariant(plugin):
    with get_exec().deterministic.override(enable_deterministic_inference=True):
        support.load_model()
    assert modes.batch_invariant
    integration.unregister()
    assert not modes.batch_invariant
