"""Tokens a second in the installed vLLM or SGLang, with tilewright's plug-in off and on."""

import argparse
import json
import shutil
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, closing
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import torch

from tools.serve_bench import workload
from tools.serve_bench.arguments import add_batch_invariant, natural, option, positive
from tools.serve_bench.driver import Driver
from tools.serve_bench.engine import Engine
from tools.serve_bench.formats import FORMATS
from tools.serve_bench.measure import Checks, Contender, Row, Wrong, measure, require_invariant
from tools.serve_bench.sglang_driver import Sglang
from tools.serve_bench.vllm_driver import Vllm

_DRIVERS: dict[str, type[Driver]] = {"vllm": Vllm, "sglang": Sglang}
MODELS = ("llama3-8b", "qwen3-8b", "qwen3.5-4b", "qwen3-30b-a3b")
FLOOR, OFF, ON = "no adapters", "plug-in off", "plug-in on"
DEFAULT_MODE = "default mode"  # the floor of batch-invariant mode


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parse(argv)
    if not find_spec(arguments.engine):
        missing = _DRIVERS[arguments.engine].name
        sys.exit(f"serve_bench: {sys.executable} has no {missing}. Run this with a Python that has")
    if not torch.cuda.is_available():
        sys.exit("serve_bench: it needs a GPU, and torch finds none")
    arguments.out.mkdir(parents=True, exist_ok=True)
    try:
        rows = run(arguments, torch.device("cuda"))
    except Wrong as fault:
        sys.exit(f"serve_bench: {fault}. The engines' logs are in {arguments.out}")
    packages = arguments.engine, "torch", "triton"
    versions = ", ".join(f"{name} {version(name)}" for name in packages)
    setting = f"{arguments.model} on {torch.cuda.get_device_name()}, with {versions}"
    print(setting, "", table(rows), sep="\n")
    names = "format", "layers", "adapters", "rank", "batch_invariant", "option"
    given = {name: getattr(arguments, name) for name in names}
    results = {"setting": setting, **given, "rows": {k: row._asdict() for k, row in rows.items()}}
    (arguments.out / "serve.json").write_text(json.dumps(results, indent=1))
    return 0


def run(arguments: argparse.Namespace, device: torch.device) -> dict[str, Row]:
    from tools.serve_bench.model import PRESETS, RandomModel  # needs the engine's transformers

    preset, driver = PRESETS[arguments.model], _DRIVERS[arguments.engine]
    if arguments.adapters is None:
        arguments.adapters = 0 if arguments.format else preset.adapters
    arguments.layers = arguments.layers or preset.layers
    sides = {FLOOR: 0} if arguments.adapters else {}
    if arguments.batch_invariant:
        sides = {DEFAULT_MODE: arguments.adapters}
    sides |= dict.fromkeys((OFF, ON), arguments.adapters)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        contenders = {}
        for name, adapters in sides.items():
            own = folder / name.replace(" ", "_")
            own.mkdir()
            (own / "log").touch()
            stack.callback(shutil.copy, own / "log", arguments.out / f"{own.name}.log")
            invariant = arguments.batch_invariant and name != DEFAULT_MODE
            engine = Engine(own, plugin=name == ON, driver=driver, invariant=invariant)
            stack.enter_context(closing(engine))
            contenders[name] = Contender(engine, workload.Workload(adapters), name == ON)

        _say("Writing the model")
        config = preset.config | {"num_hidden_layers": arguments.layers}
        model = RandomModel(config, arguments.adapters, arguments.rank, device)
        model.save(folder / "model", [arguments.format] if arguments.format else [])
        model.offload()

        _say("Starting the engines, which takes minutes")
        starts = {}
        for name, adapters in sides.items():
            options = driver.options(folder / "model", preset.cache_gib, adapters, arguments.rank)
            options |= dict(arguments.option)
            starts[name] = contenders[name].engine.start(folder / "model", options)
        for name, start in starts.items():
            if error := start.exception():
                raise Wrong(f"{name}: the engine did not start: {error}")

        _say("Checking and timing")
        if arguments.batch_invariant:
            require_invariant(ON, contenders[ON].engine, workload.Workload(arguments.adapters))
        checks = Checks(quantised=bool(arguments.format), kernels=_our_kernels(arguments))
        return measure(contenders, model, arguments.rounds, checks)


def _our_kernels(arguments: argparse.Namespace) -> dict[str, list[str]]:
    if arguments.adapters or arguments.model == "qwen3.5-4b":
        return {"prefill": ["prefill"], "decode": ["decode", "step"]}
    if arguments.batch_invariant:
        return {"prefill": ["gemm"], "decode": ["gemm"]}
    if arguments.format:
        return {"decode": ["gemm"]}  # a long prompt's may stay with the engine
    return {"prefill": ["qknorm_rope"], "decode": ["qknorm_rope"]}


def table(rows: dict[str, Row]) -> str:
    lines = [
        "| Engine | Prefill, tokens/s | Decode, tokens/s | Spread | Mean error | Worst error |",
        "|---|--:|--:|--:|--:|--:|",
    ]
    for name, (prefill, decode, spread, mean, worst) in rows.items():
        speed = f"{prefill:,.0f} | {decode:,.0f} | {spread:.0%}"
        lines.append(f"| {name} | {speed} | {mean:.3f} | {worst:.3f} |")
    for label, name in ("off", OFF), (DEFAULT_MODE, DEFAULT_MODE):
        if other := rows.get(name):
            prefill, decode = rows[ON].prefill / other.prefill, rows[ON].decode / other.decode
            lines.append(f"| on / {label} | {prefill:.2f}x | {decode:.2f}x | | | |")
    return "\n".join(lines)


def _say(progress: str) -> None:
    print(progress, file=sys.stderr, flush=True)


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="serve_bench", description=__doc__)
    add = parser.add_argument
    add("model", choices=MODELS, help="its sizes, with random weights")
    add("--engine", choices=_DRIVERS, default="vllm")
    add("--format", choices=FORMATS, help="of the checkpoint: by default bf16")
    add("--layers", type=positive, help="by default all, or 8 with experts")
    add("--adapters", type=natural, help="by default 16, or none for Qwen3.5 or with --format")
    add("--rank", type=int, choices=(8, 16, 32, 64, 128, 256), default=16)
    add_batch_invariant(parser)
    add("--rounds", type=positive, default=5, help="timings for each median")
    add(
        "--option",
        type=option,
        action="append",
        default=[],
        metavar="NAME=JSON",
        help="for vllm.LLM or sglang.Engine",
    )
    add("--out", type=Path, default=Path("results"), help="for serve.json and the engines' logs")
    arguments = parser.parse_args(argv)
    if arguments.batch_invariant and arguments.engine != "vllm":
        parser.error("--batch-invariant is for vLLM")
    is_plain = not (arguments.format or arguments.batch_invariant)
    if arguments.model == "llama3-8b" and is_plain and arguments.adapters == 0:
        parser.error(f"with --adapters 0, the plug-in has nothing to serve in {arguments.model}")
    if arguments.format == "int8-zeros" and not arguments.adapters:
        parser.error("the plug-in leaves int8 with zero points to the engine")
    return arguments
