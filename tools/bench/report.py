"""The results as a Markdown table, as JSON and as a chart."""

import json
import math
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

import tilewright
from tilewright._runtime import modes
from tools.bench import chart
from tools.bench.floor import Floor
from tools.bench.measure import Row

_COLUMNS = ("floor", "ours", "PyTorch", "ours/floor", "speed-up", "Python", "error", "check")
_CASE_WIDTH, _WIDTH = 32, 10


@dataclass(frozen=True)
class Setting:
    """What a reader needs to know about a run."""

    device: str
    backend: str
    batch_invariant: bool
    bandwidth_gb_s: float
    bf16_tflops: float
    tilewright_version: str
    torch_version: str

    @staticmethod
    def of(device: torch.device, backend: str | None, floor: Floor) -> "Setting":
        return Setting(
            device="the CPU" if device.type == "cpu" else torch.cuda.get_device_name(device),
            backend=backend or "default",
            batch_invariant=modes.batch_invariant,
            bandwidth_gb_s=floor.bandwidth,
            bf16_tflops=floor.tflops,
            tilewright_version=tilewright.__version__,
            torch_version=str(torch.__version__),
        )

    def __str__(self) -> str:
        mode = ", batch invariant" if self.batch_invariant else ""
        return f"On {self.device}, {self.backend} back end{mode}"


def heading(setting: Setting) -> str:
    rates = f"{setting.bandwidth_gb_s:.0f} GB/s and {setting.bf16_tflops:.3g} TFLOP/s"
    lines = [
        f"{setting}. The floor is at {rates}.",
        "Microseconds per step; Python's are per call. A time with * is not from a CUDA graph.",
        "",
        _cells("case", _COLUMNS),
        _cells("-" * _CASE_WIDTH, ["-" * (_WIDTH - 1) + ":"] * len(_COLUMNS)),
    ]
    return "\n".join(lines)


def line(row: Row) -> str:
    figures = [
        f"{row.floor_us:.1f}",
        f"{row.ours_us:.1f}" + ("" if row.ours_in_graph else "*"),
        f"{row.plain_us:.1f}" + ("" if row.plain_in_graph else "*"),
        f"{row.ours_us / row.floor_us:.2f}" if row.floor_us else "-",
        f"{row.plain_us / row.ours_us:.2f}x",
        "-" if row.python_us is None else f"{row.python_us:.1f}",
        f"{row.error:.1e}",
        "ok" if row.right else "WRONG",
    ]
    return _cells(row.case, figures)


def write(folder: Path, setting: Setting, rows: Sequence[Row]) -> list[Path]:
    """The files in `folder` are replaced only once all the new ones are whole."""
    with tempfile.TemporaryDirectory(dir=folder) as temporary:
        drafts = Path(temporary)
        (drafts / "results.md").write_text("\n".join([heading(setting), *map(line, rows), ""]))
        (drafts / "results.json").write_text(_json(setting, rows))
        chart.draw(str(setting), rows).savefig(drafts / "results.png", dpi=150)
        return [draft.replace(folder / draft.name) for draft in sorted(drafts.iterdir())]


def _cells(case: str, figures: Sequence[str]) -> str:
    cells = [case.ljust(_CASE_WIDTH), *(figure.rjust(_WIDTH) for figure in figures)]
    return f"| {' | '.join(cells)} |"


def _json(setting: Setting, rows: Sequence[Row]) -> str:
    def legal(value: object) -> object:
        return None if isinstance(value, float) and not math.isfinite(value) else value

    records = [{name: legal(value) for name, value in asdict(row).items()} for row in rows]
    return json.dumps(asdict(setting) | {"rows": records}, indent=2) + "\n"
