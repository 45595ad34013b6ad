"""Every Python example in the README and the manual runs.

The examples of a page share their names, in order. `GIVEN` supplies what an example leaves to its
reader, such as a model on disk.
"""

import os
import re
from pathlib import Path
from typing import NamedTuple

import peft
import pytest
import torch
import torch.distributed as dist
import transformers

from tests.integrations.diffusers import support as diffusion

pytest_plugins = ["tests.integrations.support"]

ROOT = Path(__file__).parents[2]
DOCS = ROOT / os.environ.get("TILEWRIGHT_TEST_DOCS", "docs")
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
HEADING_OR_FENCE = re.compile(
    r"^#+ (?P<heading>[^\n]*)|^```(?P<language>\w*)\n(?P<code>.*?)^```$", re.MULTILINE | re.DOTALL
)
TINY = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 64}


class Example(NamedTuple):
    heading: str
    source: str  # padded, so that a traceback has the page's line numbers


def examples(text):
    found, heading = [], ""
    for match in HEADING_OR_FENCE.finditer(text):
        heading = match["heading"] or heading
        # Bazel's files are coloured as Python too.
        if match["language"] in ("python", "py") and not match["code"].startswith("load("):
            padding = "\n" * text.count("\n", 0, match.start("code"))
            found.append(Example(heading, padding + match["code"]))
    return found


@pytest.fixture
def saved_adapters(device):
    def llama():
        config = transformers.LlamaConfig(**TINY, num_attention_heads=4)
        return transformers.LlamaForCausalLM(config).to(device)

    for name in ("sql", "french"):
        config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
        peft.get_peft_model(llama(), config).save_pretrained(f"adapters/{name}")
    batch = {"input_ids": torch.randint(64, (3, 5), device=device)}
    return {"base": llama(), "batch": batch, "torch": torch}


@pytest.fixture
def saved_qwen(device):
    config = transformers.Qwen3Config(**TINY, num_attention_heads=4, num_key_value_heads=2)
    transformers.Qwen3ForCausalLM(config).save_pretrained("qwen")
    return {"checkpoint": "qwen", "input_ids": torch.randint(64, (1, 5), device=device)}


@pytest.fixture
def flux_pipeline(device):
    pipeline, request = diffusion.pipeline(diffusion.transformer("flux", device), device)
    return {"pipeline": pipeline, "request": request}


@pytest.fixture
def one_rank(monkeypatch):
    """A process group, and inputs that fit the page's plan on the page's device."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        q, k, v = torch.randn(3, 1, 130, 2, 128).div(12).bfloat16()
        gates = {"g": -torch.rand(1, 130, 2), "beta": torch.rand(1, 130, 2)}
        start = torch.zeros(2, 2, 128, 128)
    yield {"q": q, "k": k, "v": v, **gates, "start": start, "group": dist.group.WORLD}
    dist.destroy_process_group()


# The fixture whose names an example needs, by its page and its heading.
GIVEN = {
    ("transformers.md", "Models in transformers"): "saved_qwen",
    ("diffusers.md", "Models in diffusers"): "flux_pipeline",
    ("gated_delta_rule.md", "Context parallel"): "one_rank",
    ("peft.md", "Mixed adapters in PEFT"): "saved_adapters",
}


@pytest.mark.usefixtures("interpreter_only_if_forced")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if examples(page.read_text())], ids=lambda page: page.name
)
def test_the_examples_run(page, request, tmp_path, monkeypatch, calls):
    monkeypatch.chdir(tmp_path)
    request.addfinalizer(lambda: torch.set_default_device(None))
    names = {"__name__": "__main__"}
    for heading, source in examples(page.read_text()):
        if (page.name, heading) in GIVEN:
            names |= request.getfixturevalue(GIVEN[page.name, heading])
        exec(compile(source, str(page), "exec"), names)
    assert calls, "no example of this page reached an op"


def test_the_manual_is_found_and_all_that_is_given_is_used():
    found = {(page.name, heading) for page in PAGES for heading, _ in examples(page.read_text())}
    assert set(GIVEN) <= found


def test_examples_are_told_from_other_blocks():
    text = "# One\n```sh\n# no\n```\n```python\n# no\nx = 1\n```\n## Two\n```python\ny = 2\n```\n"
    assert examples(text) == [("One", "\n" * 5 + "# no\nx = 1\n"), ("Two", "\n" * 10 + "y = 2\n")]
