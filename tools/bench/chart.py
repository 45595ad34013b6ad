"""A line for each case, with its three times on a logarithmic axis."""

from collections.abc import Sequence

from matplotlib.figure import Figure

from tools.bench.measure import Row


def draw(title: str, rows: Sequence[Row]) -> Figure:
    figure = Figure(figsize=(9, 1.6 + 0.32 * len(rows)), layout="constrained")
    axes = figure.subplots()
    places = range(len(rows))
    floor, ours = [row.floor_us for row in rows], [row.ours_us for row in rows]
    plain = [row.plain_us for row in rows]
    axes.hlines(places, floor, plain, color="0.85", zorder=1)
    axes.scatter(floor, places, s=120, marker="|", color="black", label="floor")
    axes.scatter(ours, places, s=50, marker="o", color="tab:blue", label="tilewright")
    axes.scatter(plain, places, s=40, marker="s", color="tab:orange", label="plain PyTorch")
    axes.set_yticks(places, [row.case + ("" if row.right else " (WRONG)") for row in rows])
    axes.set(title=title, xscale="log", xlabel="microseconds", ylim=(len(rows) - 0.5, -0.5))
    axes.grid(axis="x", color="0.92")
    axes.set_axisbelow(True)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return figure
