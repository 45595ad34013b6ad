"""The LoRA suites again, with small batches sent to the CUDA kernels of large ones."""

import pytest

from tests.lora_chain_test import *  # noqa: F403
from tests.lora_range_test import *  # noqa: F403
from tests.lora_support import forget_signatures
from tests.lora_test import *  # noqa: F403
from tilewright.lora import _config

pytestmark = [pytest.mark.gpu, pytest.mark.backends("cuda")]


@pytest.fixture(autouse=True)
def _every_batch_is_prefill(monkeypatch):
    monkeypatch.setattr(_config, "density_gate", lambda *_: _config.ALWAYS_DENSE)
    forget_signatures(monkeypatch)
