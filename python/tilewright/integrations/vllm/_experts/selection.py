"""Puts our experts into vLLM's oracles, which choose the kernels of each layer as it is built."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.fused_moe.oracle import fp8, unquantized
from vllm.model_executor.layers.quantization.utils import quant_utils

from tilewright.integrations.vllm._experts import obstacles, trial
from tilewright.integrations.vllm._experts.kernels import Experts, sends_tokens

_BLOCK_FP8 = quant_utils.kFp8Static128BlockSym, quant_utils.kFp8Dynamic128Sym

_differences: dict[object, str | None] = {}  # by all that a trial vouches for


class TilewrightExperts(Experts):
    @wraps(TritonExperts.__init__)  # vLLM reads the parameters
    def __init__(self, moe_config: Any, quant_config: Any, **options: Any) -> None:
        super().__init__(moe_config, quant_config, **options)
        is_fp8 = quant_config.quant_dtype is not None
        self.fixed_obstacle = obstacles.in_weights(self) or obstacle_to(moe_config, is_fp8)
        if obstacles.in_layer(moe_config, is_fp8=False):
            self.__class__ = TritonExperts  # some of vLLM's own fast paths ask for this very class


def install(patch: Callable[[object, str, object], None]) -> None:
    _differences.clear()
    for oracle in fp8, unquantized:
        patch(oracle, "backend_to_kernel_cls", partial(_with_ours, oracle.backend_to_kernel_cls))
    patch(fp8, "_get_priority_backends", partial(_with_ours_first, fp8._get_priority_backends))


def obstacle_to(config: Any, is_fp8: bool) -> str | None:
    if why := obstacles.in_layer(config, is_fp8):
        return why
    kind = config.in_dtype, config.activation, is_fp8
    if kind not in _differences:
        _differences[kind] = trial.difference(config, is_fp8)
    return _differences[kind]


def obstacle_to_loaded(layer: Any) -> str | None:
    kernel = layer.quant_method.moe_kernel
    chosen = layer.quant_method if kernel is None else kernel.fused_experts
    if isinstance(chosen, Experts):
        return chosen.obstacle
    why = obstacles.in_layer(layer.moe_config, is_fp8=False)
    return why or f"vLLM runs them on {type(chosen).__name__}"


def _with_ours(classes: Callable[..., list[type]], *args: Any, **kwargs: Any) -> list[type]:
    return [TilewrightExperts if k is TritonExperts else k for k in classes(*args, **kwargs)]


def _with_ours_first(
    ranking: Callable[..., list[Any]], moe_config: Any, *args: Any, **kwargs: Any
) -> list[Any]:
    """Only in fp8 are we far enough ahead of Triton to displace what vLLM prefers to it."""
    backends = ranking(moe_config, *args, **kwargs)
    if args != _BLOCK_FP8 or sends_tokens(moe_config) or obstacle_to(moe_config, is_fp8=True):
        return backends
    return sorted(backends, key=lambda backend: backend.name != "TRITON")
