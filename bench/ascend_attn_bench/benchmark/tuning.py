"""The search for a shape's fastest tiles."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from ascend_attn.samples import Layer
from ascend_attn.tiling.candidates import candidates
from ascend_attn.tiling.choice import schedule_for
from ascend_attn.tiling.tiling import Tiling
from ascend_attn_bench.benchmark.implementations import Implementation, cann, ours
from ascend_attn_bench.benchmark.results import OURS
from ascend_attn_bench.benchmark.timing import Clock
from ascend_attn_bench.compiler import compile_launch
from ascend_attn_bench.compiler.calls import variants_of
from ascend_attn_bench.output.table import with_progress
from ascend_attn_bench.workloads.catalog import for_tuning
from ascend_attn_vllm.selection import PREFILL


class Trial(NamedTuple):
    tiling: Tiling
    time_us: float | None = None  # the geometric mean over the workloads
    rejection: str = ""


def search(layers: Sequence[Layer], clock: Clock) -> Iterator[Trial]:
    """Try the shipped tiling, and then the others. The layers have one geometry, so one tiling."""
    tilings = candidates(layers[0].geometry, clock.chip, schedule_for(clock.chip))
    for tiling in with_progress(tilings):
        try:
            finding = next(_findings(layers, tiling, clock), "")
            yield Trial(tiling, None if finding else _time(layers, tiling, clock), finding)
        except Exception as error:  # a wrong result, or an error from any stage of a compiler
            yield Trial(tiling, rejection=f"{type(error).__name__}: {error}")


def prefill_times(layer: Layer, tiling: Tiling, clock: Clock) -> Iterator[tuple[str, float, float]]:
    """For each workload of prompts that CANN could take: our time outside a graph, and CANN's."""
    both = (
        Implementation(OURS, partial(ours.calls, tiling=tiling)),
        Implementation(f"{PREFILL}=stock", cann.handed_over),
    )
    for workload in for_tuning(layer):
        if workload.family in ("prefill", "chunked"):
            timings = (timing for each in both for timing in clock.time(workload, each))
            own, *stock = (timing.time_us for timing in timings if timing.mode == "eager")
            yield from ((workload.name, own, time_us) for time_us in stock)


def _findings(layers: Sequence[Layer], tiling: Tiling, clock: Clock) -> Iterator[str]:
    for layer in layers:
        # MLA's prefill, which has no cache, merges its parts by their log-sum-exp.
        for launch in variants_of(replace(layer, lse=not layer.geometry.paged), clock.chip, tiling):
            yield from map(str, compile_launch(launch, clock.chip).findings)


def _time(layers: Sequence[Layer], tiling: Tiling, clock: Clock) -> float:
    tiled = Implementation(OURS, partial(ours.calls, tiling=tiling))
    return statistics.geometric_mean(
        timing.time_us
        for layer in layers
        for workload in for_tuning(layer)
        for timing in clock.time(workload, tiled)
        if timing.mode != "eager"
    )
