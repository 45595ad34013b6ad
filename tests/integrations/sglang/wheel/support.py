"""The real SGLang on a CPU, with its Triton kernels interpreted. Import this before it.

PYTEST_DONT_REWRITE: it is imported before it is named as a plug-in.
"""

import logging
import os
from contextlib import nullcontext
from importlib.util import find_spec

import pytest
import torch

if find_spec("sglang") is None:
    pytest.skip("needs SGLang, which //tests:sglang_wheel provides", allow_module_level=True)

# SGLang reads these as it is imported. With no device, it needs none of its compiled kernels.
os.environ |= {
    "CUDA_VISIBLE_DEVICES": "",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
}

from sglang.srt import plugins, runtime_context
from sglang.srt.distributed import parallel_state
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.server_args import ServerArgs

from tilewright.integrations import sglang as integration

pytest_plugins = ["tests.integrations.installation"]


@pytest.fixture(scope="session")
def engine(tmp_path_factory):
    """SGLang's default flags, and a process group of one. A bag's `override` changes a flag."""
    store = tmp_path_factory.mktemp("engine") / "store"
    flags = ServerArgs(model_path="dummy", device="cpu")
    runtime_context.publish(flags, role="test", ranks=runtime_context.SpawnRanks(world_rank=0))
    parallel_state.init_distributed_environment(1, 0, f"file://{store}", 0, "gloo")
    parallel_state.initialize_model_parallel(backend="gloo")
    with torch.no_grad():
        yield
    parallel_state.destroy_model_parallel()
    parallel_state.destroy_distributed_environment()


@pytest.fixture
def load_plugins(engine, installed, monkeypatch):
    """Runs SGLang's loader as a new process would, with these variables."""

    def load(**variables):
        monkeypatch.setattr(plugins, "_plugins_loaded", False)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        plugins.load_plugins()

    monkeypatch.setattr(ModelRunner, "initialize", _initialize)
    monkeypatch.delenv("TILEWRIGHT_SGLANG", raising=False)
    monkeypatch.syspath_prepend(installed)
    yield load
    integration.unregister()


@pytest.fixture
def plugin(load_plugins):
    load_plugins(TILEWRIGHT_SGLANG="1")


@pytest.fixture
def log(caplog):
    """Gives the plug-in's messages of a level."""
    name = "sglang.tilewright"
    caplog.set_level(logging.INFO, name)
    return lambda level: [
        r.getMessage() for r in caplog.records if r.levelname == level and r.name == name
    ]


def load_model(*layers):
    return load_lazily(lambda: torch.nn.ModuleList(layers))


def load_lazily(build):
    """Calls `build` where a runner builds its model. It needs the fixture `load_plugins`."""
    runner = object.__new__(ModelRunner)
    runner.device, runner.model_context, runner.build = "cpu", nullcontext, build
    with torch.enable_grad():  # as in a server
        runner.initialize()
    return runner.model


def _initialize(runner):
    runner.model = runner.build()
