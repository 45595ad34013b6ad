"""A vLLM plug-in that lets its CUDA wheel serve on a CPU, by the paths that it takes on a GPU.

The wheel has no compiled CPU kernels, so PyTorch stands in for them. Triton's run interpreted.
"""

import functools
import runpy
from itertools import pairwise
from unittest import mock

import numpy
import torch
from torch._inductor import config as inductor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from triton.runtime.interpreter import ASTTransformer

from kernels.gated_delta_rule.reference import gated_delta_rule
from kernels.gemm.experts_reference import gated_activation
from kernels.gemm.quantize_reference import quantize_fp8
from tests.harness.interpreter import count_in_tensors
from tests.integrations.vllm.linear_stand_ins import (
    stand_in_for_dequantising,
    stand_in_for_quantised_layers,
)
from tilewright._runtime import triton_support

ENTRY_POINT = f"[vllm.general_plugins]\nstand_ins = {__name__}:register\n"
_GPU_WRAPPER = "vllm.lora.punica_wrapper.punica_gpu.PunicaWrapperGPU"


def register():
    from vllm import envs
    from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
    from vllm.model_executor.determinism import batch_invariant
    from vllm.model_executor.layers import utils
    from vllm.platforms import current_platform
    from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend, ops
    from vllm.v1.sample.ops import topk_topp_sampler

    triton_support.INTERPRETING = False  # our ops take the torch back end, which is far quicker
    ASTTransformer.visit_For = count_in_tensors
    numpy.nanargmax = numpy.argmax  # a profiling run samples from memory that nothing has written
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    torch.ops._C.greedy_argmax = lambda logits: logits.argmax(-1)
    CPUAttentionBackend.supports_batch_invariance = classmethod(lambda _: True)
    ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    ops.cpu_attn_reshape_and_cache = _store
    ops.cpu_attention_with_kv_cache = _attend
    topk_topp_sampler.apply_top_k_top_p_cpu = topk_topp_sampler.apply_top_k_top_p_pytorch
    utils.dispatch_cpu_unquantized_gemm = plain_linear
    batch_invariant.enable_batch_invariant_mode = lambda: None  # its kernels would be interpreted
    FixFunctionalizationPass.__call__ = lambda *_: None  # it looks for the missing kernels
    inductor.cpp.vec_isa_ok = inductor.cpp_cache_precompile_headers = False  # slow to set up

    platform = type(current_platform)
    platform.get_punica_wrapper = classmethod(lambda _: _GPU_WRAPPER)
    platform.check_and_update_config = _keeping_compilation(platform.check_and_update_config)

    from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn as qwen

    layer = qwen.QwenGatedDeltaNetAttention
    layer.forward_cpu = lambda self, hidden_states: self.forward_cuda(hidden_states)
    layer._warmup_prefill_kernels = lambda *_: None
    stand_in_for_delta_net(setattr)
    stand_in_for_experts(setattr)
    stand_in_for_quantised_layers(setattr)
    if envs.VLLM_BATCH_INVARIANT:
        stand_in_for_dequantising(setattr)
        round_alike_in_any_batch(setattr)
    fuse_linear_layers_here(setattr)


def fuse_linear_layers_here(patch):
    """The plug-in leaves the CPU's own GEMM alone, and the interpreter has no bf16."""
    from tilewright.integrations.vllm._lora import linear, punica

    patch(punica.Punica, "linear_backend", "torch")
    patch(linear, "GEMMS", {"cpu_unquantized_gemm"})
    patch(linear, "DTYPES", {torch.float16})


def round_alike_in_any_batch(patch):
    """As our kernels do. The fp32 products of our `torch` back ends follow the number of rows."""
    from tilewright.ops.gemm import torch as gemm
    from tilewright.ops.lora import torch as lora

    def widened(function):
        def run(*arguments, **options):
            with _ProductsInFp64():
                return function(*arguments, **options)

        return run

    for module, name in (gemm, "_product"), (lora, "_hidden"), (lora, "_write_slices"):
        patch(module, name, widened(getattr(module, name)))


class _ProductsInFp64(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.matmul:
            return function(*(one.double() for one in args)).to(args[0].dtype)
        return function(*args, **kwargs or {})


def stand_in_for_experts(patch):
    """For the kernels that `TritonExperts` launches on the base weights, and for a Hopper."""
    from vllm.model_executor.layers.fused_moe import utils
    from vllm.model_executor.layers.fused_moe.experts import triton_moe
    from vllm.model_executor.layers.fused_moe.oracle import fp8, unquantized
    from vllm.platforms import current_platform

    from tilewright.integrations.vllm._experts import kernels, obstacles

    def assign(topk_ids, config, tokens, top_k, experts, expert_map, **_):
        return None, topk_ids if expert_map is None else expert_map[topk_ids], None

    def activate(self, activation, output, rows, **_):
        gate, *up = rows.split(output.shape[-1], dim=-1)
        exactness = "tanh" if "tanh" in activation.value else "none"
        is_gelu = "gelu" in activation.value
        gate = functional.gelu(gate, approximate=exactness) if is_gelu else functional.silu(gate)
        output.copy_(gate * (up[0] if up else 1))

    def quantize_gated(rows, **_):
        return _quantize(gated_activation(rows, "silu"))

    patch(torch.accelerator, "current_device_index", lambda: 0)  # 0.36 tunes its LoRA by it
    patch(triton_moe, "_prepare_expert_assignment", assign)
    patch(triton_moe, "invoke_fused_moe_triton_kernel", _multiply_by_experts)
    patch(triton_moe.TritonExperts, "_supports_current_device", staticmethod(lambda: True))
    patch(triton_moe.TritonExperts, "activation", activate)
    patch(triton_moe.TritonExperts, "moe_sum", lambda _, rows, out, *__: out.copy_(rows.sum(1)))

    patch(type(current_platform), "supports_fp8", classmethod(lambda _: True))
    patch(utils, "per_token_group_quant_fp8", _quantize)
    patch(triton_moe.ops, "silu_and_mul_per_block_quant", quantize_gated)
    patch(obstacles, "has_hopper", lambda: True)
    patch(kernels.Experts, "backend", "torch")
    for oracle, kinds in (fp8, fp8.Fp8MoeBackend), (unquantized, unquantized.UnquantizedMoeBackend):
        patch(oracle, "_get_priority_backends", functools.partial(_rank, kinds))


def _rank(kinds, *_):
    """As on a GPU, where others may come before Triton."""
    return [
        kinds[name]
        for name in ("FLASHINFER_CUTLASS", "TRITON", "VLLM_CUTLASS", "BATCHED_VLLM_CUTLASS")
        if name in kinds.__members__
    ]


def _quantize(rows, *_, **__):
    codes, scales = quantize_fp8(rows)
    return codes.to(torch.float8_e4m3fn), scales


def _multiply_by_experts(x, weights, y, *others, **_):
    """Pairs whose expert is on another rank get zeros."""
    x_scales, weight_scales, routes, _, experts, _, weighted, top_k, *_ = others
    if x_scales is not None:
        x = x.float() * x_scales.repeat_interleave(128, 1)
        weights = weights.float() * weight_scales.repeat_interleave(128, 1).repeat_interleave(
            128, 2
        )
    x, y = x.repeat_interleave(top_k, dim=0).float(), y.zero_().view(-1, y.shape[-1])
    scales = routes.view(-1, 1) if weighted else x.new_ones(len(x), 1)
    for expert, weight in enumerate(weights):
        pairs = experts.view(-1) == expert
        y[pairs] = (scales[pairs] * x[pairs] @ weight.float().T).to(y.dtype)


def stand_in_for_delta_net(patch):
    """Sends vLLM's prefill the way that it takes on Hopper, with the oracle for FlashInfer."""
    from flashinfer import gdn_prefill
    from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn as qwen
    from vllm.third_party.flash_linear_attention.ops import fused_recurrent
    from vllm.triton_utils import tl

    from tilewright.integrations.vllm._delta_net.layer import DeltaNet

    patch(qwen, "_resolve_gdn_prefill_backend", lambda config: ("auto", "flashinfer"))
    patch(gdn_prefill, "chunk_gated_delta_rule", _prefill)
    patch(qwen, "causal_conv1d_update", _triton_convolution())
    # The interpreter replaces `tl.exp` as a kernel starts, too late for an alias.
    patch(fused_recurrent, "exp", lambda x: tl.exp(x))
    patch(DeltaNet, "backend", "torch")


def _prefill(q, k, v, g, beta, initial_state, cu_seqlens, state_checkpoints, **options):
    """From vLLM 0.36 on it works in a pool, where row -1 holds zeros."""
    assert state_checkpoints is None, "a step with checkpoints stayed with vLLM"
    rows, states = options.get("state_indices"), initial_state
    if rows is not None:
        states = initial_state[rows].where(rows[:, None, None, None] >= 0, 0)
    inputs = (tensor[None] for tensor in (q, k, v, g.log(), beta))
    (o,), states = gated_delta_rule(*inputs, states, bounds=cu_seqlens.tolist(), state_v_first=True)
    if rows is not None:
        initial_state[options["output_state_indices"]] = states.float()
    out = options.get("output")
    return o.to(v.dtype) if out is None else out.copy_(o), states.float()


@functools.cache
def _triton_convolution():
    """The one that a GPU decodes with. On a CPU, its module puts a compiled one in its place."""
    from vllm.model_executor.layers.mamba.ops import causal_conv1d
    from vllm.platforms import current_platform

    with mock.patch.object(current_platform, "is_cpu", return_value=False):
        return runpy.run_path(causal_conv1d.__file__)["causal_conv1d_update"]


def _keeping_compilation(update_config):
    """The CPU platform would compile less than a GPU does, and nothing with LoRA."""

    def update(platform, config):
        mode = config.compilation_config.mode
        update_config(config)
        config.compilation_config.mode = mode

    return classmethod(update)


def plain_linear(layer, remove_weight):
    """Here and in attention, sums in fp64 round alike in any batch."""
    layer.cpu_linear = lambda x, weight, bias: functional.linear(
        x.double(), weight.double(), None if bias is None else bias.double()
    ).to(x.dtype)


def _store(key, value, key_cache, value_cache, slots, *_, **__):
    live, page = (slots >= 0).nonzero()[:, 0], key_cache.shape[2]
    for cache, rows in ((key_cache, key), (value_cache, value)):
        cache[slots[live] // page, :, slots[live] % page] = rows[live]


def _attend(
    query, key_cache, value_cache, output, query_start_loc, seq_lens, block_table, **options
):
    page = key_cache.shape[2]
    for sequence, (start, end) in enumerate(pairwise(query_start_loc.tolist())):
        length, pages = int(seq_lens[sequence]), block_table[sequence]
        if start == end:
            continue
        keys, values = (
            cache[pages[: -(-length // page)]].transpose(0, 1).flatten(1, 2)[:, :length].double()
            for cache in (key_cache, value_cache)
        )
        visible = torch.ones(end - start, length, dtype=torch.bool).tril(length - (end - start))
        output[start:end] = functional.scaled_dot_product_attention(
            query[start:end].transpose(0, 1).double(),
            keys,
            values,
            visible,
            scale=options["scale"],
            enable_gqa=True,
        ).transpose(0, 1)
