"""The tables at the end of a report, which sum up each op. Each is lines of Markdown."""

import statistics
from collections.abc import Sequence

from kernels.workload import series_and_count
from tools.bench.results import Results, Row

_SLOW = 0.9  # of the fastest rival's speed
_CLIFF = 1.05  # of a larger count's time


def standings(results: Results) -> list[str]:
    rows = []
    for standing in results.standings():
        against = ", ".join(dict.fromkeys(name for row in standing.rows for name in row.rivals))
        count, total = len(standing.speedups), len(standing.rows)
        cases = str(count) if count == total else f"{count} of {total}"
        worst = f"{standing.speedups[standing.worst]:.2f}x, {_short(standing.worst)}"
        rows.append(f"| {standing.op} | {against} | {cases} | {standing.mean:.2f}x | {worst} |")
    head = ["| Op | Against | Cases | Geometric mean | Worst case |", "|---|---|--:|--:|---|"]
    return head + rows if rows else []


def invariant_costs(results: Results) -> list[str]:
    lines = []
    for op, rows in results.by_op().items():
        if costs := {row.case: row.invariant_cost for row in rows if row.invariant_cost}:
            mean = statistics.geometric_mean(costs.values())
            case = max(costs, key=costs.__getitem__)
            worst = f"{costs[case]:.2f}x, {_short(case)}"
            lines.append(f"| {op} | {len(costs)} | {mean:.2f}x | {worst} |")
    head = ["| Batch-invariant cost | Cases | Geometric mean | Worst case |", "|---|--:|--:|---|"]
    return head + lines if lines else []


def weak_points(results: Results) -> list[str]:
    """Of a sweep: how many each op has, and then each of them."""
    table = [f"| Op | Points | Unchecked | Under {_SLOW}x | Cliffs |", "|---|--:|--:|--:|--:|"]
    notes = []
    for op, rows in results.by_op().items():
        slow = [row for row in rows if row.speedup and row.speedup < _SLOW]
        cliffs, unchecked = _cliffs(rows), sum(not row.checked for row in rows)
        table.append(f"| {op} | {len(rows)} | {unchecked} | {len(slow)} | {len(cliffs)} |")
        notes += [
            f"- Slow: {row.case} is at {row.speedup:.2f}x {row.fastest_rival}." for row in slow
        ]
        notes += cliffs
    return [*table, "", *notes] if notes else table


def _cliffs(rows: Sequence[Row]) -> list[str]:
    """The time of a wrong result means nothing, so it is on neither side of one."""
    points = {series_and_count(row.case): row for row in rows if row.right}
    found = []
    for (series, count), row in points.items():
        larger = [other for (name, n), other in points.items() if name == series and n > count]
        fastest = min(larger, key=lambda other: other.ours.us, default=row)
        if (ratio := row.ours.us / fastest.ours.us) > _CLIFF:
            than = fastest.case.rpartition("/")[2]
            found.append(f"- Cliff: {row.case} takes {ratio - 1:.0%} longer than {than}.")
    return found


def _short(case: str) -> str:
    return case.partition("/")[2]
