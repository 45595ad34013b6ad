"""The plug-in's parts, and when each has its turn.

This runs in every process of a server, but only those that load a model import a part. SGLang's
`HookRegistry` cannot undo a hook, so `Patches` makes the changes.
"""

import logging
from functools import partial, wraps
from pkgutil import resolve_name
from typing import Any

import tilewright
from tilewright._runtime import modes
from tilewright.integrations._compatibility import Incompatible
from tilewright.integrations._patches import Patches
from tilewright.integrations._report import Part
from tilewright.integrations.sglang._report import report

# Each part's `install(patches)`, which runs once, before the first model is built.
_BEFORE_LOADING = {
    "LoRA": "_lora.adoption:install",
}
# Each part's `adopt(model, patches)`, which runs on each loaded model before any graph is captured.
# It yields a `Part` for each layer of its kind, served or not.
_AFTER_LOADING = {
    "LoRA": "_lora.adoption:adopt",
    "the delta net": "_delta_net.adoption:adopt",
    "QK-norm + RoPE": "_qknorm_rope.adoption:adopt",
    "the indexer": "_indexer.adoption:adopt",
    "fp8 products": "_block_fp8.linear:adopt",
    "the experts": "_block_fp8.experts:adopt",
}

_patches = Patches()
_installed: set[str] = set()


def install() -> None:
    if not _patches.names:
        report.obstacle_to("everything", _watch_for_models)


def install_parts() -> None:
    for part, function in _BEFORE_LOADING.items():
        if part not in _installed:
            _installed.add(part)
            report.obstacle_to(part, partial(_call, function, _patches))


def uninstall() -> None:
    _patches.close()
    _installed.clear()
    report.clear()


def _watch_for_models() -> None:
    from sglang.srt.model_executor.model_runner import ModelRunner

    original = ModelRunner.initialize

    @wraps(original)
    def initialize(runner: Any, *args: Any, **kwargs: Any) -> None:
        obstacle = report.obstacle_to("everything", partial(_prepare, runner.device))
        original(runner, *args, **kwargs)
        if not obstacle:
            report.obstacle_to("the loaded model", partial(_adopt, runner))

    _patches.patch(ModelRunner, "initialize", initialize)


def _prepare(device: str) -> None:
    from sglang.srt.platforms import current_platform
    from sglang.srt.runtime_context import get_exec

    if not report.log.isEnabledFor(logging.INFO):  # `sglang.Engine` shows only errors by default
        _patches.callback(report.log.setLevel, report.log.level)
        report.log.setLevel(logging.INFO)
    if not (current_platform.is_cuda() or device == "cpu"):
        raise Incompatible(f"its platform is {type(current_platform).__name__}")
    if get_exec().deterministic.enable_deterministic_inference:
        _patches.callback(tilewright.set_batch_invariant, modes.batch_invariant)
        tilewright.set_batch_invariant(True)
    install_parts()


def _adopt(runner: Any) -> None:
    layers: list[Part] = []

    def adopt(function: str) -> None:
        layers.extend(_call(function, runner.model, _patches))

    with runner.model_context():
        for part, function in _AFTER_LOADING.items():
            report.obstacle_to(part, partial(adopt, function))
    report.summarise(layers)


def _call(function: str, *arguments: Any) -> Any:
    return resolve_name(f"{__package__}.{function}")(*arguments)
