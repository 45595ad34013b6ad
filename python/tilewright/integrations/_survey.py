"""Tries an integration on its installed engine, with no model of the user's, and says how it went.

Each integration's `__main__` does this, so that `info` imports no engine into its own process.
"""

import logging
from collections.abc import Callable
from importlib.metadata import entry_points
from logging.handlers import BufferingHandler

from tilewright.integrations._compatibility import Incompatible, describe


def survey(attempt: Callable[[], object], log: logging.Logger, switch: str) -> None:
    """`attempt` warns `log` of what it leaves to the engine. `switch` says how to turn it on."""
    warnings = BufferingHandler(capacity=1 << 20)
    log.setLevel(logging.WARNING)  # whatever the engine's own level
    log.addHandler(warnings)
    try:
        attempt()
    except Exception as error:  # the engine's code runs
        verdict = f"not served: {describe(error)}"
    else:
        left = "; ".join(record.getMessage() for record in warnings.buffer)
        verdict = f"not all served: {left}" if left else f"served {switch}"
    print("verdict:", verdict.partition("\n")[0])  # `info` finds it among what the engine prints


def survey_plugin(
    install: Callable[[], None], log: logging.Logger, group: str, variable: str
) -> None:
    def attempt() -> None:
        if not entry_points(group=group, name="tilewright"):
            raise Incompatible("it finds a plug-in only once pip has installed that")
        install()

    survey(attempt, log, f"under {variable}=1, in the layers that pass a trial as a model loads")
