"""Translates a function so that its instructions are timed, on the clocks of a unit named `u`."""

import copy
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from ascend_attn_bench.compiler.program import Op, element_bytes, is_scalar_copy
from ascend_attn_bench.estimate import costs
from ascend_attn_bench.estimate import hardware as hw
from ascend_attn_bench.estimate.costs import Transfer
from ascend_attn_bench.simulator.instructions import (
    FIX,
    PARTNERS,
    Instruction,
    M,
    Product,
    Sync,
    V,
)
from ascend_attn_bench.simulator.memory import NO_TENSOR, SPACE_BITS
from ascend_attn_bench.simulator.translator import Access, Routine, Translator
from ascend_attn_bench.simulator.views import View, as_tuple

_MOVES = ("load", "store", "copy", "nd2nz", "nz2nd", "fixpipe")


class Routines(NamedTuple):
    counted: Routine  # for a Tally
    timed: Routine  # for a Unit


class Timing(Translator):
    def __init__(self, function: Op, module: Op) -> None:
        self.guesses: set[str] = set()
        self.unknowns: set[str] = set()
        self.addresses: list[str] = []  # at which DMAs start, within the launch's tensors
        self.only_timed: set[int] = set()
        self.only_counted: set[int] = set()
        # Where units share counters, even counting needs the flags between them.
        self.polls = any("address_space<ssbuf>" in op.text for op in module.walk())
        self.timed = True
        # Cycles not yet written out: neighbouring instructions are timed as one.
        self.scalar = self.vector = self.first_vector = 0.0
        super().__init__(function, module)
        unsure = self.source.needed_by(self.addresses) & (self.guesses | self.unknowns)
        for name in self.addresses:
            if unsure and unsure & self.source.needed_by([name]):
                self.source.reassign(name, "nan")

    def routines(self, **scope: Any) -> Routines:
        def without(lines: set[int]) -> Routine:
            other, every = copy.copy(self), enumerate(self.source.lines)
            other.source = copy.copy(self.source)
            other.source.lines = [line for number, line in every if number not in lines]
            return other.routine(**scope)

        return Routines(counted=without(self.only_timed), timed=without(self.only_counted))

    def only(self, lines: set[int]) -> None:
        """The last statement belongs to one of the two routines."""
        lines.add(len(self.source.lines) - 1)

    def count(self, operations: int) -> None:
        self.scalar += operations * hw.SCALAR_OP

    def flush(self) -> None:
        if self.timed and (self.vector or self.scalar):
            self._emit("scalar")

    def on_tiles(self, instruction: Instruction) -> None:
        op, name, _ = instruction
        tiles = instruction.tiles
        self.scalar += hw.ISSUE
        if name == "mmadL1":
            product = Product.of(instruction)
            lists = [
                as_tuple([*map(str, each)])
                for each in (product.shape, product.loaded, product.freed)
            ]
            self._emit("multiply", element_bytes(tiles[0].element), *lists)
        elif name.startswith("indirect_"):
            transfer = self._transfer(V, tiles[0], name.endswith("store"), "l2_read")
            self._emit("gather", transfer, as_tuple(tiles[1].sizes))
        elif is_scalar_copy(op):
            self._emit("copy_elements", as_tuple(tiles[0].sizes))
        elif instruction.pipe != V:
            self._move(op, instruction.pipe, tiles[0], tiles[1 if name in _MOVES else 0])
        elif all(size.isdigit() for view in tiles for size in view.sizes):
            self._on_vector(costs.vector(op, *(tuple(map(int, view.sizes)) for view in tiles)), 0)
        else:
            cost = self.source.constant(functools.cache(functools.partial(costs.vector, op)))
            self._emit("run", V, f"{cost}({', '.join(as_tuple(view.sizes) for view in tiles)})")
        super().on_tiles(instruction)

    def synchronise(self, op: Op, sync: Sync) -> None:
        """Barriers across cores are not modelled. A vector instruction's setup has its barrier."""
        self.count(1)
        if sync.reach in ("", PARTNERS) and sync[:2] != ("barrier", (V,)):
            self._emit(sync.method, *sync.arguments)
            if not (sync.reach and self.polls):
                self.only(self.only_timed)

    def call(self, op: Op, callee: Op) -> None:
        self._on_vector(costs.vector_function(callee))
        with self._untimed():
            super().call(op, callee)

    def other(self, op: Op) -> None:
        self.count(bool(op.results) or op.name.startswith("hivm.hir."))
        for value in op.results:
            self.unknowns.add(self.name(value))
            self.source.assign(self.name(value), f"{self.source.constant(_unknown)}({op.name!r})")
        super().other(op)

    def access(self, access: Access) -> None:
        _, view, target, stored = access
        if view.space == "gm":
            self._emit("fetch", view.start, decisive="")
            if target and view.tensor != NO_TENSOR:
                self.source.assign(target, f"read({view.start}, {view.element!r})")
            else:
                self.computed(access)
            return
        self.scalar += hw.SCALAR_ACCESS if view.space else hw.SCALAR_OP
        if view.space == "ssbuf" and target:  # shared by the units of a core
            self.source.assign(target, f"u.poll(shared, {view.start})")
        elif view.space == "ssbuf":
            self._emit("post", "shared", view.start, stored)
        elif view.space:
            self.computed(access)
        else:
            super().access(access)

    def computed(self, access: Access) -> None:
        """A scalar that tensor instructions computed. With 1, a mask lets every lane through."""
        if access.target:
            self.guesses.add(access.target)
            self.source.assign(access.target, "1")

    @contextmanager
    def _untimed(self) -> Iterator[None]:
        pending, self.timed = self.scalar, False
        yield
        self.scalar, self.timed = pending, True

    def _emit(self, method: str, *arguments: object, decisive: str | None = None) -> None:
        if self.vector:
            # The pipe starts after the first instruction, while the others are being issued.
            first = min(self.scalar, self.first_vector)
            self.source.statement(f"u.run({first}, {V}, {self.vector})")
            self.scalar, self.vector = self.scalar - first, 0
        prefix = "yield from " if method == "receive" else ""
        listed = ", ".join(map(str, (self.scalar, *arguments)))
        self.source.statement(f"{prefix}u.{method}({listed})", decisive)
        self.scalar = 0

    def _on_vector(self, cycles: float, issue: float = hw.ISSUE) -> None:
        self.scalar += issue
        if not self.vector:
            self.first_vector = self.scalar
        self.vector += cycles

    def _move(self, op: Op, pipe: int, source: View, target: View) -> None:
        if source.space == "gm":
            view, path = source, "l2_read"
        elif target.space == "gm":
            view, path = target, "vector_write" if source.space == "ub" else "l2_write"
        else:  # when L0C is split between the vector units, each has its own path
            view, path = target, "on_chip"
        if pipe == FIX and "unit_flag" in op.text:  # the hardware orders it after the cube
            self.flush()
            self.source.statement(f"u.hold({FIX}, u.done[{M}])")
            self.only(self.only_timed)
        transfer = self._transfer(pipe, view, view is target, path)
        sizes = as_tuple(view.sizes)
        self._emit(
            "dma", transfer, sizes, as_tuple(view.strides), self._address(view), decisive=sizes
        )

    def _address(self, view: View) -> str:
        if view.tensor == NO_TENSOR:
            return "nan"
        self.addresses.append(name := f"v_address_{len(self.addresses)}")
        self.source.assign(name, f"{view.start} - {view.tensor << SPACE_BITS}")
        return name

    def _transfer(self, pipe: int, view: View, writes: bool, path: str) -> str:
        return self.source.constant(
            Transfer(pipe, view.tensor, element_bytes(view.element), writes, path)
        )


def _unknown(name: str) -> None:
    raise NotImplementedError(f"the estimate cannot follow control flow through {name}")
