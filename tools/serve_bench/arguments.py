"""What the command lines of the tools that run an engine share."""

import argparse
import json
import os
from typing import Any


def natural(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text} is not a count")
    return int(text)


def positive(text: str) -> int:
    if not natural(text):
        raise argparse.ArgumentTypeError("it must be at least 1")
    return int(text)


def option(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    try:
        return name, json.loads(value)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text} is not NAME=JSON") from None


def add_batch_invariant(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--batch-invariant",
        action="store_true",
        default=os.environ.get("VLLM_BATCH_INVARIANT") == "1",
        help="run vLLM in that mode, as VLLM_BATCH_INVARIANT=1 does, and check a request's bits",
    )
