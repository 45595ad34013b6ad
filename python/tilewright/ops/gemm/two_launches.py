"""Serves a call's first rows with one launch, and the others with a second.

A fixed order of sums rules out stream-K, so a last wave of few tiles idles most SMs. On their own,
its rows can take smaller tiles.
"""

from collections.abc import Callable

from tilewright._runtime.backend import Backend, Call, Launch


def rows_in_whole_waves(m: int, n: int, tile: tuple[int, int], num_sms: int) -> int:
    """Those of the result whose tiles all lie in waves that fill every SM."""
    down, across = -(-m // tile[0]), -(-n // tile[1])
    return down * across // num_sms * num_sms // across * tile[0]


def bind(
    call: Call, rows: int, rows_of: Callable[[Call, slice], Call], bind_part: Backend[Call]
) -> Launch[Call]:
    spans = slice(rows), slice(rows, None)
    launches = [(bind_part(rows_of(call, span)), span) for span in spans]

    def launch(call: Call) -> None:
        for one, span in launches:
            one(rows_of(call, span))

    return launch
