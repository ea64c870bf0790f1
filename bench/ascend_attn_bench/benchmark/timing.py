"""What the two ways of finding a time have in common."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from ascend_attn.chips import Chip
from ascend_attn_bench.benchmark.implementations import Implementation
from ascend_attn_bench.benchmark.implementations.call import Call
from ascend_attn_bench.workloads.catalog import Workload


@dataclass(frozen=True)
class Timing:
    time_us: float
    mode: str
    settings: str = ""
    spread_us: float | None = None
    counted: dict[str, float] = field(default_factory=dict)


class Clock(Protocol):
    """Times workloads on one device, real or modelled."""

    name: str
    basis: str
    chip: Chip  # the one that is planned and tiled for
    device: str  # where the tensors live
    bandwidth: float  # the ceilings: bytes a second
    flops: float

    def time(self, workload: Workload, implementation: Implementation) -> list[Timing]:
        """One timing per mode, at the fastest setting. None if the workload is unsupported."""


def fastest(calls: Sequence[Call], attempt: Callable[[int], list[Timing]]) -> list[Timing]:
    """The best time in each mode, trying calls by index. Failing is an error only if all fail."""
    found: dict[int, list[Timing]] = {}
    errors = []
    for index, call in enumerate(calls):
        try:
            if call.series not in found:
                with call.context():
                    found[call.series] = attempt(index)
        except Exception as error:  # peers assert, and each compiler raises classes of its own
            errors.append(error)
    if errors and not found:
        raise errors[0]
    by_mode = zip(*found.values(), strict=True)
    return [min(timings, key=lambda timing: timing.time_us) for timings in by_mode]
