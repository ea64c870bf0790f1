"""One cube or vector unit as its instructions see it: every access is bounded and recorded."""

from typing import Any

import numpy as np

from ascend_attn_bench.compiler.program import Op
from ascend_attn_bench.simulator.faults import OUTSIDE, OVERLAP, RACE
from ascend_attn_bench.simulator.flags import Flags
from ascend_attn_bench.simulator.instructions import S
from ascend_attn_bench.simulator.memory import BLOCK, POISON, Buffer, GlobalMemory, Place, Tile
from ascend_attn_bench.simulator.races import Pipe

_VERBS = {True: "writes", False: "reads"}


class Unit:
    op: Op  # the instruction that is running

    def __init__(self, flags: Flags, tensors: GlobalMemory, spaces: dict[str, Buffer]) -> None:
        self.flags, self.faults, self.tensors, self.spaces = flags, flags.faults, tensors, spaces
        self.pipe = self._loads = Pipe(flags.pipes[S].name, in_order=True)
        self.writes = 0
        self._places: dict[Tile, Place] = {}
        self._touched: set[tuple[int, int, bool]] = set()  # by the running vector function

    def issue(self, op: Op, pipe: int) -> None:
        self.op, self.pipe = op, self.flags.pipes[pipe]
        self.pipe.issue()

    def read(self, tile: Tile) -> np.ndarray:
        if 0 in tile.sizes:
            return np.empty(tile.sizes, tile.dtype)
        return self._access(tile, False).get()

    def write(self, tile: Tile, values: Any) -> None:
        self.writes += 1
        if 0 not in tile.sizes:
            self._access(tile, True).put(values)

    def spoil(self, tile: Tile) -> None:
        """Leave no usable value in a tile."""
        self.write(tile, np.full(tile.dtype.itemsize, POISON, np.uint8).view(tile.dtype)[0])

    def load(self, op: Op, element: Tile) -> Any:
        """Unlike a store, it is over before the scalar unit goes on, which needs its value."""
        self.op, self.pipe = op, self._loads
        self._loads.issue()
        self._loads.known = self.flags.pipes[S].drained()
        value = self.read(element).item()
        for pipe in self.flags.pipes:
            pipe.known[self._loads] = self._loads.issued
        return value

    def store(self, op: Op, element: Tile, value: Any) -> None:
        self.issue(op, S)
        self.write(element, value)

    def keep_apart(self, written: Tile, other: Tile) -> None:
        """Two operands of one instruction, where NumPy would hide that one overwrites the other."""
        if 0 not in written.sizes + other.sizes and self.place(written).overlaps(self.place(other)):
            detail = f"{self.op} overwrites an operand that it still needs, in {self.flags.unit}"
            self.faults.add(OVERLAP, detail, self.op)

    def lanes(
        self, start: int, origin: int, end: int, offset: int, size: int, writes: bool
    ) -> np.ndarray:
        """Bytes for a register. A load may overhang its buffer, and gets fewer."""
        start, end = start + offset, end + -end % BLOCK
        if start < origin or start + (size if writes else 1) > end:
            raise self._outside(
                self.spaces["ub"]._replace(first=origin, end=end), start, start + size
            )
        self._touched.add((origin, end, writes))
        return self.spaces["ub"].memory.bytes[start : min(start + size, end)]

    def end_function(self) -> None:
        """A vector function counts as one instruction, on the whole of each buffer that it used."""
        for origin, end, writes in self._touched:
            self._access(Tile("ub", "i8", origin, origin, end, (end - origin,), (1,)), writes)
        self._touched.clear()
        self.writes += 1

    def place(self, tile: Tile) -> Place:
        return self._places.get(tile) or self._places.setdefault(tile, self._locate(tile))

    def _access(self, tile: Tile, writes: bool) -> Place:
        place, pipe, op = self.place(tile), self.pipe, self.op
        if history := place.buffer.memory.history:
            for other, earlier, wrote in history.unordered(pipe, place, writes):
                detail = (
                    f"{earlier} ({other.name}) {_VERBS[wrote]} {place.buffer.name} where "
                    f"{op} ({pipe.name}) {_VERBS[writes]}, and nothing orders them"
                )
                self.faults.add(RACE, detail, earlier, op)
            history.add(pipe, op, place, writes)
        return place

    def _locate(self, tile: Tile) -> Place:
        if tile.space == "gm":
            buffer, origin = self.tensors.locate(tile.origin)
            first, end = origin, origin + tile.end - tile.origin
        else:
            buffer, origin = self.spaces[tile.space], tile.origin
            per_byte = 8 if tile.element == "i1" else 1
            first, end = origin // per_byte, -(-tile.end // (per_byte * BLOCK)) * BLOCK
        buffer = buffer._replace(first=max(buffer.first, first), end=int(min(buffer.end, end)))
        place = Place(buffer, origin + tile.start - tile.origin, tile)
        if not place.inside:
            raise self._outside(buffer, place.low, place.high)
        return place

    def _outside(self, buffer: Buffer, low: int, high: int) -> Exception:
        detail = (
            f"{self.op} ({self.pipe.name}) touches bytes {low - buffer.first:,} to "
            f"{high - buffer.first:,} of {buffer.end - buffer.first:,} in {buffer.name}"
        )
        return self.faults.fatal(OUTSIDE, detail, self.op)
