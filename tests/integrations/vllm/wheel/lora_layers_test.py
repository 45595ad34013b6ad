"""vLLM's linear layers on `lora_linear`, and its experts on `lora_moe_apply`, against fp64."""

import os
import subprocess
import sys
from collections import Counter

import pytest
import torch

from tests.integrations.vllm.wheel import lora_layers as cases
from tests.integrations.vllm.wheel.lora_layers import (
    DENSE,
    EXPERT_LAYOUTS,
    MAX_TOKENS,
    TOKEN_IDS,
    WIDTH,
    Dense,
    Routed,
    assert_right,
    assign,
    configured,
)
from tests.integrations.vllm.wheel.support import DTYPE, load_model

# isort: split
from vllm import envs
from vllm.lora.layers import RowParallelLinearWithLoRA
from vllm.lora.ops.triton_ops import LoRAKernelMeta
from vllm.lora.punica_wrapper.punica_gpu import PunicaWrapperGPU
from vllm.model_executor.layers.fused_moe.experts import lora_experts_mixin
from vllm.model_executor.layers.linear import RowParallelLinear, UnquantizedLinearMethod

from kernels.workload import relative_error
from tilewright._runtime import modes
from tilewright.integrations.vllm._lora import experts, linear

pytest_plugins = ["tests.integrations.support", "tests.integrations.vllm.wheel.support"]
pytestmark = pytest.mark.usefixtures("interpreter_only_if_forced", "engine")


@pytest.fixture
def setting(plugin, monkeypatch):
    cases.stand_in(monkeypatch.setattr)
    with configured() as config_and_wrapper:
        yield config_and_wrapper


def ops(calls):
    return [name for name, _ in calls if name != "lora_plan_update"]


@pytest.mark.parametrize("name", DENSE)
def test_a_plain_layer_is_one_op(setting, name, calls, log):
    case, before = Dense(name, *setting), envs.compile_factors()
    load_model(case.layer)
    assert "runs LoRA with its GEMM in 1 layer. Left" in log("INFO")[-1]
    assert envs.compile_factors() != before
    calls.clear()
    assert_right(case, setting[1])
    assert ops(calls)[0] == "lora_linear"
    assert dict(calls)["lora_linear"].ranks[0].tolist() == [16, 16, 6, 8]


def test_a_layer_traced_once_serves_idle_padded_and_batched_steps(setting):
    case, wrapper = Dense("qkv", *setting), setting[1]
    load_model(case.layer)
    torch.compiler.reset()
    no_guards = {"guard_filter_fn": torch.compiler.skip_all_guards_unsafe}
    compiled = torch.compile(case.layer, fullgraph=True, options=no_guards)
    for step, (ids, rows) in enumerate([((0,) * 5, 5), (TOKEN_IDS, 16), ((9,), 1), ((0, 0), 2)]):
        assign(wrapper, ids)
        x = torch.randn(1, rows, WIDTH).to(DTYPE)
        if step == 0:
            torch._dynamo.mark_dynamic(x, 1)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            (got,), _ = compiled(x)
        assert relative_error(got, case.expected(x[0], (*ids, *[0] * rows)[:rows])) < 2e-3


def quantised(case, patch):
    case.base.quant_method.__class__ = type("Quantised", (UnquantizedLinearMethod,), {})


def own_forward(case, patch):
    case.base.__class__ = type("Own", (RowParallelLinear,), {"forward": None})


def offloaded(case, patch):
    case.base.weight._vllm_is_uva_offloaded = True


def another_dtype(case, patch):
    patch(linear, "DTYPES", {torch.bfloat16})


def another_gemm(case, patch):
    patch(linear, "GEMMS", {"default_unquantized_gemm"})


def batch_invariant(case, patch):
    patch(modes, "batch_invariant", True)


@pytest.mark.parametrize(
    "change",
    [quantised, own_forward, offloaded, another_dtype, another_gemm, batch_invariant],
)
def test_any_other_layer_keeps_its_own_gemm(setting, change, monkeypatch, calls, log):
    case = Dense("row", *setting)
    change(case, monkeypatch.setattr)
    load_model(case.layer)
    calls.clear()
    assert_right(case, setting[1])
    assert ops(calls) == ["lora_apply"]
    assert "runs LoRA in 1 layer. Left" in log("INFO")[-1]
    assert not log("WARNING")


def test_without_our_cuda_gemm_a_layer_keeps_torchs(setting, calls, log):
    case, wrapper = Dense("row", *setting), setting[1]
    wrapper.linear_backend = "cuda"
    load_model(case.layer)
    (warning,) = log("WARNING")
    assert "the GEMMs of LoRA layers to vLLM: lora_linear: the cuda back end cannot" in warning
    calls.clear()
    assert_right(case, wrapper)
    assert ops(calls) == ["lora_apply"]


def test_a_release_whose_layer_does_more_keeps_its_gemm(setting, monkeypatch, log):
    original = RowParallelLinearWithLoRA.apply
    monkeypatch.setattr(RowParallelLinearWithLoRA, "apply", lambda *args: 2 * original(*args))
    load_model(Dense("row", *setting).layer)
    (warning,) = log("WARNING")
    assert "RowParallelLinearWithLoRA.apply differs from ours by 50%" in warning
    assert "runs LoRA in 1 layer. Left" in log("INFO")[-1]


@pytest.mark.parametrize("layout", EXPERT_LAYOUTS)
def test_experts_take_one_sort_and_none_of_vllms(setting, layout, monkeypatch, calls, log):
    case = Routed(layout, *setting)
    load_model(case.layer)
    assert "runs LoRA on experts in 1 layer. Left" in log("INFO")[-1]
    monkeypatch.setattr(LoRAKernelMeta, "prepare_tensors", None)  # it syncs
    calls.clear()
    assert_right(case, setting[1])
    assert ops(calls) == ["lora_moe_plan_update", "lora_moe_apply", "lora_moe_apply"]
    assert [call.ranks.tolist() for _, call in calls[-2:]] == [[16, 16, 6, 8], [14, 16, 4, 6]]


def test_experts_follow_padded_shorter_and_idle_steps(setting, calls):
    case, wrapper = Routed("three matrices", *setting), setting[1]
    for ids, rows in [((7,) * MAX_TOKENS, MAX_TOKENS), (TOKEN_IDS, 12), (TOKEN_IDS, 3)]:
        assert_right(case, wrapper, ids, rows)
    calls.clear()
    assert_right(case, wrapper, (0, 0), 2)
    assert not ops(calls)


def test_experts_serve_the_adapters_of_tokens_from_other_ranks(setting):
    """Under data parallelism, each rank sends its slots along with its tokens."""
    case, wrapper = Routed("three matrices", *setting), setting[1]
    context = case.layer._moe_kernel.fused_experts._lora_context
    assign(wrapper, TOKEN_IDS)
    sent = context.punica_wrapper.token_mapping_meta.token_lora_mapping[: len(TOKEN_IDS)]
    context.local_token_lora_mapping = sent.clone()
    assign(wrapper, (0,))
    x = torch.randn(len(TOKEN_IDS), WIDTH).to(DTYPE)
    assert relative_error(case(x), case.expected(x, TOKEN_IDS)) < 5e-3


def other_arithmetic(patch):
    original = PunicaWrapperGPU.add_lora_w2
    patch(PunicaWrapperGPU, "add_lora_w2", lambda s, y, x, *a, **k: original(s, y, 2 * x, *a, **k))
    return "add_lora_w2 differs from ours"


def a_new_keyword(patch):
    def apply(self, context, **options):
        context.punica_wrapper.add_lora_w13(**options, row_scales=None)

    patch(lora_experts_mixin.LoRAExpertsMixin, "apply_w13_lora", apply)
    return "unexpected keyword argument 'row_scales'"


def unknown_kernels(patch):
    patch(experts, "_KERNELS", set())
    return "the experts run on TritonExperts"


@pytest.mark.parametrize("change", [other_arithmetic, a_new_keyword, unknown_kernels])
def test_experts_that_we_cannot_serve_get_vllms_wrapper(setting, change, monkeypatch, log):
    difference, wrapper = change(monkeypatch.setattr), setting[1]
    layers = [Routed("three matrices", *setting).layer for _ in range(2)]
    load_model(*layers)
    (warning,) = log("WARNING")
    assert difference in warning
    assert "Left to vLLM: LoRA on experts in 2 layers (" in log("INFO")[-1]
    assert layers[1]._moe_kernel.fused_experts._lora_context.punica_wrapper is wrapper
    assert isinstance(wrapper.token_mapping_meta, LoRAKernelMeta)


def test_two_ranks(tmp_path):
    environment = os.environ | {"PYTHONPATH": ":".join(sys.path), "TILEWRIGHT_VLLM": "1"}
    logs = [tmp_path / f"rank{rank}" for rank in range(2)]
    ranks = []
    try:
        for rank, log in enumerate(logs):
            command = [sys.executable, "-m", cases.__name__, str(rank), tmp_path / "store"]
            with log.open("w") as output:
                ranks.append(subprocess.Popen(command, env=environment, stdout=output))
        assert [rank.wait(timeout=600) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    for log in logs:
        lines = log.read_text().splitlines()
        assert Counter(line.split(", ", 2)[2] for line in lines if line.startswith("passed:")) == {
            "split, LoRA with its GEMM, None": 4,
            "fully sharded, LoRA, None": 4,
            "split, LoRA on experts, None": 4,
            "dealt out, LoRA on experts, None": 4,
        }
        assert "left:, LoRA on experts, it is fully sharded" in lines
