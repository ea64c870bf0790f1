"""Search for the fastest tiles that pass the compile gate, and save them for the backend.

The search measures on an NPU, where it also says whose prefill is faster. With no accelerator,
it goes by the estimate.
"""

import argparse
import statistics
import sys
from collections.abc import Mapping, Sequence

from ascend_attn.runtime import device_type
from ascend_attn.samples import Layer
from ascend_attn.tiling import tuned
from ascend_attn.tiling.tiling import Tiling
from ascend_attn_bench.benchmark.clocks import add_chip_argument, clocks_for
from ascend_attn_bench.benchmark.report import grouped, number, one_line
from ascend_attn_bench.benchmark.timing import Clock
from ascend_attn_bench.benchmark.tuning import Trial, prefill_times, search
from ascend_attn_bench.cli.flags import add_shape_arguments, layers_from
from ascend_attn_bench.output.table import table
from ascend_attn_vllm.selection import PREFILL


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_chip_argument(parser)
    parser.add_argument("--dry-run", action="store_true", help="search, but save nothing")
    add_shape_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if device_type() == "cuda":
        raise ValueError("a GPU cannot tune for Ascend: set TRITON_INTERPRET=1 to use the estimate")
    if args.mods:
        raise ValueError("tiles are not tuned for --mods: leave it out")
    layers, path = layers_from(args), tuned.default_path()
    clocks = clocks_for(args.chip, layers)
    if path.exists():
        tuned.load(path)  # a damaged file is an error now, and not after the search
    untuned, winners = 0, dict[Layer, Tiling]()
    for clock in clocks:
        for geometry, alike in grouped(layers, lambda layer: layer.geometry).items():
            best = _best(alike, clock)
            untuned += best is None
            winners |= dict.fromkeys(alike, best.tiling) if best else {}
            if best and not args.dry_run:
                tuned.save(path, {(clock.chip.name, geometry): best.tiling})
                print(f"Saved in {path}. The backend uses it from its next start.\n")
    if clocks[0].device == "npu":
        print(advice_on_prefill(winners, clocks[0]))
    return int(untuned > 0)


def advice_on_prefill(tilings: Mapping[Layer, Tiling], clock: Clock) -> str:
    lines, ratios = [], []
    for layer, tiling in tilings.items():
        for workload, own, stock in prefill_times(layer, tiling, clock):
            lines.append((workload, str(layer), number(own), number(stock)))
            ratios.append(own / stock)
    if not ratios:
        return f"CANN can take the prompts of none of these layers: leave {PREFILL} unset."
    ratio = statistics.geometric_mean(ratios)
    advice = (
        f"CANN's prefill is {number(ratio)}x as fast: set {PREFILL}=stock."
        if ratio > 1
        else f"Our prefill is {number(1 / ratio)}x as fast: leave {PREFILL} unset."
    )
    times = table(("workload", "shape", "ours", "CANN"), lines, left=2)
    return f"Prompts outside a graph: microseconds, {clock.basis}\n{times}\n{advice}"


def _best(layers: Sequence[Layer], clock: Clock) -> Trial | None:
    subject = f"{layers[0]} on {clock.name}"
    print(f"Tuning {subject}", file=sys.stderr)
    trials = list(search(layers, clock))
    timed = [trial for trial in trials if trial.time_us]
    best = min(timed, key=lambda trial: trial.time_us or 0, default=None)
    lines = [
        (
            f"{trial.tiling}{' (shipped)' if trial is trials[0] else ''}",
            "fastest" if trial is best else one_line(trial.rejection, 100),
            number(trial.time_us),
        )
        for trial in trials
    ]
    print(f"{subject}: microseconds, {clock.basis}, the geometric mean over the workloads")
    print(table(("tiling", "result", "time"), lines, left=2))
    if best is None:
        print(f"FAILED: no tiling works for {subject}, so none is saved.")
    return best
