"""What `info` says of the installed engines."""

import logging
import os
import sys
from importlib.metadata import version

import pytest
import torch
import transformers

from tilewright._cli import engines
from tilewright.integrations._survey import survey, survey_plugin
from tilewright.integrations.transformers._models import LAYERS, MODEL_TYPES
from tools.serve_bench.oracles import import_without_fla

LOG = logging.getLogger("tilewright.survey_test")


@pytest.fixture(autouse=True)
def import_path(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))


def test_the_installed_libraries_are_served():
    verdicts = dict(engines.verdicts())
    packages = {name: name for name in ("transformers", "peft", "diffusers")} | {"fla": "fla-core"}
    for engine, package in packages.items():
        assert verdicts[engine].startswith(f"{version(package)}, served ")


def test_an_engine_that_cannot_be_imported(tmp_path, monkeypatch):
    (tmp_path / "peft.py").write_text("raise OSError('libcudart.so is missing')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(engines, "_ENGINES", ["peft"])
    assert dict(engines.verdicts())["peft"].endswith("not served: OSError: libcudart.so is missing")


@pytest.mark.parametrize(
    ("attempt", "verdict"),
    [
        (lambda: LOG.info("replaced it"), "served by a call"),
        (lambda: [LOG.warning("left %s", part) for part in "ab"], "not all served: left a; left b"),
        (lambda: {}["name"], "not served: KeyError: 'name'"),
    ],
)
def test_each_verdict(attempt, verdict, capsys):
    survey(attempt, LOG, "by a call")
    assert capsys.readouterr().out == f"verdict: {verdict}\n"


def test_a_quiet_log_hides_no_warning(capsys, caplog):
    caplog.set_level(logging.ERROR, LOG.name)  # as under VLLM_LOGGING_LEVEL=ERROR
    survey(lambda: LOG.warning("left it"), LOG, "by a call")
    assert capsys.readouterr().out == "verdict: not all served: left it\n"


def test_a_plug_in_needs_its_entry_point(capsys):
    survey_plugin(pytest.fail, LOG, "no.such.group", "VARIABLE")
    assert "not served: it finds a plug-in only once pip" in capsys.readouterr().out


def test_the_survey_of_transformers_meets_every_layer_that_we_serve():
    import_without_fla()  # later tests take these models for oracles
    configs = [
        transformers.AutoConfig.for_model(kind, **more) for kind, more in MODEL_TYPES.items()
    ]
    with torch.device("meta"):
        models = [transformers.AutoModel.from_config(config) for config in configs]
    assert {type(layer).__name__ for model in models for layer in model.modules()} >= LAYERS.keys()
