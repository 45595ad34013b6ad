"""What a run found, and its form as JSON."""

import json
import math
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple


@dataclass(frozen=True)
class Figure:
    """One contender on one case."""

    us: float  # per step
    in_graph: bool
    error: float | None  # None: not finite, or not checked


@dataclass(frozen=True)
class Row:
    case: str
    op: str | None  # None: the case has no rivals
    floor_us: float
    ours: Figure
    right: bool  # no check of ours failed
    python_us: float | None  # per call of ours, and only on a GPU
    plain: Figure | None
    rivals: dict[str, Figure]  # those that are right
    failures: dict[str, str]  # why each of the others has no figure
    checked: bool = True
    invariant: Figure | None = None  # ours in batch-invariant mode

    @property
    def fastest_rival(self) -> str | None:
        return min(self.rivals, key=lambda name: self.rivals[name].us, default=None)

    @property
    def speedup(self) -> float | None:
        """The fastest rival's time over ours, if ours is right."""
        rival = self.fastest_rival
        return self.rivals[rival].us / self.ours.us if rival and self.right else None

    @property
    def invariant_cost(self) -> float | None:
        """Our time in batch-invariant mode over our usual time, if both results are right."""
        return self.invariant.us / self.ours.us if self.invariant and self.right else None


class Standing(NamedTuple):
    """How one op fares against its rivals."""

    op: str
    rows: list[Row]
    speedups: dict[str, float]  # by case, of the rows that have one

    @property
    def mean(self) -> float:
        return statistics.geometric_mean(self.speedups.values())

    @property
    def worst(self) -> str:
        return min(self.speedups, key=self.speedups.__getitem__)


@dataclass(frozen=True, kw_only=True)
class Results:
    device: str
    backend: str
    batch_invariant: bool
    bandwidth_gb_s: float
    bf16_tflops: float
    commands: list[str]
    versions: dict[str, str]
    left_out: dict[str, str]  # rivals that took no part, and why
    sweep: bool = False
    rows: list[Row]

    @property
    def setting(self) -> str:
        mode = ", batch invariant" if self.batch_invariant else ""
        method = ", in a sweep" if self.sweep else ""
        return f"{self.device}, {self.backend} back end{mode}{method}"

    def by_op(self) -> dict[str, list[Row]]:
        """Cases that are in no contest go under their family's name."""
        groups: dict[str, list[Row]] = {}
        for row in self.rows:
            groups.setdefault(row.op or row.case.partition("/")[0], []).append(row)
        return groups

    def standings(self) -> list[Standing]:
        """Of the ops that have any speed-up."""
        found = []
        for op, rows in self.by_op().items():
            if speedups := {row.case: row.speedup for row in rows if row.speedup}:
                found.append(Standing(op, rows, speedups))
        return found

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=1, allow_nan=False) + "\n"


def finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def load(paths: Sequence[Path]) -> Results:
    """Several runs in one setting, as one. A case that comes again replaces its earlier row."""
    runs = [_read(path) for path in paths]
    if len(settings := {run.setting for run in runs}) > 1:
        raise ValueError(f"the runs must share a setting, got {' and '.join(sorted(settings))}")
    rows = list({row.case: row for run in runs for row in run.rows}.values())
    timed = {name for row in rows for name in row.rivals}
    return replace(
        runs[0],
        commands=list(dict.fromkeys(command for run in runs for command in run.commands)),
        versions={name: version for run in runs for name, version in run.versions.items()},
        left_out={
            name: why for run in runs for name, why in run.left_out.items() if name not in timed
        },
        rows=rows,
    )


def _read(path: Path) -> Results:
    def row(fields: dict[str, Any]) -> Row:
        fields["ours"] = Figure(**fields["ours"])
        for name in ("plain", "invariant"):
            fields[name] = Figure(**fields[name]) if fields.get(name) else None
        fields["rivals"] = {name: Figure(**one) for name, one in fields["rivals"].items()}
        return Row(**fields)

    try:
        fields = json.loads(path.read_text())
        return Results(**fields | {"rows": [row(one) for one in fields["rows"]]})
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} holds no results of this benchmark: {error}") from error
