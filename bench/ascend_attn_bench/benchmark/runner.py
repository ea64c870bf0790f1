"""Puts workloads to every implementation that a device can run."""

import importlib.util
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import contextmanager
from functools import partial
from multiprocessing import get_context

import torch

from ascend_attn.samples import Layer
from ascend_attn.tiling import tuned
from ascend_attn.tiling.choice import is_tuned, variant_for
from ascend_attn_bench.benchmark.implementations import ASCEND_ATTN, Implementation
from ascend_attn_bench.benchmark.results import INTERRUPTED, OURS, Failure, Results, Row, Tiles
from ascend_attn_bench.benchmark.targets import verdicts
from ascend_attn_bench.benchmark.timing import Clock, Timing
from ascend_attn_bench.workloads.catalog import Workload, with_baselines
from ascend_attn_bench.workloads.work import work_of

MAX_PROCESSES = 8  # each takes about a gigabyte
Outcome = tuple[list[Row], list[Failure]]


def run(
    clock: Clock, workloads: Sequence[Workload], peers: Sequence[Implementation], results: Results
) -> None:
    """Add rows, verdicts and failures to `results`. One failure does not end the run."""
    peers = [peer for peer in peers if not obstacle(peer, clock)]
    every = with_baselines(workloads)
    layers = dict.fromkeys(workload.layer for workload in every)
    results.tiles += [_tiles(layer, clock) for layer in layers]
    outcomes: dict[Workload, Outcome] = {}
    try:
        with _finished(clock, partial(_outcome, clock, peers), every) as finished:
            for number, (workload, outcome) in enumerate(finished, 1):
                outcomes[workload] = outcome
                print(f"[{number}/{len(every)}] {workload}", file=sys.stderr, flush=True)
    finally:  # also after Ctrl-C
        rows = {}
        for workload in every:
            cut = Failure(workload.name, OURS, clock.name, str(workload.layer), INTERRUPTED)
            rows[workload], failures = outcomes.get(workload, ([], [cut]))
            results.rows += rows[workload]
            results.failures += failures
        for workload in workloads:
            results.targets += verdicts(workload, rows)


def obstacle(peer: Implementation, clock: Clock) -> str:
    """Why a peer can run no workload here, if so."""
    if peer.device not in (None, clock.device):
        return f"it needs {'an NPU' if peer.device == 'npu' else 'a GPU'}"
    return "" if importlib.util.find_spec(peer.package) else f"{peer.package} is not installed"


def _tiles(layer: Layer, clock: Clock) -> Tiles:
    tiling = variant_for(layer.geometry, clock.chip).tiling
    fields = tuned.as_json(tiling)
    return Tiles(clock.name, str(layer), fields, is_tuned(layer.geometry, clock.chip))


@contextmanager
def _finished(
    clock: Clock, job: Callable[[Workload], Outcome], workloads: Sequence[Workload]
) -> Iterator[Iterator[tuple[Workload, Outcome]]]:
    """Measurements take turns on their device. Estimates are independent, and use every core."""
    if clock.basis == "measured":
        yield ((workload, job(workload)) for workload in workloads)
        return
    processes = min(len(os.sched_getaffinity(0)), MAX_PROCESSES)
    # The jobs reach the processes by the fork, since a user's functions cannot be pickled.
    jobs = [partial(job, workload) for workload in workloads]
    pool = ProcessPoolExecutor(processes, get_context("fork"), partial(_start_process, jobs))
    try:
        futures = {pool.submit(_do_job, number): each for number, each in enumerate(workloads)}
        yield ((futures[future], future.result()) for future in as_completed(futures))
    finally:
        pool.shutdown(cancel_futures=True)


_jobs: list[Callable[[], Outcome]] = []  # of a process of the pool


def _do_job(number: int) -> Outcome:
    return _jobs[number]()


def _start_process(jobs: Sequence[Callable[[], Outcome]]) -> None:
    _jobs[:] = jobs
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # end with no traceback


def _outcome(clock: Clock, peers: Sequence[Implementation], workload: Workload) -> Outcome:
    rivals = [peer for peer in peers if workload.has_peers and peer.operation == workload.operation]
    rows, failures = [], []
    for each in (ASCEND_ATTN, *rivals):
        try:
            timings = clock.time(workload, each)
        except Exception as error:  # a wrong result, a refused shape, or too little memory
            subject = workload.name, each.name, clock.name, str(workload.layer)
            failures.append(Failure(*subject, f"{type(error).__name__}: {error}".strip()))
        else:
            rows += [_row(clock, workload, each.name, timing) for timing in timings]
    return rows, failures


def _row(clock: Clock, workload: Workload, implementation: str, timing: Timing) -> Row:
    work = work_of(workload)
    bandwidth, flops = (1e6 * amount / timing.time_us for amount in (work.bytes, work.flops))
    return Row(
        workload=workload.name,
        implementation=implementation,
        time_us=timing.time_us,
        basis=clock.basis,
        mode=timing.mode,
        device=clock.name,
        shape=str(workload.layer),
        settings=timing.settings,
        spread_us=timing.spread_us,
        gb_per_s=bandwidth / 1e9 or None,
        tflop_per_s=flops / 1e12 or None,
        bandwidth_share=bandwidth / clock.bandwidth or None,
        compute_share=flops / clock.flops or None,
        counted=timing.counted,
    )
