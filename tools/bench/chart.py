"""A bar for each case's speed-up over its fastest rival, grouped by op, on a logarithmic axis."""

import io
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image

from tools.bench.results import Results, Standing

WIN, LOSS = "#2a78b5", "#d9541e"
_INK, _FAINT = "#1f2328", "#6a737d"
_MAX_LINES_IN_ONE_COLUMN = 16


def save(results: Results, path: Path) -> None:
    """As a PNG with a palette, which is far smaller."""
    full_colour = io.BytesIO()
    draw(results).savefig(full_colour, format="png", dpi=150)
    Image.open(full_colour).convert("RGB").quantize(64).save(path, optimize=True)


def draw(results: Results) -> Figure:
    standings = results.standings()
    columns = _columns(standings)
    lines = max(map(_lines, columns))
    speedups = [1.0, *(value for one in standings for value in one.speedups.values())]
    least, most = min(speedups) / 1.1, max(*speedups, 2)
    most *= (most / least) ** 0.5  # room for the labels

    figure = Figure(figsize=(max(5.5 * len(columns), 7), 0.9 + 0.19 * lines), layout="constrained")
    figure.suptitle(f"Speed-up over the fastest rival, on {results.device}", color=_INK, size=12)
    for axes, column in zip(
        figure.subplots(1, len(columns), squeeze=False)[0], columns, strict=True
    ):
        _draw_column(axes, column)
        ticks = [2.0**n for n in range(math.ceil(math.log2(least)), int(math.log2(most)) + 1)]
        axes.set(xscale="log", xlim=(least, most), ylim=(lines - 0.7, -0.8))
        axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks], color=_FAINT, size=8)
        axes.minorticks_off()
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
        axes.grid(axis="x", color="0.92")
        axes.set_axisbelow(True)
        axes.axvline(1, color=_INK, linewidth=0.9)
    return figure


def _draw_column(axes: Axes, standings: Sequence[Standing]) -> None:
    def note(text: str, x: float, y: float, **style: Any) -> None:
        axes.annotate(text, (x, y), (4, 0), textcoords="offset points", va="center", **style)

    top, labels, headings = 0.0, {}, []
    for standing in standings:
        labels[top] = standing.op
        headings.append(top)
        note(f"{standing.mean:.2f}x geometric mean", 1, top, color=_INK, size=9, weight="bold")
        drawn = [row for row in standing.rows if row.speedup]
        for index, row in enumerate(drawn, start=1):
            place, speedup = top + index, standing.speedups[row.case]
            labels[place] = row.case.partition("/")[2]
            axes.barh(place, speedup - 1, height=0.72, left=1, color=LOSS if speedup < 1 else WIN)
            text = f"{speedup:.2f}x vs {row.fastest_rival}"
            note(text, max(speedup, 1), place, color=LOSS if speedup < 1 else _FAINT, size=7.5)
        top += _lines([standing])
    axes.set_yticks(list(labels), list(labels.values()), color=_FAINT, size=8)
    for place, label in zip(labels, axes.get_yticklabels(), strict=True):
        if place in headings:
            label.set(color=_INK, size=9, weight="bold")


def _columns(standings: Sequence[Standing]) -> list[Sequence[Standing]]:
    """One, or two that are as even as whole ops allow."""
    if len(standings) == 1 or _lines(standings) <= _MAX_LINES_IN_ONE_COLUMN:
        return [standings]
    splits = [[standings[:cut], standings[cut:]] for cut in range(1, len(standings))]
    return min(splits, key=lambda split: max(map(_lines, split)))


def _lines(standings: Sequence[Standing]) -> float:
    """An op has a heading, its bars and half a line of space."""
    return sum(len(standing.speedups) + 1.5 for standing in standings)
