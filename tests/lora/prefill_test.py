"""The LoRA suites again, with small batches sent to the CUDA kernels of large ones."""

import pytest

from tests.lora.chain_test import *  # noqa: F403
from tests.lora.oracle_test import *  # noqa: F403
from tests.lora.range_test import *  # noqa: F403
from tests.lora.support import forget_signatures
from tilewright.ops.lora.cuda import config

pytestmark = [pytest.mark.gpu, pytest.mark.backends("cuda")]


@pytest.fixture(autouse=True)
def _every_batch_is_prefill(monkeypatch):
    monkeypatch.setattr(config, "density_gate", lambda *_: config.ALWAYS_DENSE)
    forget_signatures(monkeypatch)
