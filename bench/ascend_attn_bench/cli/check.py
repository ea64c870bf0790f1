"""Compare every operation with the reference on this device, eagerly and under graph replay.

With no model or shape, it checks one small layer for each option of the kernels. With --compiled,
it needs no NPU: it simulates the programs that the Ascend compiler makes, and also finds races,
deadlocks and stray addresses in them.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path

import torch

from ascend_attn.chips import CHIPS, Chip, current_chip
from ascend_attn.layers import spans
from ascend_attn.layers.mask import OPTIONS, UNMASKED, Mask
from ascend_attn.layers.shard import Shard
from ascend_attn.runtime import device_type
from ascend_attn.samples import Layer
from ascend_attn.tiling.choice import variant_for
from ascend_attn_bench.check.operations import OPERATIONS, Check
from ascend_attn_bench.cli.flags import (
    add_shape_arguments,
    chips_from,
    flags_for,
    layers_from,
    names_a_shape,
    output_file,
    positive,
)
from ascend_attn_bench.output.machine import anonymous, describe_machine, device_name, unrooted
from ascend_attn_bench.output.table import with_progress
from ascend_attn_bench.workloads.shapes import Deployment, Shape

FORMAT_VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    # The interpreter runs one program after another, so it has no race to expose.
    repeats, requests = (1, 1) if device_type() == "cpu" else (20, 24)
    add("--compiled", action="store_true", help="simulate the Ascend compiler's programs")
    chips = f"for --compiled: of {', '.join(CHIPS)} (that of ASCEND_ATTN_CHIP, or 910B3)"
    add("--chip", action="extend", nargs="+", metavar="NAME", help=chips)
    add("--only", nargs="+", choices=OPERATIONS, default=OPERATIONS, help="(all)")
    add("--repeats", type=positive, default=repeats, metavar="N", help="runs of each (%(default)s)")
    add(
        "--requests", type=positive, default=requests, metavar="N", help="random ones (%(default)s)"
    )
    add("--seed", type=int, default=0, metavar="N", help="of the lengths and values (0)")
    add("--report", type=output_file, metavar="FILE", help="write JSON to attach to a bug")
    add_shape_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if args.chip and not args.compiled:
        raise ValueError("--chip needs --compiled. To tile for a chip, set ASCEND_ATTN_CHIP")
    chips = chips_from(args, [current_chip()]) if args.compiled else [current_chip()]
    checks = [check for chip in chips for check in _checks(args, chip)]
    if not checks:
        raise ValueError("--only write: none of these layers has a cache that the kernels write")
    tilings = {check: variant_for(check.layer.geometry, check.chip).tiling for check in checks}
    entries = []
    try:
        for check in with_progress(checks):
            entries.append(_entry(check) | {"tiling": str(tilings[check])})
    finally:  # also after Ctrl-C
        if args.report and entries:
            _write_report(args.report, entries)
    passed = sum(entry["fault"] is None for entry in entries)
    where = "Triton's interpreter" if device_type() == "cpu" else device_name()
    names = " and ".join(chip.name for chip in chips)
    how = f"on {where}, tiled for {names}."
    how = f"in a simulation of {names}. None ran on an NPU." if args.compiled else how
    print(f"{passed} of {len(checks)} checks passed {how}")
    return int(passed < len(checks))


def _entry(check: Check) -> dict[str, str | None]:
    fault, command = check.first_fault(), _command(check)
    if fault:
        print(f"FAILED {check}: {fault}\n  To reproduce: {command}", flush=True)
    return {"check": str(check), "fault": fault and anonymous(fault), "command": unrooted(command)}


def _checks(args: argparse.Namespace, chip: Chip) -> Iterator[Check]:
    settings = chip, args.compiled, args.seed, args.repeats, args.requests
    for layer in layers_from(args) if names_a_shape(args) else _every_option(chip):
        g = layer.geometry
        for operation in dict.fromkeys(args.only):
            if operation != "write" or (g.paged and not g.latent):
                yield Check(operation, layer, *settings)


def _every_option(chip: Chip) -> Iterator[Layer]:
    plain = Shape(8, 2, 128)
    yield plain.on_rank(Deployment())
    yield plain.on_rank(Deployment(batch_invariant=True))
    yield plain.on_rank(Deployment(kv_dtype=torch.int8, scales="channel"))
    if chip.fp8:
        yield plain.on_rank(Deployment(kv_dtype=torch.float8_e4m3fn))
    windowed = Shape(7, 1, 64, mask=Mask.of(window=200), sinks=True)
    yield windowed.on_rank(Deployment(dtype=torch.float16))
    yield Shape(2, 2, 80, alibi=True).on_rank(Deployment(dtype=torch.float32, page_size=32))
    yield Shape(2, 1, 256, softcap=5.0).on_rank(Deployment())
    for name in OPTIONS:
        yield Shape(2, 1, 64, mask=Mask.of(True, **{name: 48})).on_rank(Deployment())
    yield Shape(2, 2, 64, mask=UNMASKED, cached=False).on_rank(Deployment())
    yield Shape(2, 2, 192, 128, cached=False).on_rank(Deployment())
    yield Shape(16, 1, 512, rope_dim=64).on_rank(Deployment())
    yield Shape(16, 1, 512, rope_dim=64, mask=Mask(shard=Shard(1, 2, 16))).on_rank(Deployment())
    if chip.fp8:
        yield Shape(16, 1, 512, rope_dim=64).on_rank(Deployment(kv_dtype=torch.float8_e4m3fn))
    yield Shape(4, 2, 72).on_rank(Deployment())
    yield plain.on_rank(Deployment()).with_mods(spans)


def _command(check: Check) -> str:
    command = "ascend-attn check"
    if check.compiled:
        command += f" --compiled --chip {check.chip.name}"
    elif device_type() != "npu":
        command = f"ASCEND_ATTN_CHIP={check.chip.name} {command}"
    run = f"--seed {check.seed} --repeats {check.repeats} --requests {check.requests}"
    return " ".join([command, "--only", check.operation, run, *flags_for(check.layer)])


def _write_report(path: Path, entries: list[dict[str, str | None]]) -> None:
    report = {"format_version": FORMAT_VERSION, "machine": describe_machine(), "checks": entries}
    path.write_text(json.dumps(report, indent=1))
