"""Reads the command line."""

import argparse
from collections.abc import Sequence

import torch

import tilewright
from tilewright._cli import build, cache, demo, info
from tilewright._runtime import native


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m tilewright")
    version = f"tilewright {tilewright.__version__}"
    parser.add_argument("--version", action="version", version=version)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in (("info", info), ("demo", demo)):
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.add_argument("--device", type=_device, help="default: the GPU, if there is one")
    command = commands.add_parser("build", help=build.__doc__, description=build.__doc__)
    command.add_argument("families", nargs="*", type=_family, help="default: all")
    command = commands.add_parser("cache", help=cache.__doc__, description=cache.__doc__)
    command.add_argument("action", nargs="?", choices=["show", "clear"], default="show")
    args = parser.parse_args(argv)

    if args.command == "cache":
        return cache.clear() if args.action == "clear" else cache.show()
    if args.command == "build":
        return build.run(args.families or native.families())
    device = args.device or _device("cuda" if torch.cuda.is_available() else "cpu")
    return info.run(device) if args.command == "info" else demo.run(device)


def _device(name: str) -> torch.device:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    full_name = "cuda:0" if name == "cuda" else name
    if full_name not in ("cpu", *gpus):
        raise argparse.ArgumentTypeError(f"must be {' or '.join(['cpu', *gpus])}, got {name!r}")
    return torch.device(full_name)


def _family(name: str) -> str:
    if name not in native.families():
        raise argparse.ArgumentTypeError(f"must be {' or '.join(native.families())}, got {name!r}")
    return name
