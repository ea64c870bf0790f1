"""The pipes of a unit, which of them does an instruction, and what flags and barriers ask of them.

A core is one cube unit and two vector units. Each has a scalar unit, which issues instructions in
order to its pipes: vector, matrix, L1 to L0, loads, stores, and the fixpipe that empties L0C.
"""

from typing import NamedTuple

from ascend_attn_bench.compiler.program import Op
from ascend_attn_bench.simulator.views import View

PIPES = S, V, M, MTE1, MTE2, MTE3, FIX = range(7)
PIPE_NAMES = "S", "V", "M", "MTE1", "MTE2", "MTE3", "FIX"

# Whom a flag between units reaches
PARTNERS = "INTRA_BLOCK"  # the cube's two vector units, or a vector unit's cube
BOTH_HALVES = "INTER_SUBBLOCK"  # the two vector units of the core
ALL_CORES = "INTER_BLOCK"  # every unit of the same kind

Operand = View | str


class Instruction(NamedTuple):
    """One that works on tiles."""

    op: Op
    name: str
    operands: list[Operand]

    @property
    def tiles(self) -> list[View]:
        return [each for each in self.operands if isinstance(each, View) and each.space]

    @property
    def pipe(self) -> int:
        spaces = [tile.space for tile in self.tiles]
        if self.name in ("mmadL1", "fixpipe"):
            return M if self.name == "mmadL1" else FIX
        if set(spaces) == {"ub"} or self.name == "indirect_load":
            return V
        return MTE3 if spaces[0] == "ub" or self.name == "nz2nd" else MTE2

    def groups(self) -> list[list[Operand]]:
        """The operands as the operation declares them, or else each on its own."""
        operands = iter(self.operands)
        sizes = self.op.integers("operandSegmentSizes") or [1] * len(self.operands)
        return [[next(operands) for _ in range(size)] for size in sizes]


class Product(NamedTuple):
    """The operands of `mmadL1`. An event of -1 is none."""

    a: Operand
    b: Operand
    c: Operand
    fresh: Operand  # whether C is overwritten, not added to
    shape: list[Operand]  # m, k, n
    loaded: list[Operand]  # events from MTE2 to MTE1, for which the moves of A and B to L0 wait
    freed: list[Operand]  # events from MTE1 to MTE2, which follow those moves
    conditions: list[Operand]  # that choose the mode of the unit flag
    bias: list[Operand]

    @classmethod
    def of(cls, instruction: Instruction) -> "Product":
        (a,), (b,), (fresh,), m, k, n, *_, (c,), events, conditions, bias = instruction.groups()
        events = events or ["-1"] * 4
        return cls(a, b, c, fresh, m + k + n, events[:2], events[2:4], conditions, bias)


class Sync(NamedTuple):
    """A flag or a barrier, as a method that the estimate's clocks and the simulator's both have."""

    method: str
    arguments: tuple[int | str, ...]
    reach: str = ""  # for a flag between units


def reach_of(op: Op) -> str:
    """Whom a flag between units reaches, or "" for any other operation."""
    if op.name not in ("hivm.hir.sync_block_set", "hivm.hir.sync_block_wait"):
        return ""
    return op.attribute("tsync_instr_mode").removesuffix("_SYNCHRONIZATION") or PARTNERS


def synchronisation(op: Op, operands: list[str]) -> Sync | None:
    def pipe(attribute: str) -> int:
        """S stands for all pipes too."""
        named = op.attribute(attribute).removeprefix("PIPE_")
        return PIPE_NAMES.index(named) if named in PIPE_NAMES else S

    name = op.name.removeprefix("hivm.hir.")
    if name in ("set_flag", "wait_flag"):
        event = op.attribute("static_event_id").removeprefix("EVENT_ID") or operands[0]
        return Sync(name.removesuffix("_flag"), (pipe("set_pipe"), pipe("wait_pipe"), event))
    if reach := reach_of(op):
        method, own = ("signal", "tpipe") if name == "sync_block_set" else ("receive", "pipe")
        return Sync(method, (pipe(own), op.attribute("static_flag_id") or operands[0]), reach)
    return Sync("barrier", (pipe("pipe"),)) if name == "pipe_barrier" else None
