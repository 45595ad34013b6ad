"""The LoRA suites again, with small batches sent to the CUDA kernels of large ones."""

import pytest

from tests.lora.chain_test import *  # noqa: F403
from tests.lora.oracle_test import *  # noqa: F403
from tests.lora.range_test import *  # noqa: F403
from tests.lora.support import treat_every_batch_as_prefill

pytestmark = [pytest.mark.gpu, pytest.mark.backends("cuda")]


@pytest.fixture(autouse=True)
def _every_batch_is_prefill(monkeypatch):
    treat_every_batch_as_prefill(monkeypatch)
