"""Time the kernels beside their peers. With no accelerator, count their work and estimate it."""

import argparse
import itertools
import sys
from collections.abc import Iterator
from pathlib import Path

from ascend_attn.samples import Layer
from ascend_attn.tiling import tuned
from ascend_attn_bench.benchmark import report, runner
from ascend_attn_bench.benchmark.clocks import add_chip_argument, clocks_for
from ascend_attn_bench.benchmark.host.rows import HOST, host_rows
from ascend_attn_bench.benchmark.implementations import PEERS
from ascend_attn_bench.benchmark.results import OURS, Results
from ascend_attn_bench.cli.flags import (
    add_shape_arguments,
    layers_from,
    names_a_shape,
    output_file,
    positive,
)
from ascend_attn_bench.output.machine import describe_machine, model_label
from ascend_attn_bench.workloads import catalog
from ascend_attn_bench.workloads.catalog import Workload, matches


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--only", nargs="+", default=[], metavar="NAME", help="workloads, families or globs")
    add("--list", action="store_true", help="name the workloads, and run nothing")
    add_chip_argument(parser)
    add("--vendor", action="store_true", help="add a second estimate, from Huawei's own model")
    names = [peer.name for peer in PEERS]
    add("--peers", nargs="*", choices=names, help="(all; give no name for none)")
    add("--json", type=output_file, metavar="FILE", help="write every row")
    add("--baseline", type=Path, metavar="FILE", help="show the change from an earlier --json")
    add("--markdown", type=output_file, metavar="FILE", help="write a summary")
    add("--plot", type=output_file, metavar="FILE", help="draw time against batch and context")
    add = parser.add_argument_group("lengths", "Any of these replaces the workloads.").add_argument
    add("--batch", nargs="+", type=positive, metavar="N", help="requests (1)")
    add("--context", nargs="+", type=positive, metavar="N", help="tokens of each, all told (2K)")
    add("--queries", nargs="+", type=positive, metavar="N", help="new tokens of each (1)")
    add_shape_arguments(parser)


def run(args: argparse.Namespace) -> int:
    layers = layers_from(args)
    chosen, with_host = _select(args, layers)
    if args.list:
        print(*[f"{each.name:32}{each.layer}" for each in chosen], *[HOST] * with_host, sep="\n")
        return 0
    if args.plot:
        from ascend_attn_bench.benchmark import plot  # matplotlib is optional

        plot.require_plottable(args.plot, chosen)

    tuned.in_use()  # a damaged file is one error, and not one for each workload
    clocks = clocks_for(args.chip, layers, args.vendor)
    baseline = args.baseline and Results.load(args.baseline.expanduser())
    models = [model_label(model) for model in args.model or ()]
    results = Results(describe_machine(), models=models, ranks=args.tp or [1])
    peers = [peer for peer in PEERS if args.peers is None or peer.name in args.peers]
    try:
        for clock in clocks:
            print(f"{clock.name}: times will be {clock.basis}", file=sys.stderr)
            possible = [each for each in chosen if clock.chip.fp8 or not each.needs_fp8]
            runner.run(clock, possible, peers, results)
        if with_host:
            host_rows(results)
    except KeyboardInterrupt:
        if results.rows:
            _deliver(results, baseline, chosen, args)
            print("Interrupted: only the finished workloads are reported.", file=sys.stderr)
        raise
    heard = {row.implementation for row in results.rows}
    heard |= {failure.implementation for failure in results.failures}
    results.absent = {
        peer.name: runner.obstacle(peer, clocks[0]) or "it can compute none of these workloads"
        for peer in peers
        if args.peers and peer.name not in heard
    }
    _deliver(results, baseline, chosen, args)
    return int(any(failure.implementation == OURS for failure in results.failures))


def _deliver(
    results: Results, baseline: Results | None, chosen: list[Workload], args: argparse.Namespace
) -> None:
    print(report.as_text(results))
    if baseline:
        print(f"\n{report.changes(baseline, results)}")
    if args.json:
        results.save(args.json)
    if args.markdown:
        args.markdown.write_text(report.as_markdown(results), encoding="utf-8")
    if args.plot:
        from ascend_attn_bench.benchmark import plot

        plot.plot(args.plot, chosen, results.rows)


def _select(args: argparse.Namespace, layers: list[Layer]) -> tuple[list[Workload], bool]:
    """The workloads asked for, and whether the host's cost is among them."""
    known = list(_workloads(args, layers))
    names = [HOST, *(workload.name for workload in known)]
    for pattern in args.only:
        if not any(matches(name, [pattern]) for name in names):
            families = ", ".join(dict.fromkeys(name.partition("/")[0] for name in names))
            raise ValueError(f"no workload matches {pattern!r}; see --list. Families: {families}")
    custom = args.batch or args.context or args.queries
    with_host = matches(HOST, args.only) and bool(args.only or not custom)
    return [workload for workload in known if matches(workload.name, args.only)], with_host


def _workloads(args: argparse.Namespace, layers: list[Layer]) -> Iterator[Workload]:
    if args.batch or args.context or args.queries:
        sizes = layers, args.batch or [1], args.context or [2048], args.queries or [1]
        yield from itertools.starmap(catalog.custom, dict.fromkeys(itertools.product(*sizes)))
        return
    for layer in layers:
        yield from catalog.standard(layer)
    if not names_a_shape(args):
        yield from catalog.features()
        yield from catalog.sharded()
