"""Runs the installed vLLM, with tilewright's plug-in, under mixed load, and looks for faults."""

import argparse
import re
import shutil
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, closing
from importlib.util import find_spec
from pathlib import Path
from time import monotonic

import torch

from tools.serve_bench.arguments import add_batch_invariant, natural, option, positive
from tools.serve_bench.engine import Engine
from tools.serve_bench.formats import FORMATS
from tools.serve_bench.main import MODELS
from tools.serve_bench.measure import Wrong, require_right
from tools.soak.server import HOST, REST_OF_GPU, TENSORS, Server
from tools.soak.traffic import Load, Traffic

# A new token count may still load a kernel, or add to a bounded table of launches.
_SLACK_MIB = {TENSORS: 16, REST_OF_GPU: 64, HOST: 256}
_WARM_UP = 1 / 3  # of the time
_RANK = 16


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse(argv)
    if not find_spec("vllm"):
        sys.exit(f"soak: {sys.executable} has no vLLM. Run this with a Python that has")
    if not torch.cuda.is_available():
        sys.exit("soak: it needs a GPU, and torch finds none")
    try:
        print(run(arguments, torch.device("cuda"), Load()))
    except Wrong as fault:
        sys.exit(f"soak: {fault}. The engine's log is in {arguments.out}")
    return 0


def run(arguments: argparse.Namespace, device: torch.device, load: Load) -> str:
    """Raises `Wrong`, or says what passed."""
    from tools.serve_bench.model import PRESETS, RandomModel  # needs vLLM's transformers

    preset, adapters = PRESETS[arguments.model], arguments.adapters
    invariant, slots = arguments.batch_invariant, -(-adapters // 3)
    arguments.out.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (folder / "log").touch()
        stack.callback(shutil.copy, folder / "log", arguments.out / "soak.log")
        engine = Engine(folder, plugin=True, driver=Server, invariant=invariant)
        stack.enter_context(closing(engine))

        config = preset.config | {"num_hidden_layers": arguments.layers or preset.layers}
        model = RandomModel(config, adapters, _RANK, device)
        model.save(folder / "model", [arguments.format] if arguments.format else [])
        model.offload()

        options = Server.options(folder / "model", 4 * preset.cache_gib, slots, _RANK)
        options |= {"max_cpu_loras": 2 * slots} if adapters else {}
        if error := engine.start(folder / "model", options | dict(arguments.option)).exception():
            raise Wrong(f"the engine did not start: {error}")
        served = _served((folder / "log").read_text())
        try:
            traffic = Traffic(engine, load, adapters, invariant=invariant, seed=arguments.seed)
            growth = _soak(engine, traffic, 60 * arguments.minutes)
        except Wrong:
            raise
        except Exception as error:
            raise Wrong(f"the engine raised {type(error).__name__}: {error}") from error
        errors = model.errors(traffic.probes, traffic.latest)
        require_right("the last probes", errors, quantised=bool(arguments.format))
    counts = ", ".join(f"{count} {what}" for what, count in traffic.counts.items())
    bits = ["Every probe kept its bits."] * invariant
    return "\n".join([served, f"Passed: {counts}.", f"Growth: {_listed(growth)}.", *bits])


def _served(log: str) -> str:
    if not (line := re.search(r"tilewright \S+ runs (?!nothing).*", log)):
        raise Wrong("the plug-in serves nothing in this model")
    return line[0]


def _soak(engine: Engine, traffic: Traffic, seconds: float) -> dict[str, float]:
    """The MiB by which each memory ends above its most in the warm-up."""
    start = monotonic()

    def rounds_until(end: float) -> list[dict[str, float]]:
        sizes: list[dict[str, float]] = []
        while not sizes or monotonic() - start < end:
            traffic.run_round()
            sizes.append({kind: size / 2**20 for kind, size in engine.call("memory").items()})
            print(f"{monotonic() - start:.0f} s: {_listed(sizes[-1])}", file=sys.stderr, flush=True)
        return sizes

    warm_up, last = rounds_until(_WARM_UP * seconds), rounds_until(seconds)[-1]
    growth = {kind: size - max(one[kind] for one in warm_up) for kind, size in last.items()}
    if grown := {kind: size for kind, size in growth.items() if size > _SLACK_MIB[kind]}:
        raise Wrong(f"memory grew after the warm-up: {_listed(grown)}")
    return growth


def _listed(sizes: dict[str, float]) -> str:
    return ", ".join(f"{kind} {round(size)} MiB" for kind, size in sizes.items())


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="soak", description=__doc__)
    add = parser.add_argument
    add("model", choices=MODELS, help="its sizes, with random weights")
    add("--minutes", type=positive, default=5, help="of load, of which a third is the warm-up")
    add("--format", choices=FORMATS, help="of the checkpoint: by default bf16")
    add("--layers", type=positive, help="by default all, or 8 with experts")
    add("--adapters", type=natural, default=12, help="the GPU has slots for a third of them")
    add_batch_invariant(parser)
    add("--seed", type=natural, default=0, help="of the load")
    add("--option", type=option, action="append", default=[], metavar="NAME=JSON", help="for vLLM")
    add("--out", type=Path, default=Path("results"), help="for the engine's log")
    return parser.parse_args(argv)
