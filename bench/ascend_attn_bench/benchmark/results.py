"""What a run finds, and its JSON file."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

FORMAT_VERSION = 2  # version 1 has no `models`, `ranks`, `tiles` or `absent`
OURS = "ascend-attn"
INTERRUPTED = "interrupted"  # the reason of a workload that Ctrl-C left out


@dataclass(frozen=True)
class Row:
    workload: str
    implementation: str
    time_us: float  # for one layer; the median, if measured
    basis: str  # "measured" or "estimated"
    mode: str  # "eager", "graph" or "host" if measured; "device" if estimated
    device: str
    shape: str = ""
    settings: str = ""
    spread_us: float | None = None  # between the quartiles
    gb_per_s: float | None = None
    tflop_per_s: float | None = None
    bandwidth_share: float | None = None
    compute_share: float | None = None
    counted: dict[str, float] = field(default_factory=dict)

    @property
    def ceiling_share(self) -> float | None:
        """The share of whichever ceiling binds."""
        return max(self.bandwidth_share or 0, self.compute_share or 0) or None


@dataclass(frozen=True)
class Failure:
    """An implementation that should have run a workload, but gave a wrong result or an error."""

    workload: str
    implementation: str
    device: str
    shape: str
    reason: str


@dataclass(frozen=True)
class Verdict:
    target: str
    workload: str
    device: str
    shape: str
    value: float
    margin: float  # 1 is the target itself, and more is better
    met: bool


@dataclass(frozen=True)
class Tiles:
    device: str
    shape: str
    tiling: dict[str, Any]
    tuned: bool


@dataclass
class Results:
    machine: dict[str, Any]
    rows: list[Row] = field(default_factory=list)
    targets: list[Verdict] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    models: list[str] = field(default_factory=list)  # those that were named
    ranks: list[int] = field(default_factory=list)
    tiles: list[Tiles] = field(default_factory=list)
    absent: dict[str, str] = field(default_factory=dict)  # peers that were asked for, and why

    @classmethod
    def load(cls, path: Path) -> "Results":
        try:
            fields = json.loads(path.read_bytes())
            if (version := fields.pop("format_version")) not in (1, FORMAT_VERSION):
                raise ValueError(f"its format is {version!r}, and this release reads 1 and 2")
            kinds = {"rows": Row, "targets": Verdict, "failures": Failure, "tiles": Tiles}
            lists = {n: [kinds[n](**each) for each in fields[n]] for n in kinds.keys() & fields}
            return cls(**fields | lists)
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else error
            raise ValueError(f"{path} is not a file of `bench --json`: {cause}") from None

    def save(self, path: Path) -> None:
        path.write_text(json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}, indent=1))
