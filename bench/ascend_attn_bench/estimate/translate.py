"""Turns a scheduled program into a generator for each kind of unit, with long loops sampled."""

import contextlib
import functools
from typing import NamedTuple

from ascend_attn_bench.compiler.program import Op, Region, entries, parse, workspace_bytes
from ascend_attn_bench.estimate import loops, sampling
from ascend_attn_bench.estimate.sampling import Loop
from ascend_attn_bench.estimate.timing import Routines, Timing
from ascend_attn_bench.simulator.computing import Computing
from ascend_attn_bench.simulator.faults import UnknownInstruction
from ascend_attn_bench.simulator.translator import Access


class Translation(NamedTuple):
    routines: dict[str, Routines]  # for "AIC", for "AIV", or for both
    guessed: bool = False  # some work depends on tensor arithmetic that is not done
    computes: bool = False  # tensor arithmetic is done, so every iteration must be walked
    workspace: int = 0  # bytes for each core


@functools.lru_cache(maxsize=64)
def translate(program: str, has_values: bool, by_hand: bool) -> Translation:
    """`has_values` says that none of the launch's tensors is a meta tensor."""
    module = parse(program)
    units = {kind: Sampled(entry, module, by_hand) for kind, entry in entries(module).items()}
    guessed = any(unit.guesses & unit.source.decisive() for unit in units.values())
    if guessed and has_values and "AIC" not in units:
        with contextlib.suppress(UnknownInstruction):
            unit = Computed(entries(module)["AIV"], module)
            return Translation({"AIV": unit.sampled(set())}, computes=True)
    if any(unit.guesses & unit.source.needed_by(unit.while_tests) for unit in units.values()):
        raise NotImplementedError("the estimate cannot end a `while` that tests a tensor's values")
    # An iteration can be skipped only if later ones need nothing from it, on either kind of unit.
    stateful = {kind for unit in units.values() for kind in unit.settle_loops()}
    routines = {kind: unit.sampled(stateful) for kind, unit in units.items()}
    return Translation(routines, guessed, workspace=workspace_bytes(module))


class Sampled(Timing):
    PARAMETERS = "u, x, detail, read, shared"

    def __init__(self, function: Op, module: Op, by_hand: bool = False) -> None:
        self.by_hand = by_hand
        self.loops: dict[str, tuple[Op, list[str]]] = {}  # by the constant that names their kind
        self.stages: dict[Region, tuple[str, Op, bool]] = {}
        self.while_tests: list[str] = []
        self.trips: dict[Region, str] = {}  # the variable that counts the runs of a while's body
        super().__init__(function, module)

    def iterations(self, loop: Op, indices: str) -> str:
        kind = loops.kind_by_hand(loop) if self.by_hand else loops.kind_of(loop, set(self.literals))
        name = self._note(loop, kind, loop.regions[0].arguments[1:])
        return f"iterate(u, detail, {name}, {indices})"

    def while_loop(self, op: Op) -> None:
        self.flush()
        if stages := loops.stages_of(op):
            kind = self._note(op, Loop.STAGED, [])
            walk, indices = f"walk_{kind}", ", ".join(map(self.name, stages[:3]))
            self.source.statement(f"{walk} = Walk(u, detail, {kind}, range({indices}))")
            for stage, increment in stages.increments.items():
                self.stages[stage.regions[0]] = walk, increment, stage is [*stages.increments][-1]
        trips = self.trips[op.regions[1]] = f"v_trips_{op.line}"
        self.source.assign(trips, "0")
        super().while_loop(op)
        self.source.statement(f"u.note_trips({op.line}, {trips})")
        self.only(self.only_counted)
        if stages:
            self.source.statement(f"{walk}.finish()")
        self.while_tests.append(self.name(op.regions[0].ops[-1].operands[0]))

    def region(self, region: Region, results: list[str]) -> None:
        if trips := self.trips.get(region):
            self.source.assign(trips, f"{trips} + 1")
        if region not in self.stages:
            super().region(region, results)
            return
        walk, increment, last = self.stages[region]
        counter = self.name(results[region.ops[-1].operands.index(increment.results[0])])
        self.source.statement(f"{walk}.enter_stage({self.name(increment.operands[0])})")
        super().region(region, results)
        self.source.statement(f"{counter} = {walk}.leave_stage({counter})")
        if last:
            self.source.statement(f"{walk}.mark()")

    def settle_loops(self) -> set[Loop]:
        """Have loops with state walked in full, and return the kinds of the coupled ones."""
        decisive, kinds, stateful = self.source.decisive(), self.source.constants, set()
        for name, (op, carried) in self.loops.items():
            if decisive.intersection(carried):
                stateful |= {kinds[name]} if loops.coupled(op) else set()
                kinds[name] = Loop.WHOLE
        return stateful

    def sampled(self, stateful: set[Loop]) -> Routines:
        kinds = self.source.constants
        coupled = (name for name, (op, _) in self.loops.items() if loops.coupled(op))
        whole = {name: Loop.WHOLE for name in coupled if kinds[name] in stateful}
        return self.routines(iterate=sampling.iterate, Walk=sampling.Walk, **whole)

    def _note(self, op: Op, kind: Loop, carried: list[str]) -> str:
        name = self.source.constant(kind)
        self.loops[name] = op, [self.name(value) for value in carried]
        return name


class Computed(Sampled, Computing):
    """For a vector kernel that branches on results of tensor arithmetic, as the planner does."""

    def computed(self, access: Access) -> None:
        Computing.access(self, access)
