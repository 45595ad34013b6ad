"""The real vLLM on its CPU platform, with its Triton kernels interpreted. Import this before it.

PYTEST_DONT_REWRITE: it is imported before it is named as a plug-in.
"""

import logging
import os
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch

if find_spec("vllm") is None:
    pytest.skip("needs vLLM, which //tests:vllm_wheel provides", allow_module_level=True)

# vLLM reads these as it is imported. With no visible device it still loads its Triton kernels.
os.environ |= {
    "CUDA_VISIBLE_DEVICES": "",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_PLUGINS": "tilewright",
    "VLLM_TARGET_DEVICE": "cpu",
}

import transformers
from vllm import distributed, plugins
from vllm.config import VllmConfig, set_current_vllm_config

from tilewright.integrations import vllm as integration

pytest_plugins = ["tests.integrations.installation"]

DTYPE = torch.float16
QWEN = {
    "hidden_size": 64,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 64,
}


@pytest.fixture(scope="session")
def engine(tmp_path_factory):
    """vLLM's configuration for a small Qwen3-Next, and a process group of one."""
    folder = tmp_path_factory.mktemp("engine")
    config = VllmConfig()
    config.model_config = SimpleNamespace(
        hf_text_config=transformers.Qwen3NextConfig(**QWEN),
        dtype=DTYPE,
        head_dtype=DTYPE,
        is_moe=False,
    )
    with set_current_vllm_config(config), torch.no_grad():
        distributed.init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
        distributed.initialize_model_parallel()
        yield config
        distributed.destroy_model_parallel()
        distributed.destroy_distributed_environment()


@pytest.fixture
def load_plugins(installed, monkeypatch):
    """Runs vLLM's loader as a new process would, with these variables."""

    def load(**variables):
        monkeypatch.setattr(plugins, "plugins_loaded", False)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        plugins.load_general_plugins()

    monkeypatch.delenv("TILEWRIGHT_VLLM", raising=False)
    monkeypatch.syspath_prepend(installed)
    yield load
    integration.unregister()


@pytest.fixture
def plugin(load_plugins):
    load_plugins(TILEWRIGHT_VLLM="1")


@pytest.fixture
def log(caplog, monkeypatch):
    """Gives the plug-in's messages of a level. vLLM keeps its log from the root logger."""
    logger = logging.getLogger("vllm.tilewright")
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    monkeypatch.setattr(logger, "propagate", False)
    caplog.set_level(logging.INFO, logger.name)
    return lambda level: [
        r.getMessage() for r in caplog.records if r.levelname == level and r.name == logger.name
    ]


def load_model(*layers):
    load_lazily(layers)


def load_lazily(layers):
    """Draws the layers inside the call with which an executor has its worker load a model."""
    from vllm.config import get_current_vllm_config
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    wrapper = WorkerWrapperBase()
    wrapper.vllm_config, loaded = get_current_vllm_config(), torch.nn.ModuleList()
    wrapper.worker = SimpleNamespace(
        load_model=lambda: loaded.extend(layers), get_model=lambda: loaded
    )
    wrapper.load_model()
    return loaded
