"""A launch as the chip gets it, and the running of its units side by side."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ascend_attn.chips import Chip
from ascend_attn.launch import Launch
from ascend_attn_bench.compiler import CompileError, compile_launch
from ascend_attn_bench.compiler.variant import runtime_arguments

_STALLED_ROUNDS = 100


@dataclass
class Dispatch:
    subject: str  # the kernel and the chip, for messages
    chip: Chip
    program: str
    named: list[tuple[str, Any]]  # the kernel's run-time arguments
    grid: list[int]
    block_count: int

    def __post_init__(self) -> None:
        values = (float(np.float32(v)) if isinstance(v, float) else v for _, v in self.named)
        self.arguments = [*values, *self.grid]


def compile_dispatch(launch: Launch, chip: Chip) -> Dispatch:
    """Compile `launch`, and derive what triton-ascend's launcher would pass to the chip."""
    subject = f"{launch.kernel.__name__} on {chip.name}"
    compiled = compile_launch(launch, chip)
    if not compiled.program:
        compiled = compile_launch(launch, chip, fall_back=True)
    if not compiled.program:
        raise CompileError(f"{subject}: {compiled.findings[0]}")
    grid = [*launch.grid, 1, 1][:3]
    axis, factor = compiled.coalesced
    grid[axis] = math.ceil(grid[axis] / factor)
    # The compiled program loops over the grid, with a stride of the number of cores.
    uses_cube = "#hivm.func_core_type<AIC>" in compiled.program
    block_count = min(math.prod(grid), chip.cores if uses_cube else chip.vector_cores)
    return Dispatch(subject, chip, compiled.program, runtime_arguments(launch), grid, block_count)


def units_of(kinds: Iterable[str]) -> list[tuple[str, int]]:
    """The kind and the sub-block of each unit that runs one block of a program."""
    mixed = sorted(kinds) == ["AIC", "AIV"]
    return [("AIC", 0), ("AIV", 0), ("AIV", 1)] if mixed else [(kind, 0) for kind in kinds]


def side_by_side(running: list[Iterator[None]], progress: Callable[[], int]) -> bool:
    """Run each in turn until it must wait. False if they stall before all have finished."""
    stalled = steps = 0
    with np.errstate(all="ignore"):  # idle lanes hold anything
        while running := [routine for routine in running if next(routine, True) is None]:
            steps, before = progress(), steps
            stalled = stalled + 1 if steps == before else 0
            if stalled > _STALLED_ROUNDS:
                return False
    return True
