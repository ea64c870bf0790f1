"""Runs a launch's scheduled program on its tensors, in place of the launch."""

import functools
import math
import os
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import torch

from ascend_attn.chips import Chip
from ascend_attn.launch import Launch, intercept
from ascend_attn_bench.compiler.program import entries, parse, workspace_bytes
from ascend_attn_bench.simulator.computing import Computing
from ascend_attn_bench.simulator.device import Dispatch, compile_dispatch, side_by_side, units_of
from ascend_attn_bench.simulator.faults import DEADLOCK, Faults
from ascend_attn_bench.simulator.flags import Flags
from ascend_attn_bench.simulator.instructions import ALL_CORES, BOTH_HALVES, PARTNERS
from ascend_attn_bench.simulator.memory import NO_TENSOR, GlobalMemory, core_memories, scratch
from ascend_attn_bench.simulator.translator import Routine
from ascend_attn_bench.simulator.unit import Unit


class Position(NamedTuple):
    block: int
    kind: str
    sub_block: int


@contextmanager
def simulated(chip: Chip, seed: int = 0) -> Iterator[None]:
    """Inside, calls are tiled for the chip, and each launch is simulated with another `order`.

    `torch.empty` gives NaN, or the largest integer, so that a use of unwritten memory shows.
    """
    orders, before = random.Random(seed), torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        with (
            mock.patch.dict(os.environ, ASCEND_ATTN_CHIP=chip.name),
            intercept(lambda launch: simulate(launch, chip, orders.getrandbits(32))),
        ):
            yield
    finally:
        torch.use_deterministic_algorithms(before)


def simulate(launch: Launch, chip: Chip, order: int = 0, program: str | None = None) -> None:
    """Raise ProgramFault for a race, a deadlock, a flag left set or a stray address.

    The tensors must be on the CPU. `order` seeds the turns that the units take. `program` replaces
    the compiler's, with an edited copy.
    """
    dispatch = compile_dispatch(launch, chip)
    dispatch.program = program or dispatch.program
    for name, value in dispatch.named:
        if isinstance(value, torch.Tensor) and not value.is_cpu:
            raise ValueError(
                f"the simulator needs tensors on the CPU, but {name} is on {value.device}"
            )
    _, bytes_per_program = _translate(dispatch.program)
    simulate_dispatch(dispatch, order, bytes_per_program * math.prod(dispatch.grid))


def simulate_dispatch(dispatch: Dispatch, order: int, workspace_size: int) -> None:
    """As `simulate`, with the `workspace_size` bytes that the launcher allocates."""
    routines, _ = _translate(dispatch.program)
    faults, tensors = Faults(dispatch.subject), GlobalMemory(dispatch.named)
    tensors.buffers[NO_TENSOR] = scratch("the workspace", workspace_size)
    units = _units(dispatch, routines, tensors, faults)
    running = [
        routines[kind](dispatch.arguments, block, sub_block, unit)
        for (block, kind, sub_block), unit in units.items()
    ]
    random.Random(order).shuffle(running)
    if side_by_side(running, lambda: sum(u.writes + u.flags.passed for u in units.values())):
        for unit in units.values():
            unit.flags.finish()
    else:
        _report_deadlock(list(units.values()), faults)
    if faults.found:
        raise faults.error()


@functools.lru_cache(maxsize=64)
def _translate(program: str) -> tuple[dict[str, Routine], int]:
    module = parse(program)
    routines = {kind: Computing(op, module).routine() for kind, op in entries(module).items()}
    return routines, workspace_bytes(module)


def _units(
    dispatch: Dispatch, routines: dict[str, Routine], tensors: GlobalMemory, faults: Faults
) -> dict[Position, Unit]:
    units: dict[Position, Unit] = {}
    for block in range(dispatch.block_count):
        shared = core_memories(dispatch.chip, "AIC" in routines)
        for kind, half in units_of(routines):
            name = "the cube" if kind == "AIC" else f"vector unit {half}"
            name = f"{name} of core {block}" if "AIC" in routines else f"vector unit {block}"
            flags = Flags(name, faults, dispatch.chip.registers)
            spaces = shared | ({"ub": shared[f"ub{half}"]} if kind == "AIV" else {})
            units[Position(block, kind, half)] = Unit(flags, tensors, spaces)
    for own, unit in units.items():
        alike = [(at, other.flags) for at, other in units.items() if at.kind == own.kind]
        others = [(at, other.flags) for at, other in units.items() if at.kind != own.kind]
        unit.flags.reached = {
            PARTNERS: [flags for at, flags in others if at.block == own.block],
            BOTH_HALVES: [flags for at, flags in alike if at.block == own.block],
            ALL_CORES: [flags for _, flags in alike],
        }
    return units


def _report_deadlock(units: list[Unit], faults: Faults) -> None:
    blocked = [(unit.flags.unit, *unit.flags.awaited) for unit in units if unit.flags.awaited]
    for name, op, flag in blocked:
        faults.add(DEADLOCK, f"{name}: {op} waits for {flag}, which never comes", op)
    if not blocked:
        faults.add(DEADLOCK, "the units poll each other's counters for ever")
