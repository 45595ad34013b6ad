"""The results as Markdown, and the files of a run."""

import importlib.util
import tempfile
from collections.abc import Iterable
from pathlib import Path

from tools.bench.results import Figure, Results, Row

_COLUMNS = ("floor", "ours", "ours/floor", "PyTorch", "Python", "error", "check", "speed-up")
_CASE_WIDTH, _WIDTH = 46, 8
CHART, _UNFINISHED = "results.png", "unfinished.json"


def heading(results: Results, plain: bool) -> str:
    rates = f"{results.bandwidth_gb_s:.0f} GB/s and {results.bf16_tflops:.3g} TFLOP/s"
    versions = ", ".join(f"{name} {version}" for name, version in results.versions.items())
    rules = ["-" * (max(_WIDTH, len(column)) - 1) + ":" for column in _COLUMNS]
    lines = [
        f"On {results.setting}, with {versions}.",
        f"The floor is at {rates}.",
        "Microseconds per step; Python's are per call. A time with * is not from a CUDA graph.",
        "",
        _cells("case", _COLUMNS, "rivals, the fastest first", plain),
        _cells("-" * _CASE_WIDTH, rules, "---", plain),
    ]
    return "\n".join(lines)


def line(row: Row, plain: bool) -> str:
    figures = [
        f"{row.floor_us:.1f}",
        _time(row.ours),
        f"{row.ours.us / row.floor_us:.2f}" if row.floor_us else "-",
        _time(row.plain) if row.plain else "-",
        "-" if row.python_us is None else f"{row.python_us:.1f}",
        "nan" if row.ours.error is None else f"{row.ours.error:.1e}",
        "ok" if row.right else "WRONG",
        f"{row.speedup:.2f}x" if row.speedup else "-",
    ]
    ranked = sorted(row.rivals.items(), key=lambda rival: rival[1].us)
    rivals = [f"{name} {_time(figure)}" for name, figure in ranked]
    rivals += [f"{name} failed" for name in row.failures]
    return _cells(row.case, figures, ", ".join(rivals) or "-", plain)


def ending(results: Results) -> str:
    """Each op's standing, who has no figure and why, and how to repeat the run."""
    table = ["| Op | Against | Cases | Geometric mean | Worst case |", "|---|---|--:|--:|---|"]
    for standing in (standings := results.standings()):
        against = ", ".join(dict.fromkeys(name for row in standing.rows for name in row.rivals))
        count, total = len(standing.speedups), len(standing.rows)
        cases = str(count) if count == total else f"{count} of {total}"
        worst = f"{standing.speedups[standing.worst]:.2f}x, {standing.worst.partition('/')[2]}"
        table.append(f"| {standing.op} | {against} | {cases} | {standing.mean:.2f}x | {worst} |")
    notes = [f"- {name} is left out: {why}." for name, why in results.left_out.items()]
    for row in results.rows:
        notes += [f"- {name} on {row.case}: {why}" for name, why in row.failures.items()]
    parts = [table if standings else [], notes, ["```sh", *results.commands, "```"]]
    return "".join("\n" + "\n".join(part) + "\n" for part in parts if part)


def markdown(results: Results) -> str:
    plain = any(row.plain for row in results.rows)
    lines = [line(row, plain) for row in results.rows]
    return "\n".join([heading(results, plain), *lines, ending(results)])


def save_progress(folder: Path, results: Results) -> None:
    """So that a run that is killed leaves the rows that it had."""
    draft = folder / f"{_UNFINISHED}.draft"
    draft.write_text(results.to_json())
    draft.replace(folder / _UNFINISHED)


def write(folder: Path, results: Results) -> list[Path]:
    """The files in `folder` are replaced only once all the new ones are whole.

    The chart needs matplotlib, and at least one speed-up.
    """
    with tempfile.TemporaryDirectory(dir=folder) as temporary:
        drafts = Path(temporary)
        (drafts / "results.md").write_text(markdown(results))
        (drafts / "results.json").write_text(results.to_json())
        if results.standings() and importlib.util.find_spec("matplotlib"):
            from tools.bench import chart

            chart.save(results, drafts / CHART)
        for stale in (CHART, _UNFINISHED):
            (folder / stale).unlink(missing_ok=True)
        return [draft.replace(folder / draft.name) for draft in sorted(drafts.iterdir())]


def _time(figure: Figure) -> str:
    return f"{figure.us:.1f}" + ("" if figure.in_graph else "*")


def _cells(case: str, figures: Iterable[str], rivals: str, plain: bool) -> str:
    middle = [
        figure.rjust(max(_WIDTH, len(column)))
        for column, figure in zip(_COLUMNS, figures, strict=True)
        if plain or column != "PyTorch"
    ]
    return f"| {' | '.join([case.ljust(_CASE_WIDTH), *middle, rivals])} |"
