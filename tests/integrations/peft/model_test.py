"""An accelerated model gives PEFT's own logits, whatever is done to it and to its adapters."""

import copy
import gc
import logging
import re
import runpy
import sys
import weakref
from collections import Counter
from functools import cache, partial
from pathlib import Path

import peft
import pytest
import tokenizers
import torch
import transformers
from accelerate.hooks import attach_align_device_hook
from peft.helpers import rescale_adapter_scale
from peft.utils.hotswap import hotswap_adapter, prepare_model_for_compiled_hotswap

from tests.integrations.peft import support
from tests.integrations.peft.support import NAMES, adapt, assert_matches, llama, logits, prompts
from tests.integrations.support import counts, record_calls
from tilewright import lora_apply, lora_linear
from tilewright.integrations.peft import _linear, accelerate, restore
from tools.bench import peft_step

pytest_plugins = ["tests.integrations.support"]
pytestmark = pytest.mark.filterwarnings("ignore:The following .*_pattern keys did not match")

ADAPTED = support.LAYERS * len(support.PROJECTIONS)  # linear layers
HAS_OUR_GEMM = "tilewright.integrations.peft._linear._has_our_gemm"


def q_proj(model):
    return model.base_model.model.model.layers[0].self_attn.q_proj


@pytest.fixture
def dtype(device):
    """The kernels' type on a GPU; on the CPU, the one that shows the smallest mistakes."""
    return torch.float32 if device.type == "cpu" else torch.float16


@pytest.fixture
def model(device, dtype):
    """Accelerated, and already called once."""
    model = accelerate(adapt(llama(device, dtype)))
    logits(model)
    return model


@pytest.fixture
def applies(monkeypatch):
    """With `lora_apply` in every layer that we serve, as if each batch had a base row."""
    monkeypatch.setattr(HAS_OUR_GEMM, lambda *_: False)
    return record_calls(monkeypatch, "lora_apply")


@pytest.fixture
def fusing(device, monkeypatch):
    """An fp16 model with some biases, on which even a CPU uses `lora_linear`."""
    if device.type == "cpu":
        monkeypatch.setattr(HAS_OUR_GEMM, lambda *_: True)
    elif not _linear._has_our_gemm(device, None):
        pytest.skip("needs Hopper, and the GEMM's prebuilt kernels")
    model = adapt(llama(device, torch.float16, support.TINY | {"attention_bias": True}))
    q_proj(model).base_layer.bias.data.normal_(std=4)
    return accelerate(model)


@pytest.fixture
def ops(monkeypatch):
    """Counts our calls of each op. `calls` misses those that allocate their result."""
    seen = Counter()

    def count(op, *args, **options):
        seen[op.__name__] += 1
        return op(*args, **options)

    for op in (lora_apply, lora_linear):
        monkeypatch.setattr(
            f"tilewright.integrations.peft._batch.{op.__name__}", partial(count, op)
        )
    return seen


def test_a_batch_with_no_base_row_takes_one_op_a_layer(fusing, ops):
    for length in (7, 7, 1):
        assert_matches(fusing, ["rs", "plain", "patterned"], length=length)
    assert ops == {"lora_linear": 3 * ADAPTED}
    assert_matches(fusing)
    assert ops["lora_apply"] == ADAPTED


def test_without_our_cuda_gemm_a_layer_keeps_torchs(device, monkeypatch, ops):
    def refuse(*args, backend):
        raise ValueError(f"{backend} cannot serve this call")

    monkeypatch.setattr(_linear, "lora_linear", refuse)
    monkeypatch.setattr(HAS_OUR_GEMM, cache(_linear._has_our_gemm.__wrapped__))
    model = accelerate(adapt(llama(device, torch.float16)))
    ops.clear()  # of the trials in `accelerate`
    assert_matches(model, ["rs", "plain"])
    assert ops == {"lora_apply": ADAPTED}


def test_a_base_layer_that_does_more_is_still_called(fusing, ops):
    names, seen = ["rs", "plain"], []
    logits(fusing, names)
    with torch.nn.modules.module.register_module_forward_hook(lambda m, *_: seen.append(m)):
        logits(fusing, names)
    assert q_proj(fusing).base_layer in seen
    base_hook(fusing, None)
    ops.clear()
    assert_matches(fusing, names)
    assert ops == {"lora_linear": ADAPTED - 1, "lora_apply": 1}


def test_every_layer_uses_our_kernel_and_one_plan(model, calls):
    for _ in range(2):
        assert_matches(model, NAMES[::-1])
    assert counts(calls) == {"lora_apply": 2 * ADAPTED, "lora_plan_update": 1}


def test_a_repeated_call_reads_no_adapter_and_copies_them_all_at_once(model, monkeypatch):
    names, copies, copy_all = ["plain", "__base__"], [], torch._foreach_copy_
    model.to(model.dtype)  # the adapters too
    before = logits(model, names)
    monkeypatch.setattr(torch, "_foreach_copy_", lambda *lists: copies.append(copy_all(*lists)))
    monkeypatch.setattr(peft.tuners.lora.Linear, "_check_forward_args", None)
    assert torch.equal(logits(model, names), before)
    assert len(copies) == 1


def test_every_back_end_serves_fp32_adapters_on_a_half_model(device, backend):
    model = accelerate(adapt(llama(device, torch.float16)), backend=backend)
    assert q_proj(model).lora_A["plain"].weight.dtype == torch.float32
    assert_matches(model)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_layers_that_are_copied_together_get_what_they_did_apart(device, dtype, monkeypatch):
    """The first call copies layer by layer. Each matrix has its own size, and so its own unit."""
    monkeypatch.setattr("tilewright.integrations.peft._copy._MAX_STAGED", 1000)
    model = accelerate(adapt(llama(device, dtype)))
    for name, weight in model.named_parameters():
        if "lora_" in name:
            weight.data.mul_(2.0 ** int(torch.randint(-3, 2, ())))
    first = logits(model)
    assert torch.equal(logits(model), first)
    logits(model, ["rs"])
    assert torch.equal(logits(model), first)


@pytest.mark.parametrize(
    ("outlier", "a_size", "b_size", "alpha"),
    [
        pytest.param(30_000, 1, 2**-8, 64, id="outlier activation"),
        pytest.param(30_000, 1, 2**-26, 2**12, id="B below fp16"),
        pytest.param(1, 2**-26, 2**8, 2**20, id="A below fp16"),
        pytest.param(1, 2**18, 2**-12, 2**-4, id="A above fp16"),
        pytest.param(1, 2**-12, 2**18, 2**-4, id="B above fp16"),
    ],
)
@torch.no_grad()
def test_an_fp32_adapter_keeps_its_range_on_an_fp16_model(
    outlier, a_size, b_size, alpha, device, backend, applies
):
    base = torch.nn.Sequential(torch.nn.Linear(64, 40, bias=False)).to(device, torch.float16)
    base[0].weight.zero_()
    adapters = {"extreme": {"r": 16, "lora_alpha": alpha}, "usual": {"r": 4, "lora_alpha": 1}}
    model = adapt(base, adapters, target_modules=["0"], task_type=None, use_rslora=True)
    down, up = (part["extreme"].weight for part in (base[0].lora_A, base[0].lora_B))
    x, names = torch.randn(3, 5, 64, device=device).half(), ["usual", "extreme", "extreme"]
    x[1, 2, 7] = outlier
    accelerate(model, backend=backend)
    for b_factor in (1, 2**-3):  # the second fills the stacks that the first allocated
        down.normal_(std=a_size), up.normal_(std=b_size * b_factor)
        exact = support.unaccelerated(model).double()(x.double(), adapter_names=names).flatten(0, 1)
        assert support.unaccelerated(model)(x, adapter_names=names).isfinite().all()
        got = model(x, adapter_names=names).flatten(0, 1)
        assert support.worst_row(got, exact) < 2 * torch.finfo(torch.float16).eps
    assert len(applies) == 2


def test_a_fresh_adapter_with_a_zero_b_changes_nothing(device, backend):
    model = adapt(llama(device, torch.float16), {"fresh": {"init_lora_weights": True}})
    accelerate(model, backend=backend)
    assert torch.equal(logits(model, ["fresh"]), logits(model, ["__base__"]))


def test_batches_may_change_from_call_to_call(model):
    for names in (["rs"], ["plain", "rs"], ["rs", "patterned"], ["__base__"] * 2, tuple(NAMES)):
        for length in (1, 19):
            assert_matches(model, names, length=length)


def test_base_rows_keep_their_bits(model):
    with model.disable_adapter():
        bare = logits(model)
    row = NAMES.index("__base__")
    mixed = logits(model)
    assert torch.equal(mixed[row], bare[row])
    assert support.worst_row(mixed, bare) > 0.3


def test_generate_plans_once_for_the_prompt_and_once_for_the_rest(model, calls):
    ids = prompts(model, len(NAMES), length=6)
    options = {"max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}
    output = model.generate(ids, adapter_names=NAMES, do_sample=False, **options)
    assert counts(calls) == {"lora_apply": 5 * ADAPTED, "lora_plan_update": 2}
    with torch.no_grad():
        expected = restore(model)(output.sequences[:, :-1], adapter_names=NAMES).logits[:, -5:]
    support.assert_close(torch.stack(output.logits, dim=1).to(expected.dtype), expected)


@pytest.mark.parametrize("kind", ["decoder", "encoder-decoder"])
def test_beam_search(device, kind, applies):
    if kind == "decoder":
        model = adapt(llama(device, torch.float32))
    else:
        sizes = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 1, "num_heads": 4}
        sizes["vocab_size"] = support.VOCABULARY
        config = transformers.T5Config(**sizes, decoder_start_token_id=0)
        base = transformers.T5ForConditionalGeneration(config).to(device)
        model = adapt(base, target_modules=["q", "k", "v", "wo"], task_type="SEQ_2_SEQ_LM")
    options = {"input_ids": prompts(model, len(NAMES)), "adapter_names": NAMES, "num_beams": 3}
    options |= {"max_new_tokens": 4, "output_scores": True, "return_dict_in_generate": True}
    expected = model.generate(**options)
    got = accelerate(model).generate(**options)
    assert applies
    assert torch.equal(got.sequences, expected.sequences)
    torch.testing.assert_close(got.sequences_scores, expected.sequences_scores, rtol=0, atol=1e-3)


def save_adapter(folder, **options):
    adapt(llama("cpu", torch.float32), {"default": options}).save_pretrained(folder)
    return str(folder)


def reload(model, folder):
    model.delete_adapter("patterned")
    model.load_adapter(save_adapter(folder, r=24), "patterned")


def swap(rank):
    def change(model, folder):
        saved = save_adapter(folder, r=rank, lora_alpha=20)
        hotswap_adapter(model, saved, "plain", torch_device=str(model.device))

    return change


def swap_padded(model, folder):
    prepare_model_for_compiled_hotswap(model, target_rank=40, check_compiled="ignore")
    logits(model)
    swap(12)(model, folder)


def edit(model, folder):
    q_proj(model).lora_B["plain"].weight.data.mul_(-4)


def replace(model, folder):
    down = q_proj(model).lora_A["plain"]
    down.weight = torch.nn.Parameter(torch.randn_like(down.weight))


def rescale(model, folder):
    q_proj(model).set_scale("rs", -8.0)


def hook(model, folder):
    q_proj(model).lora_B["plain"].register_forward_hook(lambda module, args, output: -4 * output)


def pre_hook(model, folder):
    q_proj(model).lora_A["plain"].register_forward_pre_hook(lambda module, args: -4 * args[0])


def base_hook(model, folder):
    q_proj(model).base_layer.register_forward_hook(lambda module, args, output: 40 * output)


def add_bias(model, folder):
    up = q_proj(model).lora_B["plain"]
    up.bias = torch.nn.Parameter(4 * torch.randn_like(up.weight[:, 0]))


def replace_forward(model, folder):
    q_proj(model).lora_A["plain"].forward = lambda x: -4 * x[..., :16]


def truncate(model, folder):
    down, up = q_proj(model).lora_A["plain"].weight, q_proj(model).lora_B["plain"].weight
    down.data, up.data = down.data[:1], up.data[:, :1].mul_(20)


def disable_one_layer(model, folder):
    model.base_model.model.model.layers[0].mlp.up_proj.enable_adapters(False)


def drop_a_block(model, folder):
    del model.base_model.model.model.layers[1]


def rescale_in_place(model, folder):
    scale = q_proj(model).scaling["rs"] = torch.tensor(2.0)
    logits(model)
    scale.fill_(-16)


CHANGES = {
    change.__name__: change
    for change in (
        *(reload, edit, replace, truncate, rescale, rescale_in_place, add_bias, replace_forward),
        *(hook, pre_hook, base_hook, disable_one_layer, drop_a_block),
    )
}
CHANGES |= {f"swap_to_rank_{rank}": swap(rank) for rank in (4, 16, 32)} | {"padded": swap_padded}


@pytest.mark.parametrize("change", CHANGES)
def test_later_changes_to_an_adapter_are_seen(model, change, tmp_path):
    before = logits(model)
    CHANGES[change](model, tmp_path)
    assert support.worst_row(assert_matches(model), before) > 0.03


def test_a_temporary_scale_is_seen_and_forgotten(model):
    before = logits(model)
    with rescale_adapter_scale(model, 0.25):
        assert support.worst_row(assert_matches(model), before) > 0.1
    assert torch.equal(logits(model), before)


def test_a_later_adapter_may_adapt_new_layers(model, applies):
    model.add_adapter("head", support.lora(target_modules=["lm_head"]))
    assert_matches(model.eval(), ["head", "plain"])
    assert len(applies) == ADAPTED + 1
    assert_matches(model, ["head", "plain"], logits_to_keep=1)


def test_the_model_may_be_cast_and_moved(model, device):
    assert_matches(model.float().cpu())
    assert_matches(model.half().to(device))


def test_grad_modes_may_alternate(model, applies):
    model.requires_grad_(False)
    ids, names = prompts(model, 2), ["rs", "plain"]
    with torch.inference_mode():
        first = model(ids, adapter_names=names).logits
    assert torch.equal(model(ids, adapter_names=names).logits, first)
    assert len(applies) == 2 * ADAPTED


def test_autocast(device, applies):
    model = accelerate(adapt(llama(device, torch.float32)))
    with torch.autocast(device.type, torch.float16):
        assert_matches(model)
    assert {call.x.dtype for _, call in applies} == {torch.float16}


def test_conv1d_layers_are_served(device, dtype, applies):
    config = transformers.GPT2Config(n_embd=64, n_layer=1, n_head=4, vocab_size=support.VOCABULARY)
    base = transformers.GPT2LMHeadModel(config).to(device, dtype)
    model = adapt(base, target_modules=["c_attn", "c_fc"], fan_in_fan_out=True)
    assert_matches(accelerate(model))
    assert len(applies) == 2


@pytest.mark.filterwarnings("ignore:`lora_bias=True` was passed")
@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"lora_bias": True}, "lora_bias"),
        ({"r": 513}, "rank above 512"),
        ({"use_bdlora": peft.BdLoraConfig(["q_proj"], [], 2), "target_modules": ["q_proj"]}, "Bd"),
        ({"target_modules": ["embed_tokens", "q_proj"]}, None),
        ({"modules_to_save": ["lm_head"]}, None),
    ],
    ids=["lora_bias", "rank_513", "variant", "embedding", "modules_to_save"],
)
def test_peft_serves_the_rest_beside_us(device, dtype, options, reason, applies, caplog):
    shared = {"modules_to_save": options.get("modules_to_save")}
    model = accelerate(adapt(llama(device, dtype), {"odd": options, "plain": {}}, **shared))
    for name, weight in model.named_parameters():
        if "modules_to_save" in name:
            weight.data.normal_(std=0.02)
    for _ in range(2):
        assert_matches(model, ["odd", "plain", "__base__", "odd"])
    assert len(applies) == 2 * ADAPTED
    notes = [message for message in caplog.messages if "left to PEFT" in message]
    assert ["'odd'" in note and reason in note for note in notes] == [True] * bool(reason)


@pytest.mark.parametrize("offload", [False, True])
def test_the_hooks_of_a_device_map_keep_working(model, device, offload, applies):
    ids = prompts(model, len(NAMES))
    expected = logits(model)
    attach_align_device_hook(model.base_model.model.model.layers[0], device, offload=offload)
    forward = q_proj(model).forward
    applies.clear()
    with torch.no_grad():
        got = model(ids, adapter_names=NAMES).logits
    support.assert_close(got, expected)
    assert len(applies) == ADAPTED - offload * len(support.PROJECTIONS)
    assert q_proj(model).forward == forward


def test_alora_calls_stay_with_peft(model, applies):
    invocation = prompts(model, 2)[0, 2:4].tolist()
    model.add_adapter("activated", support.lora(alora_invocation_tokens=invocation))
    assert_matches(model.eval(), ["activated", "plain"])
    assert not applies


def test_dropout_that_is_switched_on_stays_with_peft(model, caplog):
    model.add_adapter("noisy", support.lora(lora_dropout=0.5))
    logits(model.eval(), ["noisy"])
    q_proj(model).lora_dropout["noisy"].train()
    assert not torch.equal(logits(model, ["noisy"]), logits(model, ["noisy"]))
    assert "dropout in training mode" in caplog.text


def test_gradients_come_from_peft(model):
    def gradient(model):
        model(prompts(model, len(NAMES)), adapter_names=NAMES).logits.float().sum().backward()
        return q_proj(model).lora_A["plain"].weight.grad

    expected = gradient(support.unaccelerated(model))
    assert support.worst_row(gradient(model)[None], expected[None]) < support.TOLERANCE[model.dtype]


def test_calls_without_names_stay_with_peft(model, applies):
    ids = prompts(model, 2)
    assert torch.equal(model(ids).logits, support.unaccelerated(model)(ids).logits)
    assert not applies


def test_a_compiled_model_stays_right(model):
    expected = logits(model)
    model.base_model.model.model.layers[0].mlp.compile(backend="eager")
    support.assert_close(logits(model), expected)


@pytest.mark.parametrize(
    ("spoil", "names", "message"),
    [
        (lambda model: model.add_adapter("dora", support.lora(use_dora=True)), ["dora"], "DoRA"),
        (lambda model: model.merge_adapter(["plain"]), NAMES, "merged adapters"),
        (lambda model: model.train(), NAMES, "training mode"),
        (lambda model: model.delete_adapter("rs"), NAMES, "non-existing adapter.*rs"),
    ],
    ids=["dora", "merged", "training", "deleted"],
)
def test_what_peft_refuses_is_refused_by_name(model, spoil, names, message):
    spoil(model)
    with pytest.raises(ValueError, match=message):
        logits(model, names)


def test_a_failed_call_leaves_nothing_behind(model, applies):
    ids = prompts(model, 2)
    before = model(ids).logits
    with pytest.raises(ValueError, match="Length of `adapter_names`"):
        model(ids, adapter_names=NAMES)
    assert torch.equal(model(ids).logits, before)
    assert_matches(model)
    assert applies


def test_restore_undoes_any_number_of_accelerates(model, applies):
    keys = list(model.state_dict())
    assert restore(restore(accelerate(model))) is model
    logits(model)
    assert not applies
    assert list(model.state_dict()) == keys


def test_restore_frees_the_stacks_at_once(model, monkeypatch):
    with monkeypatch.context() as patch:
        applies = record_calls(patch, "lora_apply")
        logits(model)
    stack = weakref.ref(applies[0][1].a[0])
    applies.clear()
    restore(model)
    assert stack() is None


@pytest.mark.parametrize("removal", ["delete_adapter", "unload", "merge_and_unload"])
def test_a_removed_adapter_is_freed_at_once(model, removal):
    twin = copy.deepcopy(model)
    for each in (twin, model):
        logits(each), logits(each)
        weight = weakref.ref(q_proj(each).lora_A["plain"].weight)
        each.delete_adapter("plain") if removal == "delete_adapter" else getattr(each, removal)()
        gc.collect()
        assert weight() is None


def test_a_copy_is_accelerated_and_independent(model, applies):
    before = logits(model)
    twin = copy.deepcopy(model)
    edit(twin, None)
    applies.clear()
    assert_matches(twin)
    assert applies
    assert torch.equal(logits(model), before)


def test_accelerate_logs_what_it_replaced(model, caplog):
    model.add_adapter("words", support.lora(target_modules=["embed_tokens"]))
    with caplog.at_level(logging.INFO, "tilewright"):
        accelerate(model)
    assert "serves 14 linear layers, PEFT keeps 1 Embedding" in caplog.text


def test_accelerate_refuses_what_it_does_not_know(model):
    base = llama("cpu", torch.float32)
    with pytest.raises(TypeError, match=r"must be a peft\.PeftModel, got LlamaForCausalLM"):
        accelerate(base)
    with pytest.raises(TypeError, match="got IA3Config"):
        accelerate(peft.get_peft_model(base, peft.IA3Config()))
    with pytest.raises(ValueError, match=r"backend must be .* got 'fast'"):
        accelerate(model, backend="fast")


def test_the_example_runs(tmp_path, monkeypatch, capsys, applies):
    llama("cpu", torch.float32).save_pretrained(tmp_path)
    vocabulary = {f"w{i}": i for i in range(support.VOCABULARY)}
    words = tokenizers.models.WordLevel(vocabulary, unk_token="w3")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words))
    tokenizer.save_pretrained(tmp_path)
    monkeypatch.setattr(sys, "argv", ["multi_lora", "--model", str(tmp_path), "--new-tokens", "2"])
    runpy.run_path(str(Path(__file__).parents[3] / "examples/multi_lora.py"), run_name="__main__")
    assert capsys.readouterr().out.count("__base__") == 2
    assert applies


def test_the_step_benchmark_compares_like_with_like(capsys):
    small = ["--width=128", "--layers=1", "--adapters=2", "--repeats=1"]
    peft_step.main([*small, "--backend=torch"])
    differ, move = map(float, re.findall(r"by (\S+\d)", capsys.readouterr().out))
    assert differ < move / 5


def test_smollm2(device, tmp_path):
    if device.type != "cpu":
        pytest.skip("the pretrained model is checked on the CPU")
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
        base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    donor = adapt(base)
    donor.save_pretrained(tmp_path)
    model = peft.PeftModel.from_pretrained(donor.unload(), tmp_path / "plain", "plain")
    for adapter in ("rs", "patterned"):
        model.load_adapter(tmp_path / adapter, adapter)
    texts = ["The capital of France is", "Two plus two", "Once upon a time", "Hi", "A poem:"]
    batch = {**tokenizer(texts, return_tensors="pt", padding=True), "adapter_names": NAMES}

    def run(model):
        with torch.no_grad():
            return model(**batch).logits, model.generate(**batch, max_new_tokens=3, do_sample=False)

    expected, expected_tokens = run(model)
    got, tokens = run(accelerate(model))
    assert support.worst_row(got, expected) < 1e-3
    assert torch.equal(tokens, expected_tokens)


def test_bf16_at_llama_3_8b_sizes_on_a_gpu(device, backend, applies):
    """Both sides round a lot, so each is held against PEFT in fp32. A CPU takes small layers."""
    on_cpu = device.type == "cpu"
    if on_cpu and backend != "torch":
        pytest.skip("Triton's interpreter cannot multiply bf16")
    adapters = support.ADAPTERS | {f"more_{n}": {"r": 16, "lora_alpha": 16} for n in range(5)}
    sizes = support.TINY if on_cpu else support.LLAMA_8B
    model = adapt(llama(device, torch.bfloat16, sizes), adapters)
    names = ([*adapters, "__base__"] * 4)[:32]
    exact = copy.deepcopy(model).float()
    for length in (1, 3 if on_cpu else 70):
        truth = logits(exact, names, length)
        theirs = support.worst_row(logits(restore(model), names, length), truth)
        ours = support.worst_row(logits(accelerate(model, backend=backend), names, length), truth)
        assert ours < 2 * theirs
        assert support.worst_row(logits(exact, names[1:] + names[:1], length), truth) > 10 * theirs
    assert len(applies) == 2 * ADAPTED
