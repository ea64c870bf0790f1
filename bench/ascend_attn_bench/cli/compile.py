"""Put the kernels that a model's layers launch through the Ascend compiler, with no NPU.

It shows the on-chip memory that each uses, and fails on an overflow or a degraded schedule.
"""

import argparse
import re
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ascend_attn.chips import CHIPS, Chip
from ascend_attn.samples import Layer
from ascend_attn_bench.cli.flags import add_shape_arguments, chips_from, layers_from
from ascend_attn_bench.compiler import Compiled, CompileError, Finding, compile_launch
from ascend_attn_bench.compiler.calls import variants_of
from ascend_attn_bench.output.table import table, with_progress

MEMORIES = ("ub", "l1", "l0c")


class Target(NamedTuple):
    layer: Layer
    chip: Chip

    def __str__(self) -> str:
        return f"{self.layer} on {self.chip.name}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--chip", action="extend", nargs="+", metavar="NAME", help=f"of {', '.join(CHIPS)} (all)")
    add("--lse", action="store_true", help="also the calls that return or merge a log-sum-exp")
    add("--dump", type=Path, metavar="FOLDER", help="save each scheduled program there")
    add_shape_arguments(parser)


def run(args: argparse.Namespace) -> int:
    chips = chips_from(args, list(CHIPS.values()))
    targets = [Target(layer, chip) for layer in layers_from(args) for chip in chips]
    if args.dump:
        args.dump.mkdir(parents=True, exist_ok=True)
    results: dict[Compiled, tuple[Target, str]] = {}  # a variant that layers share is listed once
    for target in with_progress(targets):
        for launch in variants_of(replace(target.layer, lse=args.lse), target.chip):
            try:
                compiled = compile_launch(launch, target.chip)
            except CompileError as error:
                compiled = Compiled((Finding("rejected", str(error)),), {}, {}, "", (0, 1))
            results.setdefault(compiled, (target, launch.kernel.__name__))

    headers = ["layer", "chip", "kernel", "result", *(f"{m.upper()} KiB" for m in MEMORIES)]
    headers.append("UB KiB at once")
    print(table(headers, [_row(compiled, *about) for compiled, about in results.items()], left=4))
    for number, (compiled, (target, kernel)) in enumerate(results.items(), 1):
        for finding in compiled.findings:
            print(f"FAILED {kernel} for {target}: {finding}")
        if args.dump and compiled.program:
            name = re.sub(r"\W+", "-", f"{number} {kernel} {target}")
            (args.dump / f"{name}.mlir").write_text(compiled.program)
    passed = sum(compiled.passed for compiled in results)
    print(f"{passed} of {len(results)} kernel variants passed. None was run.")
    return int(passed < len(results))


def _row(compiled: Compiled, target: Target, kernel: str) -> list[str]:
    result = ", ".join(dict.fromkeys(finding.kind for finding in compiled.findings)) or "ok"
    ub, l1, l0c = (f"{compiled.buffers.get(memory, 0) / 1024:.0f}" for memory in MEMORIES)
    ub = f"{ub} of {target.chip.unified_buffer >> 10}"
    alive = f"{compiled.alive.get('ub', 0) / 1024:.0f}"
    return [str(target.layer), target.chip.name, kernel, result, ub, l1, l0c, alive]
