"""Counts the work of one unit. It takes a `Unit`'s instructions, but keeps no clocks."""

import functools
import math
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np

from ascend_attn_bench.estimate import costs
from ascend_attn_bench.estimate import hardware as hw
from ascend_attn_bench.estimate.costs import Shape, Transfer
from ascend_attn_bench.estimate.unit import Counters, Traffic


class Tally:
    def __init__(self, chip: hw.Hardware) -> None:
        self.weight = 1.0  # iterations that the current one stands for
        self.work = 0.0  # cycles so far, of all pipes together
        self.dmas = self.scalar_loads = 0.0
        self.steps = 0  # instructions simulated that did work
        self.trips: Counter[int] = Counter()  # the most iterations of each `while`, by its line
        self.partners: list[Tally] = []
        self.inbox: Counter[tuple[Tally, int]] = Counter()
        self._accesses: dict[tuple[int, bool], array[float]] = defaultdict(lambda: array("d"))
        self._dma = functools.cache(functools.partial(costs.dma, chip=chip))
        self._cube = functools.cache(functools.partial(costs.cube, chip=chip))

    def accesses(self) -> dict[tuple[int, bool], np.ndarray]:
        """To global memory, by tensor and by whether it is written.

        Each is a row of its address or NaN, the work before it, its bytes and its weight.
        """
        return {key: np.asarray(rows).reshape(-1, 4) for key, rows in self._accesses.items()}

    @property
    def traffic(self) -> Traffic:
        return {key: float(rows[:, 2] @ rows[:, 3]) for key, rows in self.accesses().items()}

    def scalar(self, cycles: float) -> None:
        self.work += cycles * self.weight

    def fetch(self, scalar: float, address: int) -> None:
        self.work += (scalar + hw.SCALAR_ACCESS) * self.weight
        self.scalar_loads += self.weight

    def run(self, scalar: float, pipe: int, cycles: float) -> None:
        self.work += (scalar + cycles) * self.weight
        self.steps += 1

    def dma(
        self, scalar: float, transfer: Transfer, sizes: Shape, strides: Shape, start: float
    ) -> None:
        size, cycles = self._dma(transfer, sizes, strides)
        if size:
            weight = self.weight
            if transfer.path != "on_chip":
                row = start, self.work, size, weight
                self._accesses[transfer.tensor, transfer.writes].extend(row)
            self.work += (scalar + cycles) * weight
            self.dmas += weight
            self.steps += 1

    def gather(self, scalar: float, transfer: Transfer, sizes: Shape) -> None:
        row = math.nan, self.work, math.prod(sizes) * transfer.element, self.weight
        self._accesses[transfer.tensor, transfer.writes].extend(row)
        self.run(scalar, transfer.pipe, costs.gather(sizes))

    def copy_elements(self, scalar: float, sizes: Shape) -> None:
        self.work += (scalar + costs.scalar_copy(sizes)) * self.weight
        self.steps += 1

    def multiply(
        self, scalar: float, element: int, shape: Shape, loaded: Shape, freed: Shape
    ) -> None:
        load, multiply, _ = self._cube(*shape, element)
        self.work += (scalar + load + multiply) * self.weight
        self.steps += 1

    def signal(self, scalar: float, pipe: int, flag: int) -> None:
        for partner in self.partners:
            partner.inbox[self, flag] += 1

    def receive(self, scalar: float, pipe: int, flag: int) -> Iterator[None]:
        for partner in self.partners:
            while not self.inbox[partner, flag]:
                yield
            self.inbox[partner, flag] -= 1
            self.steps += 1

    def post(self, scalar: float, shared: Counters, address: int, value: int) -> None:
        shared[address] = value, 0
        self.steps += 1

    def poll(self, shared: Counters, address: int) -> int:
        return shared.get(address, (0, 0))[0]

    def note_trips(self, line: int, trips: int) -> None:
        self.trips[line] = max(self.trips[line], trips)

    def clocks(self) -> list[float]:
        return []

    def advance(self, cycles: list[float]) -> None:
        """Weights have counted the skipped iterations already."""
