"""Tells a server's log what runs on our kernels, what stays with its engine, and why."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable
from operator import itemgetter

import tilewright
from tilewright.integrations._compatibility import describe

Part = tuple[str, str | None]  # what a layer does, and why that stays with the engine if it does


class Report:
    """One for each engine in a process."""

    def __init__(self, engine: str, log: logging.Logger) -> None:
        self.engine, self.log = engine, log
        # For each part that a difference in this release keeps from us, that difference.
        self.differences: dict[str, str] = {}
        self._said: set[str] = set()

    def clear(self) -> None:
        self.differences.clear()
        self._said.clear()

    def say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            self.log.info(message)

    def warn_once(self, part: str, difference: str) -> None:
        if part not in self.differences:
            self.log.warning("tilewright leaves %s to %s: %s", part, self.engine, difference)
        self.differences[part] = difference

    def obstacle_to(self, part: str, trial: Callable[[], object]) -> str | None:
        """What went wrong in the trial, if anything. Any error counts: the engine's code runs."""
        try:
            trial()
        except Exception as error:
            self.log.debug("the trial of %s failed", part, exc_info=True)
            self.warn_once(part, describe(error))
            return self.differences[part]
        return None

    def summarise(self, parts: Iterable[Part]) -> None:
        """Logs one line for all the layers of a loaded model."""
        ours, theirs = [], []
        for (what, why), count in Counter(sorted(parts, key=itemgetter(0))).items():
            counted = f"{what} in {count} layer{'s' * (count > 1)}"
            if why:
                theirs.append(f"{counted} ({why})")
            else:
                ours.append(counted)
        served = " and ".join(ours) or "nothing in this model"
        left = "; ".join([*theirs, "all else, for which the plug-in has no kernels"])
        version = tilewright.__version__
        self.log.info("tilewright %s runs %s. Left to %s: %s.", version, served, self.engine, left)
