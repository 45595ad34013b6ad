"""On mixtures of experts, each row of a mixed batch is what PEFT makes of its adapter alone."""

import contextlib
import copy
import re

import peft
import pytest
import torch
import transformers
from accelerate.hooks import attach_align_device_hook
from peft.tuners.lora import ParamWrapper
from safetensors.torch import save_file
from transformers.integrations import moe

from tests.integrations.peft import support
from tests.integrations.peft.support import adapt, assert_close, logits, prompts
from tests.integrations.support import counts
from tilewright.integrations.peft import accelerate
from tools.bench import peft_step

pytest_plugins = ["tests.integrations.support"]
pytestmark = [
    pytest.mark.filterwarnings("ignore:The following .*_pattern keys did not match"),
    pytest.mark.filterwarnings("ignore:Unsupported layer type"),
    pytest.mark.usefixtures("interpreter_only_if_forced"),
]

WIDTH, INNER, EXPERTS, LAYERS = 32, 24, 6, 2
SIZES = {
    "hidden_size": WIDTH,
    "intermediate_size": INNER,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "vocab_size": support.VOCABULARY,
    "initializer_range": 0.15,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
QWEN = {"num_experts": EXPERTS, "moe_intermediate_size": INNER}
SHARED = QWEN | {"shared_expert_intermediate_size": 40}
LATENT = {"q_lora_rank": None, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
GROUPS = {"n_routed_experts": EXPERTS, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 0}
MODELS = {
    "qwen3_moe": QWEN,
    "qwen2_moe": SHARED,
    "qwen3_5_moe_text": SHARED | {"head_dim": 16, "layer_types": ["full_attention"] * LAYERS},
    "mixtral": {"num_local_experts": EXPERTS},
    "deepseek_v3": LATENT | GROUPS | {"moe_intermediate_size": INNER, "v_head_dim": 8},
    "gpt_oss": {"num_local_experts": EXPERTS, "head_dim": 16},  # transposed, with biases
}
PROJECTIONS = ["experts.gate_up_proj", "experts.down_proj"]
NAMES = ["low", "wide", "__base__", "dense", "wide"]


def base_model(device, kind="qwen2_moe", dtype=torch.float32, implementation=None, **sizes):
    config = transformers.AutoConfig.for_model(kind, **SIZES | MODELS.get(kind, {}) | sizes)
    model = transformers.AutoModelForCausalLM.from_config(
        config, dtype=dtype, experts_implementation=implementation
    )
    for name, weight in model.named_parameters():
        if name.endswith(("bias", "gate.weight")):
            weight.data.normal_(std=0.2)
    return model.to(device).eval()


@contextlib.contextmanager
def targets_as_written():
    """Some releases take the shared expert's `down_proj` for an old name of the experts'."""
    with pytest.MonkeyPatch.context() as patch:
        conversion = "peft.utils.transformers_weight_conversion._convert_peft_config_moe"
        patch.setattr(conversion, lambda *_: None)
        yield


def adapted(base, router=True, parameters=PROJECTIONS):
    """Adapters of three ranks: on parameters and linear layers, and on either alone."""
    linear = [n for n, m in base.named_modules() if type(m) is torch.nn.Linear and "layers" in n]
    if router:
        parameters = [*parameters, "mlp.gate.weight", "mlp.router.weight"]
    on_experts = {"target_parameters": parameters}
    adapters = {
        "wide": on_experts | {"r": 16, "target_modules": linear, "rank_pattern": {"down_proj": 9}},
        "low": on_experts | {"r": 3, "lora_alpha": 4, "use_rslora": True, "target_modules": []},
        "dense": {"r": 8, "target_modules": linear},
    }
    with targets_as_written():
        return adapt(base, adapters)


@pytest.fixture
def model(device):
    """Accelerated, and already called once."""
    model = accelerate(adapted(base_model(device)))
    logits(model, NAMES)
    return model


def block(model):
    return model.base_model.model.model.layers[0].mlp


@torch.no_grad()
def each_alone(model, run, names=NAMES):
    """`run(model, row)` for each row, by PEFT with just that row's adapter."""
    model, results = support.unaccelerated(model), []
    for row, name in enumerate(names):
        if name != "__base__":
            model.set_adapter(name)
        with model.disable_adapter() if name == "__base__" else contextlib.nullcontext():
            results.append(run(model, slice(row, row + 1)))
    return results


def logits_alone(model, names=NAMES, length=7):
    ids = prompts(model, len(names), length)
    return torch.cat(each_alone(model, lambda model, row: model(ids[row]).logits, names))


def assert_matches(model, names=NAMES, length=7):
    got = logits(model, names, length)
    assert_close(got, logits_alone(model, names, length))
    return got


@pytest.mark.parametrize("kind", MODELS)
def test_each_row_gets_its_adapter_with_one_plan_update_a_layer(device, kind, calls, caplog):
    model = accelerate(adapted(base_model(device, kind)))
    got = assert_matches(model)
    assert counts(calls)["lora_moe_apply"] == 2 * LAYERS
    assert sum(n for op, n in counts(calls).items() if "moe" in op and "plan" in op) == LAYERS
    assert support.worst_row(got, logits(model, ["__base__"] * len(NAMES))) > 0.1
    assert_matches(model, length=1)
    assert "left to PEFT" not in caplog.text


@pytest.mark.parametrize(
    ("implementation", "inner"), [("eager", 21), ("batched_mm", INNER), ("grouped_mm", INNER)]
)
@pytest.mark.parametrize("parameters", [PROJECTIONS[:1], PROJECTIONS[1:]], ids=["up", "down"])
def test_any_implementation_and_either_projection(device, implementation, inner, parameters):
    base = base_model(device, implementation=implementation, moe_intermediate_size=inner)
    assert_matches(accelerate(adapted(base, router=False, parameters=parameters)))


@pytest.mark.parametrize("kind", ["qwen2_moe", "deepseek_v3"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_models_round_no_worse_than_peft(device, kind, dtype):
    """Every token takes every expert, so that no rounding can change its route."""
    every = {"num_experts_per_tok": EXPERTS, "n_group": 1}
    model = accelerate(adapted(base_model(device, kind, dtype, **every)))
    exact = copy.deepcopy(model).double()
    exact.set_experts_implementation("eager")
    for length in (1, 40):
        truth = logits_alone(exact, length=length)
        theirs = support.worst_row(logits_alone(model, length=length), truth)
        assert support.worst_row(logits(model, NAMES, length), truth) < 2 * theirs < 0.3


@pytest.mark.parametrize("beams", [1, 3])
def test_generate_from_padded_prompts(model, beams):
    ids, pads = prompts(model, len(NAMES)), [0, 3, 1, 6, 2]
    mask = (torch.arange(ids.shape[1]) >= torch.tensor(pads)[:, None]).long().to(ids.device)
    options = {"num_beams": beams, "max_new_tokens": 4, "do_sample": False}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    got = model.generate(ids * mask, attention_mask=mask, adapter_names=NAMES, **options)
    alone = each_alone(model, lambda m, row: m.generate(ids[row, pads[row.start] :], **options))
    assert torch.equal(got.sequences[:, -4:], torch.cat([one.sequences[:, -4:] for one in alone]))
    expected = torch.cat([torch.stack(one.logits, dim=1) for one in alone])
    assert_close(torch.stack(got.logits, dim=1), expected)


def test_adapters_that_were_saved_apart(device, tmp_path):
    base = base_model(device, "qwen3_moe")
    saved = {
        "wide": {"r": 8, "target_modules": ["q_proj"], "target_parameters": PROJECTIONS},
        "low": {"r": 2, "target_modules": [], "target_parameters": PROJECTIONS},
        "dense": {"target_modules": ["q_proj", "o_proj"]},
    }
    donors = {name: adapt(copy.deepcopy(base), {"default": saved[name]}) for name in saved}
    for name, donor in donors.items():
        donor.save_pretrained(tmp_path / name)
    model = accelerate(peft.PeftModel.from_pretrained(base, tmp_path / "dense", "dense"))
    logits(model, ["dense"])
    for name in ("wide", "low"):
        model.load_adapter(tmp_path / name, name)
    ids = prompts(model, len(donors))
    with torch.no_grad():
        expected = [d(row).logits for d, row in zip(donors.values(), ids.split(1), strict=True)]
    assert_close(logits(model, list(donors)), torch.cat(expected))


def test_adapters_from_when_each_expert_was_a_module(device, tmp_path):
    """PEFT turns these, and the router's, into adapters on parameters as it loads them."""
    shapes = {"gate": (EXPERTS, WIDTH)}
    for expert in range(EXPERTS):
        for name in ("gate", "up", "down"):
            shapes[f"experts.{expert}.{name}_proj"] = (INNER, WIDTH)[:: -1 if name == "down" else 1]
    for name, rank in (("wide", 8), ("low", 2)):
        targets = ["gate", "gate_proj", "up_proj", "down_proj"]
        support.lora(r=rank, target_modules=targets).save_pretrained(tmp_path / name)
        weights = {
            f"base_model.model.model.layers.{layer}.mlp.{path}.lora_{side}.weight": weight / 8
            for layer in range(LAYERS)
            for path, (n, k) in shapes.items()
            for side, weight in (("A", torch.randn(rank, k)), ("B", torch.randn(n, rank)))
        }
        save_file(weights, tmp_path / name / "adapter_model.safetensors")
    base = base_model(device, "qwen3_moe")
    model = peft.PeftModel.from_pretrained(base, tmp_path / "wide", "wide")
    model.load_adapter(tmp_path / "low", "low")
    assert isinstance(block(model).gate, ParamWrapper)
    assert_matches(accelerate(model), ["low", "__base__", "wide"])


@pytest.mark.parametrize("part", ["experts", "gate"])
def test_later_changes_are_seen(model, part):
    wrapper = getattr(block(model), part)
    for change in (
        lambda: wrapper.lora_B["wide"].weight.data.mul_(-4),
        lambda: wrapper.set_scale("low", -8.0),
    ):
        before = logits(model, NAMES)
        change()
        assert support.worst_row(assert_matches(model), before) > 0.01


def test_rows_with_no_adapter_on_experts_run_the_models_own(model, calls):
    assert_matches(model, ["dense", "__base__"])
    assert "lora_moe_apply" not in counts(calls)


def test_layers_that_peft_keeps_may_see_flattened_tokens(device):
    config = transformers.OPTConfig(**SIZES, ffn_dim=INNER, word_embed_proj_dim=WIDTH)
    adapters = {"wide": {"lora_bias": True}, "low": {"r": 2}, "dense": {}}
    base = transformers.OPTForCausalLM(config).to(device)
    assert_matches(accelerate(adapt(base, adapters, target_modules=["fc1", "fc2"])))


def test_the_hooks_of_a_device_map_keep_working(model, device):
    expected = logits(model, NAMES)
    attach_align_device_hook(model.base_model.model.model.layers[0], device)
    assert_close(logits(model, NAMES), expected)


def test_a_compiled_block_stays_right(model):
    expected = logits(model, NAMES)
    block(model).compile(backend="eager")
    assert_close(logits(model, NAMES), expected)


def quantise(model):
    weight = block(model).experts.get_base_layer().down_proj
    weight.data = weight.data.to(torch.float8_e4m3fn)


def replace_forward(model):
    block(model).experts.get_base_layer().forward = lambda x, *_: x


def shard(model):
    block(model).experts.get_base_layer()._is_expert_parallel = True


def use_weight_otherwise(model):
    router = block(model).gate.get_base_layer()
    router.forward = lambda x: torch.einsum("tk,ek->te", x, router.weight)


def hook(model):
    block(model).experts.lora_A["low"].register_forward_hook(lambda *_: None)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (quantise, "mlp.experts: down_proj is a Parameter of torch.float8_e4m3fn"),
        (replace_forward, "replaced the forward of Qwen2MoeExperts"),
        (shard, "sharded"),
        (use_weight_otherwise, "mlp.gate: its weight is used in einsum"),
        (hook, "adapter 'low' has lora_bias, hooks"),
        (lambda model: block(model).experts.merge(adapter_names=["low"]), "merged adapters"),
    ],
    ids=["quantised", "replaced", "sharded", "router", "hook", "merged"],
)
def test_what_cannot_be_served_is_refused_by_its_cause(model, spoil, message):
    spoil(model)
    with pytest.raises(ValueError, match=message):
        logits(model, NAMES)


def test_gradients_are_refused_and_nothing_is_left_behind(model):
    before = logits(model, NAMES)
    with pytest.raises(ValueError, match=r"need gradients; use torch\.no_grad"):
        model(prompts(model, len(NAMES)), adapter_names=NAMES)
    assert torch.equal(logits(model, NAMES), before)


@pytest.mark.parametrize("rows", [2, 3, 8])
def test_names_that_divide_the_tokens_are_not_enough(device, rows):
    only = {"target_modules": [], "target_parameters": PROJECTIONS}
    model = accelerate(adapt(base_model(device), {"low": only}))
    with torch.no_grad(), pytest.raises(ValueError, match=rf"names` is {rows}, .*got \[4, 6, 32\]"):
        model(prompts(model, 4, 6), adapter_names=["low"] + ["__base__"] * (rows - 1))


def test_experts_of_another_kind_are_refused(device):
    sizes = {"num_local_experts": EXPERTS, "intermediate_size_mlp": INNER, "head_dim": 16}
    base = base_model(device, "llama4_text", **sizes)
    shared = {"target_modules": ["shared_expert.up_proj"]}
    model = adapt(base, {"dense": shared, "low": shared | {"target_parameters": PROJECTIONS}})
    assert_matches(accelerate(model), ["dense", "__base__"])
    with pytest.raises(ValueError, match="Llama4TextExperts does not use transformers' interface"):
        logits(model, ["dense", "low"])


def test_experts_that_are_modules_are_refused(device):
    sizes = {"d_model": WIDTH, "d_kv": 8, "d_ff": INNER, "num_layers": 2, "num_heads": 2}
    config = transformers.SwitchTransformersConfig(
        **sizes, vocab_size=support.VOCABULARY, num_experts=2, num_sparse_encoder_layers=1
    )
    base = transformers.SwitchTransformersEncoderModel(config).to(device)
    adapters = {"dense": {"target_modules": ["q"]}, "low": {"target_modules": ["wi"]}}
    model = accelerate(adapt(base, adapters, task_type=None))
    ids, names = prompts(model, 2), ["dense", "__base__"]
    with torch.no_grad():
        expected = torch.cat(each_alone(model, lambda model, row: model(ids[row])[0], names))
        assert_close(model(ids, adapter_names=names)[0], expected)
        with pytest.raises(ValueError, match="sees only the tokens that chose it"):
            model(ids, adapter_names=["dense", "low"])


class Mixture(torch.nn.Module):
    def __init__(self, nested, feed):
        super().__init__()
        layers = [torch.nn.Linear(16, 16) for _ in range(2)]
        self.experts = torch.nn.ModuleList(torch.nn.Sequential(e) if nested else e for e in layers)
        self.feed = feed

    def forward(self, x):
        shared = x.tanh()
        return sum(expert(self.feed(x, shared)) for expert in self.experts)


def adapted_mixture(device, nested, feed):
    targets = r"experts\.\d\.0" if nested else r"experts\.\d"
    adapters = {"low": {"r": 2}, "wide": {}, "dense": {}}
    base = Mixture(nested, feed).to(device)
    return accelerate(adapt(base, adapters, target_modules=targets, task_type=None))


@pytest.mark.parametrize("nested", [False, True])
@torch.no_grad()
def test_experts_that_all_see_the_rows_are_served(device, nested, calls):
    x = torch.randn(len(NAMES), 16, device=device)
    for feed in (lambda x, shared: x, lambda x, shared: shared):
        model = adapted_mixture(device, nested, feed)
        expected = torch.cat(each_alone(model, lambda model, row: model(x[row])))
        for _ in range(2):
            assert_close(model(x, adapter_names=NAMES), expected)
    assert counts(calls)["lora_apply"] == 8


@pytest.mark.parametrize("nested", [False, True])
@torch.no_grad()
def test_as_many_picked_tokens_as_rows_are_not_the_rows(device, nested):
    model = adapted_mixture(device, nested, lambda x, shared: x[[1, 0, 2, 3, 4]])
    for _ in range(2):
        with pytest.raises(ValueError, match="sees only the tokens that chose it"):
            model(torch.randn(len(NAMES), 16, device=device), adapter_names=NAMES)


def test_a_release_that_computes_experts_differently(device, rewrite):
    rewrite(moe, "_batched_linear", ("return out", "return out * 1.1"))
    model = accelerate(adapted(base_model(device)))
    assert_matches(model, ["dense", "__base__"])
    with pytest.raises(ValueError, match="adapted experts differs from ours"):
        logits(model, NAMES)


def test_a_release_whose_experts_have_a_new_option(model, rewrite):
    gain = r"\g<0> * (self.gain or 1)"
    rewrite(moe, "batched_mm_experts_forward", (r"return final_hidden_states\S*", gain))
    assert_matches(model)
    block(model).experts.get_base_layer().gain = 2.0
    with pytest.raises(ValueError, match="heeds its gain"):
        logits(model, NAMES)


def test_the_step_benchmark_compares_like_with_like(capsys):
    small = ["--width=128", "--layers=1", "--adapters=2", "--repeats=1", "--experts=8"]
    peft_step.main([*small, "--backend=torch"])
    differ, move = map(float, re.findall(r"by (\S+\d)", capsys.readouterr().out))
    assert differ < move / 5
