"""What a comparison finds, as a table, a JSON file and a plot."""

import json
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ascend_attn_bench.benchmark.report import number
from ascend_attn_bench.comparison.agreement import Agreement, Answer, agreement
from ascend_attn_bench.comparison.load import METRICS, Load

FORMAT_VERSION = 1


class Side(NamedTuple):
    """One server's results."""

    name: str
    runs: dict[Load, list[dict[str, float]]]
    answers: list[Answer]

    def summary(self, load: Load, metric: str) -> tuple[float, float]:
        """The median of the runs, and half of their range."""
        values = [run[metric] for run in self.runs[load]]
        return statistics.median(values), (max(values) - min(values)) / 2


@dataclass(frozen=True)
class Comparison:
    machine: dict[str, Any]
    model: str
    flags: str
    sides: tuple[Side, Side]  # ours is the second
    note: str = ""  # why the first is not stock

    @property
    def agreement(self) -> Agreement:
        return agreement(*(side.answers for side in self.sides))

    def as_text(self, table: Callable[..., str], quote: Callable[[str], str] = str) -> str:
        first, second = self.sides
        lines = []
        for load in second.runs:
            for metric, label in METRICS.items():
                old, new = (side.summary(load, metric) for side in self.sides)
                cells = (f"{number(median)} ± {number(spread)}" for median, spread in (old, new))
                lines.append((load.name, label, *cells, _format_gain(metric, old[0], new[0])))
        repeats = len(next(iter(second.runs.values())))
        parts = (
            quote(f"{self.model} {self.flags}".strip()),
            quote(self.note),
            f"Measured on {self.machine['device']}: the median of {repeats} runs, and half their "
            "range. A gain above 1x favours the second.",
            table(("load", "measure", first.name, second.name, "gain"), lines, left=2),
            "\n".join(f"- {load}" for load in second.runs),
            _sentence(self.agreement),
        )
        return "\n\n".join(filter(None, parts))

    def save(self, path: Path) -> None:
        loads = [
            load._asdict() | {"runs": {side.name: side.runs[load] for side in self.sides}}
            for load in self.sides[1].runs
        ]
        fields = {name: getattr(self, name) for name in ("machine", "model", "flags", "note")}
        fields |= {"loads": loads, "agreement": self.agreement._asdict()}
        path.write_text(json.dumps({"format_version": FORMAT_VERSION, **fields}, indent=1))

    def plot(self, path: Path) -> None:
        from matplotlib.figure import Figure  # optional

        loads, figure = list(self.sides[1].runs), Figure((13, 3.8), layout="constrained")
        for axes, metric in zip(figure.subplots(1, len(METRICS)), METRICS, strict=True):
            for shift, side in zip((-0.2, 0.2), self.sides, strict=True):
                medians, spreads = zip(*(side.summary(load, metric) for load in loads), strict=True)
                places = [index + shift for index in range(len(loads))]
                axes.bar(places, medians, 0.4, yerr=spreads, label=side.name)
            axes.set_xticks(range(len(loads)), [load.name for load in loads])
            axes.set_title(METRICS[metric])
        figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2)
        figure.suptitle(f"{self.model}, measured on {self.machine['device']}", parse_math=False)
        figure.savefig(path, dpi=100)


def _format_gain(metric: str, old: float, new: float) -> str:
    if not (old and new):  # the time per token is 0 if each answer arrives in one chunk
        return "n/a"
    return f"{number(new / old if metric == 'output_throughput' else old / new)}x"


def _sentence(found: Agreement) -> str:
    text = f"Greedy answers agree on {found.same} of {found.tokens} tokens."
    if not found.same:
        return text
    return (
        f"{text} Their log-probabilities differ by {found.mean_difference:.2g} on average, "
        f"and by {found.largest_difference:.2g} at most."
    )
