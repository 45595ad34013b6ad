"""The step benchmark runs each family on our ops, and compares like with like."""

import re

import pytest
import transformers

from tests.integrations.support import PREFILL, ROPE, STEP, counts
from tests.integrations.transformers.support import notes
from tilewright.integrations.transformers import _indexer
from tools.bench import transformers_step
from tools.bench.transformers_models import FAMILIES

pytest_plugins = ["tests.integrations.support"]
pytestmark = pytest.mark.usefixtures("interpreter_only_if_forced")

INDEXER, DELTA_NET = {"indexer_topk", "quantize_fp8"}, {ROPE, PREFILL, STEP}
OPS = {
    "deepseek_v32": INDEXER,
    "glm_moe_dsa": INDEXER,
    "kimi_linear": {"chunk_kda", "recurrent_kda"},
    "qwen3_5_text": DELTA_NET,
    "qwen3_next": DELTA_NET,
}


@pytest.mark.parametrize(
    "family", [name for name in FAMILIES if name in transformers.CONFIG_MAPPING]
)
def test_a_family(family, capsys, calls, caplog, monkeypatch):
    monkeypatch.setattr(_indexer, "_LEAST_SCORES", 0)
    ops = OPS.get(family, {ROPE})
    small = ["--width=128", "--tokens=8", "--batch=2", "--context=4", "--repeats=1"]
    transformers_step.main(
        [*small, f"--families={family}", f"--layers={1 if ops is INDEXER else 4}"]
    )
    errors = re.findall(r"x  (\S+)$", capsys.readouterr().out, re.MULTILINE)
    assert [float(error) < 0.05 for error in errors] == [True, True]
    assert ROPE not in ops or all(map(float, errors))  # the other ops may change no bit
    assert set(counts(calls)) == ops
    assert not notes(caplog)
