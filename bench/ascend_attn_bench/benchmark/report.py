"""Results as tables."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from ascend_attn_bench.benchmark.results import INTERRUPTED, OURS, Results, Row, Verdict
from ascend_attn_bench.output.table import markdown_table, table

Item = TypeVar("Item")
Key = TypeVar("Key")

BASES = {
    "estimated": "estimated from the compiled programs, not measured",
    "measured": "measured: the median, and the spread between the quartiles",
}


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def as_text(results: Results) -> str:
    """For each device, every row; then each target's worst case, and any failure."""
    sections = []
    for (device, basis), rows in grouped(results.rows, lambda r: (r.device, r.basis)).items():
        sections.append(f"{device}: microseconds, {BASES[basis]}\n" + _all_rows(rows))
    for device, verdicts in grouped(results.targets, lambda verdict: verdict.device).items():
        lines = [_worst(each) for each in grouped(verdicts, lambda v: v.target).values()]
        headers = "target", "worst workload", "worst", "best", "met"
        sections.append(f"Targets on {device}\n" + table(headers, lines, left=2))
    sections += [
        f"FAILED {each.implementation}, {each.workload} ({each.shape}) on {each.device}: "
        + one_line(each.reason, 300)
        for each in results.failures
        if each.reason != INTERRUPTED
    ]
    sections += [f"{peer} did not run: {why}" for peer, why in results.absent.items()]
    return "\n\n".join(sections)


def changes(before: Results, now: Results) -> str:
    """Each time beside that of the same row in an earlier run."""

    def key(row: Row) -> tuple[str, ...]:
        return row.workload, row.shape, row.implementation, row.device, row.mode

    earlier = {key(row): row.time_us for row in before.rows}
    lines = [
        (*key(row), number(old), number(row.time_us), f"{row.time_us / old - 1:+.1%}")
        for row in now.rows
        if (old := earlier.get(key(row)))
    ]
    headers = "workload", "shape", "implementation", "device", "mode", "before", "now", "change"
    tilings = {(each.device, each.shape): each.tiling for each in before.tiles}
    notes = [
        f"{each.shape} on {each.device} had other tiles."
        for each in now.tiles
        if tilings.get((each.device, each.shape), each.tiling) != each.tiling
    ]
    title = f"Change from the baseline, which has {len(lines)} of these {len(now.rows)} rows"
    return "\n".join([title, *([table(headers, lines, left=5)] if lines else []), *notes])


def _all_rows(rows: Sequence[Row]) -> str:
    ours = {(r.workload, r.shape, r.mode): r.time_us for r in rows if r.implementation == OURS}
    columns: dict[str, Callable[[Row], str]] = {
        "workload": lambda r: r.workload,
        "shape": lambda r: r.shape,
        "implementation": lambda r: r.implementation + (f" ({r.settings})" if r.settings else ""),
        "mode": lambda r: r.mode if r.mode in ("eager", "graph") else "",
        "time": lambda r: number(r.time_us),
        "spread": lambda r: number(r.spread_us),
        "GB/s": lambda r: number(r.gb_per_s),
        "TFLOP/s": lambda r: number(r.tflop_per_s),
        "of ceiling": lambda r: percent(r.ceiling_share),
        "over ours": lambda r: _ratio(r, ours.get((r.workload, r.shape, r.mode))),
    }
    cells = {name: [cell(row) for row in rows] for name, cell in columns.items()}
    cells = {name: column for name, column in cells.items() if any(column)}
    return table(list(cells), list(zip(*cells.values(), strict=True)), list(cells).index("time"))


def _ratio(row: Row, ours: float | None) -> str:
    return f"{number(row.time_us / ours)}x" if ours and row.implementation != OURS else ""


def _worst(verdicts: Sequence[Verdict]) -> tuple[str, ...]:
    worst, best = (pick(verdicts, key=lambda verdict: verdict.margin) for pick in (min, max))
    met = f"{sum(verdict.met for verdict in verdicts)} of {len(verdicts)}"
    return (
        worst.target,
        f"{worst.workload} ({worst.shape})" if worst.shape else worst.workload,
        number(worst.value),
        number(best.value),
        met,
    )


def as_markdown(results: Results) -> str:
    """The same, short enough for a page: one line a workload, with the devices side by side."""
    rows = [row for row in results.rows if row.mode in ("device", "graph")]
    devices = list(grouped(rows, lambda row: row.device))
    targets = [
        [target, *(_range([v for v in verdicts if v.device == device]) for device in devices)]
        for target, verdicts in grouped(results.targets, lambda verdict: verdict.target).items()
        if verdicts[0].device in devices
    ]
    headers = [name for device in devices for name in (f"{device} µs", "Of ceiling", "Best peer")]
    times = [
        [*name, *(cell for device in devices for cell in _summary(group, device))]
        for name, group in grouped(rows, lambda row: (row.workload, row.shape)).items()
    ]
    basis = " and ".join(BASES[basis] for basis in grouped(rows, lambda row: row.basis))
    parts = (
        f"Times are {basis}.",
        markdown_table(["Target", *devices], targets),
        markdown_table(["Workload", "Shape", *headers], times, left=2),
    )
    return "\n\n".join(parts) + "\n"


def _range(verdicts: Sequence[Verdict]) -> str:
    if not verdicts:
        return ""
    _, _, worst, best, met = _worst(verdicts)
    return f"{worst} ({met} met)" if worst == best else f"{worst} to {best} ({met} met)"


def _summary(rows: Sequence[Row], device: str) -> Iterator[str]:
    here = [row for row in rows if row.device == device]
    ours = next((row for row in here if row.implementation == OURS), None)
    peer = min((r for r in here if r is not ours), key=lambda row: row.time_us, default=None)
    yield number(ours.time_us) if ours else ""
    yield percent(ours.ceiling_share) if ours else ""
    yield _ratio(peer, ours.time_us) if ours and peer else ""


def number(value: float | None) -> str:
    """Three significant figures, with no exponent."""
    if value is None:
        return ""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}" if value >= 1e-4 else "0"


def percent(share: float | None) -> str:
    return "" if share is None else f"{share:.0%}"


def one_line(text: str, width: int) -> str:
    return " ".join(text.split())[:width]
