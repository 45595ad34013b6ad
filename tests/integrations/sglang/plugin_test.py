"""The plug-in's frame, around stand-ins. //tests:sglang_wheel has its parts, in the real SGLang."""

import ast
import logging
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest

import tilewright
from tilewright.integrations import sglang as integration
from tilewright.integrations.sglang import _plugin

LOGGER = "sglang.tilewright"


@pytest.fixture(autouse=True)
def switched_on(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_SGLANG", "1")
    yield
    integration.unregister()


@pytest.fixture
def engine(monkeypatch):
    """An SGLang that notes what happens, and a plug-in with the one part `engine.part`."""
    events, flags = [], SimpleNamespace(enable_deterministic_inference=False)

    class ModelRunner:
        device, model, model_context = "cuda", "the model", nullcontext

        def initialize(self):
            events.append("load")

    def adopt(model, patches):
        events.append(f"adopt {model}")
        yield from [("a thing", None), ("a thing", None), ("a thing", "it is odd")]

    part = SimpleNamespace(install=lambda patches: events.append("install"), adopt=adopt)
    platform = SimpleNamespace(is_cuda=lambda: True)
    modules = {
        "sglang.srt.model_executor.model_runner": SimpleNamespace(ModelRunner=ModelRunner),
        "sglang.srt.platforms": SimpleNamespace(current_platform=platform),
        "sglang.srt.runtime_context": SimpleNamespace(
            get_exec=lambda: SimpleNamespace(deterministic=flags)
        ),
        f"{integration.__name__}._thing": part,
    }
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(_plugin, "_BEFORE_LOADING", {"things": "_thing:install"})
    monkeypatch.setattr(_plugin, "_AFTER_LOADING", {"things": "_thing:adopt"})
    return SimpleNamespace(
        load=lambda: ModelRunner().initialize(), events=events, part=part, platform=platform
    )


@pytest.mark.parametrize("value", ["", "0", "off"])
def test_is_inert_unless_switched_on(engine, value, monkeypatch, caplog):
    monkeypatch.setenv("TILEWRIGHT_SGLANG", value)
    integration.register()
    engine.load()
    assert (engine.events, caplog.messages) == (["load"], [])


def test_a_part_is_installed_once_and_adopts_each_model(engine):
    for _ in range(2):
        integration.register()
        engine.load()
    assert engine.events == ["install", *["load", "adopt the model"] * 2]


def test_the_summary_shows_where_sglang_logs_only_errors(engine, caplog):
    caplog.set_level(logging.ERROR)
    caplog.handler.setLevel(logging.NOTSET)
    integration.register()
    engine.load()
    assert caplog.messages == [
        f"tilewright {tilewright.__version__} runs a thing in 2 layers. Left to SGLang: "
        "a thing in 1 layer (it is odd); all else, for which the plug-in has no kernels."
    ]


def test_unregister_undoes_it(engine):
    integration.register()
    engine.load()
    integration.unregister()
    engine.events.clear()
    engine.load()
    assert engine.events == ["load"]
    assert logging.getLogger(LOGGER).level == logging.NOTSET


def test_a_part_that_fails_is_named_once_and_the_model_loads(engine, caplog):
    engine.part.install = engine.part.adopt = lambda *_: {}["renamed"]
    integration.register()
    engine.load()
    assert engine.events == ["load"]
    warning, summary = caplog.messages
    assert warning == "tilewright leaves things to SGLang: KeyError: 'renamed'"
    assert "runs nothing in this model" in summary


def test_another_platform_is_left_alone(engine, caplog):
    engine.platform.is_cuda = lambda: False
    integration.register()
    engine.load()
    assert engine.events == ["load"]
    assert caplog.messages == [
        "tilewright leaves everything to SGLang: its platform is SimpleNamespace"
    ]


def test_a_release_without_the_runner_gets_one_warning(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "sglang.srt.model_executor.model_runner", None)
    integration.register()
    (warning,) = caplog.messages
    assert warning.startswith("tilewright leaves everything to SGLang: ModuleNotFoundError")


def test_the_tables_name_functions_that_exist():
    for entry in [*_plugin._BEFORE_LOADING.values(), *_plugin._AFTER_LOADING.values()]:
        module, function = entry.split(":")
        path = Path(_plugin.__file__).parent.joinpath(*module.split(".")).with_suffix(".py")
        assert function in {getattr(node, "name", "") for node in ast.parse(path.read_text()).body}
