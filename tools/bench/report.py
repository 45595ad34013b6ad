"""The results as Markdown, and the files of a run."""

import importlib.util
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from tools.bench import summary
from tools.bench.results import Figure, Results, Row

_CASE_WIDTH, _WIDTH = 46, 8
CHART, _UNFINISHED = "results.png", "unfinished.json"


def columns(*, plain: bool, invariant: bool, sweep: bool) -> list[str]:
    """Those between the case and its rivals."""
    return [
        *["floor", "ours", "ours/floor"],
        *(["invariant", "cost"] if invariant else []),
        *(["PyTorch"] if plain else []),
        *([] if sweep else ["Python"]),
        *["error", "check", "speed-up"],
    ]


def heading(results: Results, shown: Sequence[str]) -> str:
    rates = f"{results.bandwidth_gb_s:.0f} GB/s and {results.bf16_tflops:.3g} TFLOP/s"
    versions = ", ".join(f"{name} {version}" for name, version in results.versions.items())
    rules = ["-" * (max(_WIDTH, len(column)) - 1) + ":" for column in shown]
    python = "" if results.sweep else "; Python's are per call"
    lines = [
        f"On {results.setting}, with {versions}.",
        f"The floor is at {rates}.",
        f"Microseconds per step{python}. A time with * is not from a CUDA graph.",
        "",
        _cells("case", shown, "rivals, the fastest first", shown),
        _cells("-" * _CASE_WIDTH, rules, "---", shown),
    ]
    return "\n".join(lines)


def line(row: Row, shown: Sequence[str]) -> str:
    figures = {
        "floor": f"{row.floor_us:.1f}",
        "ours": _time(row.ours),
        "ours/floor": f"{row.ours.us / row.floor_us:.2f}" if row.floor_us else "-",
        "invariant": _time(row.invariant) if row.invariant else "-",
        "cost": f"{row.invariant_cost:.2f}x" if row.invariant_cost else "-",
        "PyTorch": _time(row.plain) if row.plain else "-",
        "Python": "-" if row.python_us is None else f"{row.python_us:.1f}",
        "error": _error(row) if row.checked else "-",
        "check": ("ok" if row.right else "WRONG") if row.checked else "skipped",
        "speed-up": f"{row.speedup:.2f}x" if row.speedup else "-",
    }
    ranked = sorted(row.rivals.items(), key=lambda rival: rival[1].us)
    rivals = [f"{name} {_time(figure)}" for name, figure in ranked]
    rivals += [f"{name} failed" for name in row.failures]
    return _cells(row.case, [figures[column] for column in shown], ", ".join(rivals) or "-", shown)


def ending(results: Results) -> str:
    """Who has no figure and why, how each op fares, and how to repeat the run."""
    notes = [f"- {name} is left out: {why}." for name, why in results.left_out.items()]
    for row in results.rows:
        notes += [f"- {name} on {row.case}: {why}" for name, why in row.failures.items()]
    parts = [
        notes,
        summary.standings(results),
        summary.invariant_costs(results),
        summary.weak_points(results) if results.sweep else [],
        ["```sh", *results.commands, "```"],
    ]
    return "".join("\n" + "\n".join(part) + "\n" for part in parts if part)


def markdown(results: Results) -> str:
    shown = columns(
        plain=any(row.plain for row in results.rows),
        invariant=any(row.invariant for row in results.rows),
        sweep=results.sweep,
    )
    lines = [line(row, shown) for row in results.rows]
    return "\n".join([heading(results, shown), *lines, ending(results)])


def save_progress(folder: Path, results: Results) -> None:
    """So that a run that is killed leaves the rows that it had."""
    draft = folder / f"{_UNFINISHED}.draft"
    draft.write_text(results.to_json())
    draft.replace(folder / _UNFINISHED)


def write(folder: Path, results: Results) -> list[Path]:
    """The files in `folder` are replaced only once all the new ones are whole.

    The chart needs matplotlib, and at least one speed-up. A sweep has too many cases for one.
    """
    with tempfile.TemporaryDirectory(dir=folder) as temporary:
        drafts = Path(temporary)
        (drafts / "results.md").write_text(markdown(results))
        (drafts / "results.json").write_text(results.to_json())
        if not results.sweep and results.standings() and importlib.util.find_spec("matplotlib"):
            from tools.bench import chart

            chart.save(results, drafts / CHART)
        for stale in (CHART, _UNFINISHED):
            (folder / stale).unlink(missing_ok=True)
        return [draft.replace(folder / draft.name) for draft in sorted(drafts.iterdir())]


def _time(figure: Figure) -> str:
    return f"{figure.us:.1f}" + ("" if figure.in_graph else "*")


def _error(row: Row) -> str:
    """The larger of ours, where there are two modes."""
    errors = [figure.error for figure in (row.ours, row.invariant) if figure]
    return "nan" if None in errors else f"{max(error or 0 for error in errors):.1e}"


def _cells(case: str, figures: Iterable[str], rivals: str, shown: Sequence[str]) -> str:
    middle = [
        figure.rjust(max(_WIDTH, len(column)))
        for column, figure in zip(shown, figures, strict=True)
    ]
    return f"| {' | '.join([case.ljust(_CASE_WIDTH), *middle, rivals])} |"
