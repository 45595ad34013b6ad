"""All that the plug-in changes in vLLM, each change with its undoing.

This runs in every process of a server, before workers are forked or given their device. vLLM's
delta rule initialises CUDA when it is imported, so we import no layer until vLLM itself does.
"""

import logging
from contextlib import ExitStack
from typing import Any

import vllm
from vllm import envs
from vllm.config import get_current_vllm_config_or_none
from vllm.model_executor.custom_op import CustomOp, op_registry_oot
from vllm.platforms import current_platform

import tilewright
from tilewright._runtime import modes
from tilewright.integrations._checks import require_release
from tilewright.integrations.vllm._delta_rule import Prefill
from tilewright.integrations.vllm._punica import Punica
from tilewright.integrations.vllm._ranks import track

_RELEASES = ("0.33",)
_WRAPPER = "tilewright.integrations.vllm._wrapper.TilewrightPunicaWrapper"
_DELTA_RULE = "ChunkGatedDeltaRule"
_DELTA_RULE_HOME = "vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn"

_log = logging.getLogger("vllm.tilewright")  # vLLM shows only its own loggers
_undo = ExitStack()
_patched: set[str] = set()


def install() -> None:
    require_release("TILEWRIGHT_VLLM", "vllm", vllm.__version__, _RELEASES)
    if _patched:
        return
    if not (current_platform.is_cuda() or current_platform.is_cpu()):
        _log.warning("tilewright replaced nothing on %s", type(current_platform).__name__)
        return
    _patch(current_platform, "get_punica_wrapper", _get_punica_wrapper)
    _patch(CustomOp, "__init_subclass__", classmethod(_on_new_op))
    for op in CustomOp.__subclasses__():
        _replace_if_delta_rule(op)

    # These variables key vLLM's cache of compiled models, which must not mix its kernels and ours.
    envs.environment_variables["TILEWRIGHT_VLLM"] = lambda: tilewright.__version__
    _undo.callback(envs.environment_variables.pop, "TILEWRIGHT_VLLM")
    if envs.VLLM_BATCH_INVARIANT:
        _undo.callback(tilewright.set_batch_invariant, modes.batch_invariant)
        tilewright.set_batch_invariant(True)
    _log.info("tilewright replaced the punica wrapper and %s", _DELTA_RULE)


def uninstall() -> None:
    _undo.close()
    _patched.clear()


def _patch(owner: object, name: str, value: object) -> None:
    if name in vars(owner):
        _undo.callback(setattr, owner, name, vars(owner)[name])
    else:
        _undo.callback(delattr, owner, name)
    setattr(owner, name, value)
    _patched.add(name)


def _get_punica_wrapper() -> str:
    """Also has layers report their ranks from the moment that they are given our wrapper."""
    from vllm.lora import layers
    from vllm.lora.layers.base_linear import BaseLinearLayerWithLoRA

    # A drafter may share a LoRA layer with its target, and replay small graphs under the target's
    # longer mapping. Our kernels would then write past the rows that were captured.
    config = get_current_vllm_config_or_none()
    if config is not None and config.speculative_config is not None:
        _log.warning("left to vLLM: LoRA under speculative decoding")
        return type(current_platform).get_punica_wrapper()

    if "set_mapping" not in _patched:
        original = layers.BaseLayerWithLoRA.set_mapping
        dense = (
            BaseLinearLayerWithLoRA,
            layers.LogitsProcessorWithLoRA,
            layers.VocabParallelEmbeddingWithLoRA,
        )

        def set_mapping(layer: Any, punica_wrapper: Any) -> None:
            original(layer, punica_wrapper)
            known = isinstance(layer, dense) and hasattr(layer, "lora_b_stacked")
            if known and isinstance(punica_wrapper, Punica):
                track(layer)

        _patch(layers.BaseLayerWithLoRA, "set_mapping", set_mapping)
    return _WRAPPER


def _on_new_op(op: Any, /, **options: Any) -> None:
    super(CustomOp, op).__init_subclass__(**options)
    _replace_if_delta_rule(op)


def _replace_if_delta_rule(op: Any) -> None:
    if (op.__module__, op.__name__) != (_DELTA_RULE_HOME, _DELTA_RULE):
        return
    if _DELTA_RULE in op_registry_oot:
        _log.warning("left to another plug-in: %s", _DELTA_RULE)
        return
    op.register_oot(type(f"Tilewright{_DELTA_RULE}", (Prefill, op), {}))
    _undo.callback(op_registry_oot.pop, _DELTA_RULE)
