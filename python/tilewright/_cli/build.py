"""Compile the CUDA extensions now, into the cache, so that no first call has to."""

import sys
import time
from collections.abc import Sequence

from tilewright._runtime import native
from tilewright._runtime.backend import Declined
from tilewright.ops.gemm.cuda.library import build_prebuilt


def run(families: Sequence[str]) -> int:
    if not families:
        print("This installation has no CUDA sources.", file=sys.stderr)
        return 1
    status = 0
    for family in families:
        print(f"{family}: building", flush=True)
        start = time.monotonic()
        try:
            path = native.build(family, verbose=True)
            if family == "gemm":
                path = build_prebuilt(verbose=True)
        except Declined as reason:
            print(f"{family}: {reason}", file=sys.stderr)
            status = 1
        else:
            print(f"{family}: ready in {time.monotonic() - start:.0f} s at {path}", flush=True)
    return status
