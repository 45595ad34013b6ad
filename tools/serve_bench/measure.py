"""Checks the engines against the reference, and only then times them."""

import statistics
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from tools.serve_bench import workload
from tools.serve_bench.engine import Engine
from tools.serve_bench.workload import Answer, Workload

if TYPE_CHECKING:
    from tools.serve_bench.model import RandomModel

# In log-probability. bf16 costs about a third of these, and a wrong adapter several times as much.
_MAX_MEAN_ERROR, _MAX_ERROR = 0.2, 1.5
# The reference has a quantised model's weights, but does not round its activations to 8 bits.
_QUANTISED_SLACK = 5
_MAX_RATIO = 1.5  # so the mean error with the plug-in is also held to that without


class Wrong(Exception):
    """An engine failed its check."""


class Contender(NamedTuple):
    engine: Engine
    workload: Workload
    plugin: bool


class Checks(NamedTuple):
    quantised: bool
    kernels: dict[str, list[str]]  # in "prefill" or "decode", one of ours has one of these words


class Row(NamedTuple):
    prefill: float  # tokens a second
    decode: float
    spread: float  # from the fastest round to the slowest, over the median; the wider of the two
    mean_error: float
    max_error: float


def measure(
    contenders: dict[str, Contender], model: "RandomModel", rounds: int, checks: Checks
) -> dict[str, Row]:
    """Raises `Wrong`. The engines take turns, and a first round only warms them up."""
    errors = {name: _check(name, one, model, checks.quantised) for name, one in contenders.items()}
    *_, (_, (off, _)), (name, (on, _)) = errors.items()
    if checks.quantised and on > _MAX_RATIO * off:
        raise Wrong(f"{name}: log-probabilities are off by {on:.2f}, and by {off:.2f} without it")
    turns = [[_time(one) for one in contenders.values()] for _ in range(1 + rounds)][1:]
    rows = {}
    for (name, one), times in zip(contenders.items(), zip(*turns, strict=True), strict=True):
        _check_kernels(name, one, checks)  # last, since the profiler leaves a process slower
        prefills, steps = zip(*times, strict=True)
        rows[name] = Row(
            workload.PREFILL_TOKENS / statistics.median(prefills),
            workload.DECODE_SEQUENCES / statistics.median(steps),
            max(map(_spread, (prefills, steps))),
            *errors[name],
        )
    return rows


def _spread(times: Sequence[float]) -> float:
    return (max(times) - min(times)) / statistics.median(times)


def _check(
    name: str, contender: Contender, model: "RandomModel", quantised: bool
) -> tuple[float, float]:
    batches = contender.workload.checks()
    answers = [answer for batch in batches for answer in contender.engine.answer(batch)]
    errors = model.errors([request for batch in batches for request in batch], answers)
    return require_right(name, errors, quantised)


def require_right(name: str, errors: Tensor, quantised: bool) -> tuple[float, float]:
    """Gives the mean and the worst of these errors."""
    slack = _QUANTISED_SLACK if quantised else 1
    mean, worst = float(errors.mean()), float(errors.max())
    if not (mean <= slack * _MAX_MEAN_ERROR and worst <= slack * _MAX_ERROR):
        raise Wrong(f"{name}: log-probabilities are off by {mean:.2f}, and {worst:.2f} at worst")
    return mean, worst


def require_invariant(name: str, engine: Engine, load: Workload) -> None:
    """Each request of a crowd runs again alone. Prompts are reversed, to be new to later checks."""
    crowd = [request._replace(prompt=request.prompt[::-1]) for request in load.checks()[0]]
    for request, answer in zip(crowd, engine.answer(crowd), strict=True):
        which = f"{name}: a prompt of {len(request.prompt)} tokens"
        require_same_bits(which, engine.answer([request])[0], answer)


def require_same_bits(which: str, alone: Answer, crowded: Answer) -> None:
    steps = (zip(*answer, strict=True) for answer in (alone, crowded))
    for place, (one, other) in enumerate(zip(*steps, strict=True)):
        if one != other:
            difference = f"token {place} and its log-probability are {one}, then {other}"
            raise Wrong(f"{which} has other bits alone than in a crowd: {difference}")


def _check_kernels(name: str, contender: Contender, checks: Checks) -> None:
    engine, load = contender.engine, contender.workload
    requests = {"prefill": load.prefill(), "decode": load.decode(4)}
    for phase, words in checks.kernels.items():
        ours = [kernel for kernel in engine.kernels(requests[phase]) if "tilewright" in kernel]
        if any(word in kernel for kernel in ours for word in words) != contender.plugin:
            ran = "none" if contender.plugin else "some"
            raise Wrong(f"{name}: {ran} of tilewright's CUDA kernels ran in its {phase}")


def _time(contender: Contender) -> tuple[float, float]:
    """The seconds of a prefill, and of a decode step."""
    engine, load = contender.engine, contender.workload
    short, long = (engine.seconds(load.decode(4 + steps)) for steps in (0, workload.DECODE_STEPS))
    return engine.seconds(load.prefill()), (long - short) / workload.DECODE_STEPS
