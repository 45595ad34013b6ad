"""DeepSeek-V3.2's and GLM-5's indexer chooses the keys that transformers' does, but for fp8."""

import pickle
from types import SimpleNamespace

import pytest
import torch
import transformers

from tests.integrations.support import assert_trial_leaves_no_trace, counts
from tests.integrations.transformers import support
from tests.integrations.transformers.support import CACHE, logits, notes, tokens
from tilewright.integrations.transformers import _indexer, accelerate, restore
from tilewright.integrations.transformers._indexer_masks import DenseMask

pytest_plugins = ["tests.integrations.support"]
pytestmark = pytest.mark.usefixtures("interpreter_only_if_forced")

FAMILIES = {"deepseek": transformers.DeepseekV32Config, "glm": transformers.GlmMoeDsaConfig}
SIZES = {
    "vocab_size": support.VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 1,  # so that a choice cannot change the inputs of a later one
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "q_lora_rank": 32,
    "kv_lora_rank": 16,
    "index_n_heads": 8,
    "index_topk": 16,
    "pad_token_id": 0,
    "eos_token_id": None,
    "initializer_range": 0.1,
}
LONG = {"pieces": (70, 1, 9, 1), "padding": (0, 11, 3)}


def build(family, device, dtype=torch.float16, attention="sdpa", **options):
    torch.manual_seed(0)
    config = FAMILIES[family](**SIZES | options)
    auto = transformers.AutoModelForCausalLM
    return auto.from_config(config, dtype=dtype, attn_implementation=attention).eval().to(device)


@pytest.fixture(autouse=True)
def _served_at_any_size(monkeypatch):
    monkeypatch.setattr(_indexer, "_LEAST_SCORES", 0)


@pytest.fixture
def model(device):
    return build("deepseek", device)


def indexer(model):
    return model.model.layers[0].self_attn.indexer


def attended(model, run):
    """For each call, which keys have any weight in each real query's attention."""
    seen = []
    attention = model.model.layers[0].self_attn
    hook = attention.register_forward_hook(lambda _, __, out: seen.append(out[1].sum(1) > 0))
    run(model)
    hook.remove()
    return seen


def assert_same_choices(model, run, backend=None):
    expected = attended(restore(model), run)
    for ours, theirs in zip(
        attended(accelerate(model, backend=backend), run), expected, strict=True
    ):
        real = theirs.sum(-1) <= SIZES["index_topk"]  # padding attends to everything
        assert torch.equal(ours.sum(-1)[real], theirs.sum(-1)[real])
        assert (ours & theirs)[real].sum() >= 0.93 * theirs[real].sum()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_padded_batch_through_a_cache(family, dtype, device, calls, caplog):
    assert_same_choices(build(family, device, dtype, "eager"), lambda model: logits(model, **LONG))
    assert counts(calls)["indexer_topk"] == 4 and not notes(caplog)


@pytest.mark.backends("cuda", "triton", "torch")
def test_each_back_end(backend, device):
    model = build("deepseek", device, attention="eager")
    assert_same_choices(model, lambda model: logits(model, (30, 1), (0, 4)), backend)


def test_with_no_padding(model, calls, caplog):
    """Under sdpa, 5.16 then passes no mask."""
    expected = logits(model, (12, 1, 3))
    assert torch.equal(logits(accelerate(model), (12, 1, 3)), expected)
    assert counts(calls)["indexer_topk"] == 3 and not notes(caplog)


def test_a_static_cache(device, calls, caplog):
    def run(model):
        return logits(model, **LONG, cache=transformers.StaticCache(model.config, 100))

    assert_same_choices(build("deepseek", device, attention="eager"), run)
    assert counts(calls)["indexer_topk"] == 4 and not notes(caplog)


def test_right_padding_with_no_cache(device, calls):
    @torch.no_grad()
    def run(model):
        mask = torch.arange(50, device=device) < torch.tensor([[50], [41]], device=device)
        model(tokens(model, 2, 50), attention_mask=mask.long(), use_cache=False)

    assert_same_choices(build("deepseek", device, attention="eager"), run)
    assert counts(calls)["indexer_topk"] == 1


@pytest.mark.parametrize("hidden", [-1e4, -1e9, -0.5])
def test_a_callers_own_additive_mask(hidden, device):
    mask = torch.zeros(1, 1, 40, dtype=torch.bfloat16, device=device)
    mask[..., :20] = hidden
    dense = DenseMask(
        None, SimpleNamespace(layer_idx=0), {"attention_mask": mask, "hidden_states": mask}
    )
    if hidden > -1:
        assert dense.obstacle() == "its mask adds to scores"
    else:
        assert dense.obstacle() is None
        assert dense.all_keys(mask.mT)[1].tolist() == [[False] * 20 + [True] * 20]


def test_a_context_within_top_k_gives_the_same_logits(model, calls):
    expected = logits(model, (9, 1, 4), (0, 3))
    assert torch.equal(logits(accelerate(model), (9, 1, 4), (0, 3)), expected)
    assert counts(calls)["indexer_topk"] == 3


@torch.no_grad()
def test_transformers_can_go_on_from_our_cache(model):
    prompt, token = tokens(model, 2, 41).split([40, 1], dim=1)
    caches = [prepare(model)(prompt, use_cache=True)[CACHE] for prepare in (accelerate, restore)]
    assert torch.equal(*(model(token, **{CACHE: cache}).logits for cache in caches))


@torch.no_grad()
def test_a_step_compiles_whole(model, calls):
    prompt, token = tokens(accelerate(model), 2, 41).split([40, 1], dim=1)
    results = []
    for step in (model, torch.compile(model, fullgraph=True, backend="aot_eager")):
        cache = transformers.StaticCache(model.config, 64)
        model(prompt, **{CACHE: cache})
        results.append(step(token, **{CACHE: cache}).logits)
    support.assert_close(*results)
    assert counts(calls)["indexer_topk"] == 4


def test_a_packed_batch_stays_with_transformers(model, calls, caplog):
    packing = {
        "position_ids": torch.arange(60, device=model.device)[None] % 30,
        "cu_seq_lens_q": torch.tensor([0, 30, 60], dtype=torch.int32, device=model.device),
        "use_cache": False,
    }
    with torch.no_grad():
        expected = model(tokens(model, 1, 60), **packing).logits
        assert torch.equal(accelerate(model)(tokens(model, 1, 60), **packing).logits, expected)
    assert not calls and len(notes(caplog)) == 1


@pytest.mark.parametrize(
    ("change", "note"), [(torch.nn.Module.float, "bf16 or fp16"), (torch.nn.Module.train, "train")]
)
def test_fp32_and_training_stay_with_transformers(change, note, model, calls, caplog):
    expected = logits(change(model), (30, 1))
    assert torch.equal(logits(accelerate(model), (30, 1)), expected)
    assert not calls and note in notes(caplog)[0]


@pytest.mark.parametrize(
    "edit", [(r"F\.relu", "F.tanh"), (r"self\.k_norm\(", "("), (r"cos, sin = ", "sin, cos = ")]
)
def test_a_release_with_other_arithmetic_is_left_alone(edit, model, rewrite, calls, caplog):
    rewrite(type(indexer(model)), "forward", edit)
    expected = logits(model, (30, 1))
    assert torch.equal(logits(accelerate(model), (30, 1)), expected)
    assert not calls and "of its choices are ours" in notes(caplog)[0]


def test_a_pickle_is_served_too(model, calls):
    logits(pickle.loads(pickle.dumps(accelerate(model))), (30,))
    assert counts(calls)["indexer_topk"] == 1


def test_the_trial_leaves_no_trace(model, caplog):
    assert_trial_leaves_no_trace(accelerate, model)
    assert not notes(caplog)


@torch.no_grad()
def test_few_scores_stay_with_transformers_in_silence(model, calls, caplog, monkeypatch):
    monkeypatch.setattr(_indexer, "_LEAST_SCORES", 2 * 40 * 40)
    short, long = tokens(model, 2, 30), tokens(model, 2, 40)
    expected = model(short).logits
    assert torch.equal(accelerate(model)(short).logits, expected) and not calls
    model(long)
    assert counts(calls)["indexer_topk"] == 1 and not notes(caplog)


@torch.no_grad()
def test_cached_keys_count_among_the_scores(model, calls, monkeypatch):
    monkeypatch.setattr(_indexer, "_LEAST_SCORES", 2 * 35)
    cache = transformers.DynamicCache(config=model.config)
    model(tokens(model, 2, 29), **{CACHE: cache})
    accelerate(model)
    model(tokens(model, 2, 1), **{CACHE: cache})
    assert not calls
    for _ in range(5):
        model(tokens(model, 2, 1), **{CACHE: cache})
    assert counts(calls)["indexer_topk"]
