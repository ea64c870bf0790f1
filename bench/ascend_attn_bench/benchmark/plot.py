"""Time against batch size and context, so that a slow size would be seen."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from ascend_attn_bench.benchmark.report import grouped
from ascend_attn_bench.benchmark.results import OURS, Row
from ascend_attn_bench.workloads.catalog import Workload, size, with_baselines

Point = tuple[int, Workload, Row]


def require_format(path: Path) -> None:
    formats = FigureCanvasBase.get_supported_filetypes()
    if path.suffix.lower()[1:] not in formats:
        raise ValueError(f"--plot {path}: the name must end in one of .{' .'.join(formats)}")


def require_plottable(path: Path, workloads: Sequence[Workload]) -> None:
    require_format(path)
    if not any(workload.point for workload in workloads):
        raise ValueError(
            "--plot draws decode, prefill, prefix and custom workloads; none is chosen"
        )


def plot(path: Path, workloads: Sequence[Workload], rows: Sequence[Row]) -> None:
    """One column for each sweep, and one row for each device."""
    swept = {(w.name, str(w.layer)): w for w in with_baselines(workloads) if w.point}
    points = [
        (workload.point, workload, row)
        for row in rows
        if (workload := swept.get((row.workload, row.shape))) and workload.point
    ]
    sweeps = list(grouped(points, lambda point: point[0][0]))
    devices = list(grouped(points, lambda point: point[2].device))
    if not points:
        return
    figure = Figure((4.6 * len(sweeps), 3.6 * len(devices)), layout="constrained")
    grid = figure.subplots(len(devices), len(sweeps), squeeze=False)
    for (device, sweep), panel in grouped(points, lambda p: (p[2].device, p[0][0])).items():
        axes = grid[devices.index(device), sweeps.index(sweep)]
        _draw(axes, [(x, workload, row) for (_, x), workload, row in panel])
        title, _, quantity = sweep.partition(": ")
        axes.set(title=title, xlabel=quantity, ylabel=f"µs a layer, {panel[0][2].basis}, {device}")
    figure.savefig(path, dpi=100)


def _draw(axes: Axes, points: list[Point]) -> None:
    several_shapes = len({row.shape for _, _, row in points}) > 1

    def label(point: Point) -> str:
        _, workload, row = point
        words = {
            row.implementation: True,
            "unshared": not workload.share_prefixes,
            row.mode: row.basis == "measured",
            row.shape: several_shapes,
        }
        return ", ".join(word for word, applies in words.items() if applies)

    for name, curve in grouped(points, label).items():
        xs, times = zip(*sorted((x, row.time_us) for x, _, row in curve), strict=True)
        axes.plot(xs, times, "o-" if name.startswith(OURS) else "s--", markersize=4, label=name)
    axes.set(xscale="log", yscale="log")
    sizes = sorted({x for x, _, _ in points})
    ticks = [x for x in sizes if len(sizes) <= 8 or x & (x - 1) == 0]
    axes.set_xticks(ticks, [size(x) for x in ticks])
    axes.set_xticks([], minor=True)
    axes.grid(alpha=0.3)
    axes.legend(fontsize="small")
