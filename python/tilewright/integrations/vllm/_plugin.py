"""All that the plug-in changes in vLLM, each change with its undoing.

This runs in every process of a server, before workers are forked or given their device. vLLM's
delta net initialises CUDA when it is imported, so we import no layer until vLLM itself does.
"""

from functools import partial
from typing import Any

import torch
from vllm import envs
from vllm.config import set_current_vllm_config
from vllm.platforms import current_platform

import tilewright
from tilewright._runtime import modes
from tilewright.integrations._compatibility import Incompatible
from tilewright.integrations._patches import Patches
from tilewright.integrations._trial import descendants
from tilewright.integrations.vllm._delta_net import layer as delta_net
from tilewright.integrations.vllm._indexer import layers as indexer
from tilewright.integrations.vllm._kda import layers as kda
from tilewright.integrations.vllm._linear import judging
from tilewright.integrations.vllm._lora.punica import Punica
from tilewright.integrations.vllm._lora.reordered import (
    follow_fast_prefill,
    unless_towers_have_lora,
)
from tilewright.integrations.vllm._qknorm import layers as qknorm
from tilewright.integrations.vllm._report import report
from tilewright.integrations.vllm._summary import summarise

_WRAPPER = "tilewright.integrations.vllm._lora.wrapper.TilewrightPunicaWrapper"
_DELTA_NET = "QwenGatedDeltaNetAttention"

_patches = Patches()


def install() -> None:
    if _patches.names:
        return
    if not (current_platform.is_cuda() or current_platform.is_cpu()):
        report.warn_once("everything", f"its platform is {type(current_platform).__name__}")
        return
    _patches.patch(current_platform, "get_punica_wrapper", _get_punica_wrapper)
    report.obstacle_to("the delta net", _watch_for_delta_net)
    report.obstacle_to("the delta net", _watch_for_schedulers)
    report.obstacle_to("the loaded model", _look_at_loaded_models)

    # These variables key vLLM's cache of compiled models, which must not mix its kernels and ours.
    envs.environment_variables["TILEWRIGHT_VLLM"] = _what_we_compile
    _patches.callback(envs.environment_variables.pop, "TILEWRIGHT_VLLM")
    if envs.VLLM_BATCH_INVARIANT:
        _patches.callback(tilewright.set_batch_invariant, modes.batch_invariant)
        tilewright.set_batch_invariant(True)


def uninstall() -> None:
    _patches.close()
    report.clear()
    judging.tried.clear()


def _what_we_compile() -> str:
    """vLLM reads this once the model is loaded, when every trial is over."""
    fused, missing = sorted(report.fused), sorted(report.differences)
    products = sorted(report.products)
    return f"{tilewright.__version__} with {fused} fused, {products} multiplied, without {missing}"


def _get_punica_wrapper() -> str:
    if "__setattr__" in _patches.names or not report.obstacle_to("LoRA", _take_over_lora):
        return _WRAPPER
    return type(current_platform).get_punica_wrapper()


def _take_over_lora() -> None:
    """Also watches for layers being given our wrapper, which not all do in `set_mapping`."""
    from vllm.lora.layers import BaseLayerWithLoRA
    from vllm.v1.worker.encoder_cudagraph import EncoderCudaGraphManager

    from tilewright.integrations.vllm._lora import adoption, wrapper

    device = torch.empty(0, device=current_platform.device_type).device
    wrapper.require_compatible(device)
    original, supports = BaseLayerWithLoRA.__setattr__, EncoderCudaGraphManager.supports_modality

    def set_attribute(layer: Any, name: str, value: object) -> None:
        original(layer, name, value)
        if name == "punica_wrapper" and isinstance(value, Punica):
            adoption.adopt(layer)

    _patches.patch(BaseLayerWithLoRA, "__setattr__", set_attribute)
    _patches.patch(EncoderCudaGraphManager, "supports_modality", unless_towers_have_lora(supports))


def _watch_for_delta_net() -> None:
    """Registers our subclass as soon as vLLM has defined its own."""
    from vllm.model_executor.custom_op import PluggableLayer

    def consider(layer: Any) -> None:
        if layer.__name__ == _DELTA_NET:
            report.obstacle_to("the delta net", partial(_replace_delta_net, layer))

    def on_new_layer(layer: Any, /, **options: Any) -> None:
        super(PluggableLayer, layer).__init_subclass__(**options)
        consider(layer)

    _patches.patch(PluggableLayer, "__init_subclass__", classmethod(on_new_layer))
    for layer in list(descendants(PluggableLayer)):
        consider(layer)


def _replace_delta_net(layer: Any) -> None:
    from vllm.model_executor.custom_op import op_registry_oot

    if _DELTA_NET in op_registry_oot:
        raise Incompatible(f"another plug-in has replaced {_DELTA_NET}")
    layer.register_oot(delta_net.subclass(layer))
    _patches.callback(op_registry_oot.pop, _DELTA_NET)


def _watch_for_schedulers() -> None:
    from vllm.v1.core.sched.scheduler import Scheduler

    from tilewright.integrations.vllm._delta_net import scheduler

    _patches.patch(Scheduler, "__init__", scheduler.adopting(Scheduler.__init__))


def _look_at_loaded_models() -> None:
    """Every executor loads its model through this class, which passes the call to its worker."""
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    original = vars(WorkerWrapperBase).get("load_model")

    def load_model(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        load = partial(original, wrapper) if original else wrapper.worker.load_model
        if "process_weights_after_loading" not in _patches.names:
            report.obstacle_to("int4 products", _watch_for_int4)
        if "backend_to_kernel_cls" not in _patches.names:
            report.obstacle_to("the choice of experts", _offer_experts)
        result = load(*args, **kwargs)
        model = wrapper.worker.get_model()
        follow_fast_prefill(model)
        with set_current_vllm_config(wrapper.vllm_config):
            report.obstacle_to("fp8 and int8 products", partial(_take_over_8_bits, model))
            if envs.VLLM_BATCH_INVARIANT:
                report.obstacle_to("unquantised products", partial(_take_over_16_bits, model))
            report.products = judging.served(model)
            _fuse_linear_layers(model)
            report.obstacle_to(qknorm.PART, partial(qknorm.take_over, model))
            delta_net.take_over(model)
            kda.adopt(model, _patches.patch)
            indexer.adopt(model, _patches)
            if envs.VLLM_BATCH_INVARIANT:
                report.obstacle_to("norms and activations", partial(_take_over_rowwise, model))
            summarise(model)
        return result

    _patches.patch(WorkerWrapperBase, "load_model", load_model)


def _watch_for_int4() -> None:
    from vllm.model_executor.kernels.linear import MacheteLinearKernel as Machete

    from tilewright.integrations.vllm._linear.four_bit import adopting

    _patches.patch(
        Machete, "process_weights_after_loading", adopting(Machete.process_weights_after_loading)
    )
    if envs.VLLM_BATCH_INVARIANT:
        from tilewright.integrations.vllm._linear import dequantising

        dequantising.install(_patches.patch)


def _take_over_8_bits(model: Any) -> None:
    from tilewright.integrations.vllm._linear import eight_bit, gated

    eight_bit.take_over(model)
    gated.take_over(model)


def _take_over_16_bits(model: Any) -> None:
    from tilewright.integrations.vllm._linear import unquantised

    unquantised.take_over(model)


def _take_over_rowwise(model: Any) -> None:
    from tilewright.integrations.vllm import _rowwise

    _rowwise.take_over(model)


def _offer_experts() -> None:
    from tilewright.integrations.vllm._experts import selection

    selection.install(_patches.patch)


def _fuse_linear_layers(model: Any) -> None:
    if "__setattr__" in _patches.names:  # or else no layer has our wrapper
        from tilewright.integrations.vllm._lora import adoption

        adoption.fuse_linear_layers(model)
