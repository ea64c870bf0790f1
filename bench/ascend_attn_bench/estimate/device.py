"""Counts or times the units of one core side by side."""

import functools
from typing import TypeVar

import numpy as np

from ascend_attn.chips import Chip
from ascend_attn.launch import Launch
from ascend_attn_bench.estimate.hardware import HARDWARE
from ascend_attn_bench.estimate.sampling import Detail
from ascend_attn_bench.estimate.tally import Tally
from ascend_attn_bench.estimate.translate import translate
from ascend_attn_bench.estimate.unit import Counters, Traffic, Unit
from ascend_attn_bench.simulator import unit as computing
from ascend_attn_bench.simulator.device import compile_dispatch, side_by_side, units_of
from ascend_attn_bench.simulator.faults import Faults
from ascend_attn_bench.simulator.flags import Flags
from ascend_attn_bench.simulator.memory import NO_TENSOR, GlobalMemory, scratch
from ascend_attn_bench.simulator.scalars import DTYPES

# The units of a core, each with its kind
Counted = list[tuple[str, Tally]]
Timed = list[tuple[str, Unit]]
U = TypeVar("U", Tally, Unit)


class Device:
    """A launch, ready to be counted and timed core by core."""

    def __init__(self, launch: Launch, chip: Chip) -> None:
        self.dispatch = compile_dispatch(launch, chip)
        values = [value for _, value in self.dispatch.named]
        has_values = not any(getattr(value, "is_meta", False) for value in values)
        self.by_hand = bool(launch.options.get("disable_auto_inject_block_sync"))
        self.translation = translate(self.dispatch.program, has_values, self.by_hand)
        self.positions = units_of(self.translation.routines)
        self.hardware = HARDWARE[chip.name]
        self.memory = GlobalMemory(self.dispatch.named, copied=self.translation.computes)
        read = functools.partial(_read, self.memory)
        self._read = read if self.translation.computes else functools.cache(read)
        self.blocks = self.dispatch.block_count
        self.sizes = {number: getattr(value, "nbytes", 0) for number, value in enumerate(values)}
        self.sizes[NO_TENSOR] = self.translation.workspace * self.blocks

    def count(self, block: int, detail: Detail) -> Counted:
        return self._run(block, detail, [Tally(self.hardware) for _ in self.positions])

    def time(self, block: int, detail: Detail, hbm_cycles: Traffic) -> Timed:
        return self._run(block, detail, [Unit(self.hardware, hbm_cycles) for _ in self.positions])

    def _run(self, block: int, detail: Detail, units: list[U]) -> list[tuple[str, U]]:
        for unit in units:
            unit.partners = units[1:] if unit is units[0] else units[:1]
        shared: Counters = {}
        computes = self.translation.computes
        values, detail = (self._computing_unit(), {}) if computes else (None, detail)
        running = []
        for (kind, half), unit in zip(self.positions, units, strict=True):
            counted, timed = self.translation.routines[kind]
            routine = timed if isinstance(unit, Unit) else counted
            place = self.dispatch.arguments, block, half
            running.append(routine(*place, unit, values, detail, self._read, shared))
        if not side_by_side(running, lambda: sum(unit.steps for unit in units)):
            raise RuntimeError("in the estimate, cube and vector wait for each other")
        return [(kind, unit) for (kind, _), unit in zip(self.positions, units, strict=True)]

    def _computing_unit(self) -> computing.Unit:
        chip = self.dispatch.chip
        flags = Flags("a vector unit", Faults(self.dispatch.subject), chip.registers)
        buffer = scratch("the unified buffer", chip.unified_buffer, tracked=False)
        return computing.Unit(flags, self.memory, {"ub": buffer})


def _read(memory: GlobalMemory, address: int, element: str) -> int | float:
    """A sampled loop may read what a skipped iteration would have kept it from: that gives 0."""
    buffer, start = memory.locate(address)
    dtype = DTYPES[element]
    inside = buffer.first <= start <= len(buffer.memory.bytes) - dtype.itemsize
    return np.ndarray((), dtype, buffer.memory.bytes, start).item() if inside else 0
