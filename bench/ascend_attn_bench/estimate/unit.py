"""The clocks of one cube or vector unit: a scalar unit that issues work to pipes, in order.

Each method is one instruction of the program. Its first argument is the scalar work before it.
"""

import functools
from collections import defaultdict, deque
from collections.abc import Iterator

from ascend_attn_bench.estimate import costs
from ascend_attn_bench.estimate import hardware as hw
from ascend_attn_bench.estimate.costs import Shape, Transfer
from ascend_attn_bench.simulator.instructions import MTE1, MTE2, PIPES, M, S, V

Traffic = dict[tuple[int, bool], float]  # by tensor, and by whether it is written
Counters = dict[int, tuple[int, float]]  # that A5's units share: a value, and when it was written


class Unit:
    def __init__(self, chip: hw.Hardware, hbm_cycles: Traffic) -> None:
        self.chip = chip
        self.hbm_cycles = hbm_cycles  # for a byte of each tensor, at this core's share
        self.free = [0.0] * len(PIPES)  # when each pipe can start its next instruction
        self.done = [0.0] * len(PIPES)  # when its results so far have arrived
        self.busy = [0.0] * len(PIPES)
        self.weight = 1.0  # iterations that the current one stands for
        self.steps = 0  # instructions simulated that did work
        self.partners: list[Unit] = []
        self.inbox: dict[tuple[Unit, int], deque[float]] = defaultdict(deque)
        self._flags: dict[tuple[int, int, int], deque[float]] = defaultdict(deque)
        self._lines: set[int] = set()
        self._dma = functools.cache(functools.partial(costs.dma, chip=chip))
        self._cube = functools.cache(functools.partial(costs.cube, chip=chip))
        self._l0_free = 0.0

    def scalar(self, cycles: float) -> float:
        self.busy[S] += cycles * self.weight
        self.free[S] = now = self.free[S] + cycles
        return now

    def fetch(self, scalar: float, address: int) -> None:
        """A scalar load from global memory, through the data cache."""
        line = address // hw.SCALAR_LINE_BYTES
        self.scalar(scalar + (hw.SCALAR_ACCESS if line in self._lines else hw.SCALAR_MISS))
        self._lines.add(line)

    def run(self, scalar: float, pipe: int, cycles: float, latency: float = 0) -> None:
        free = self.free
        issued = self.scalar(scalar)
        free[pipe] = end = (free[pipe] if free[pipe] > issued else issued) + cycles
        self.done[pipe] = end + latency
        self.busy[pipe] += cycles * self.weight
        self.steps += 1

    def dma(
        self, scalar: float, transfer: Transfer, sizes: Shape, strides: Shape, start: float
    ) -> None:
        size, cycles = self._dma(transfer, sizes, strides)
        if not size:
            self.scalar(scalar)
        elif transfer.path == "on_chip":
            self.run(scalar, transfer.pipe, cycles)
        else:
            hbm = size * self.hbm_cycles.get((transfer.tensor, transfer.writes), 0)
            self.run(scalar, transfer.pipe, max(cycles, hbm), self.chip.dma_latency)

    def gather(self, scalar: float, transfer: Transfer, sizes: Shape) -> None:
        self.run(scalar, V, costs.gather(sizes))

    def copy_elements(self, scalar: float, sizes: Shape) -> None:
        """The scalar unit waits for the vector pipe, and then copies a tile element by element."""
        self.hold(S, self.finished(scalar, V))
        self.scalar(costs.scalar_copy(sizes))
        self.steps += 1

    def multiply(
        self, scalar: float, element: int, shape: Shape, loaded: Shape, freed: Shape
    ) -> None:
        """A matrix product: MTE1 fills one half of L0 while the cube works on the other."""
        load, multiply, parts = self._cube(*shape, element)
        self.scalar(scalar)
        for event in loaded:
            if event >= 0:
                self.wait(0, MTE2, MTE1, event)
        for _ in range(parts):
            self.hold(MTE1, self._l0_free)
            self._l0_free = self.free[M]
            self.run(0, MTE1, load / parts)
            self.hold(M, self.done[MTE1])
            self.run(0, M, multiply / parts)
        for event in freed:
            if event >= 0:
                self.set(0, MTE1, MTE2, event)

    def hold(self, pipe: int, until: float) -> None:
        if until > self.free[pipe]:
            self.free[pipe] = until

    def finished(self, scalar: float, pipe: int) -> float:
        """When everything issued to a pipe so far is over."""
        return max(self.scalar(scalar), self.free[pipe], self.done[pipe])

    def set(self, scalar: float, source: int, target: int, event: int) -> None:
        self._flags[source, target, event].append(self.finished(scalar, source))

    def wait(self, scalar: float, source: int, target: int, event: int) -> None:
        self.scalar(scalar)
        if times := self._flags[source, target, event]:  # a skipped iteration may have set it
            self.hold(target, times.popleft())

    def barrier(self, scalar: float, pipe: int) -> None:
        """Drain a pipe. A barrier on the scalar unit stands for one on all pipes."""
        self.hold(pipe, self.end if pipe == S else self.done[pipe])
        self.scalar(scalar)

    def signal(self, scalar: float, pipe: int, flag: int) -> None:
        arrival = self.finished(scalar, pipe) + self.chip.cross_core_flag
        for partner in self.partners:
            partner.inbox[self, flag].append(arrival)

    def receive(self, scalar: float, pipe: int, flag: int) -> Iterator[None]:
        """Wait for a flag from each partner, yielding while one has not been simulated that far."""
        self.scalar(scalar)
        for partner in self.partners:
            times = self.inbox[partner, flag]
            while not times:
                yield
            self.hold(pipe, times.popleft())
            self.steps += 1

    def post(self, scalar: float, shared: Counters, address: int, value: int) -> None:
        shared[address] = value, self.scalar(scalar)
        self.steps += 1

    def poll(self, shared: Counters, address: int) -> int:
        value, written = shared.get(address, (0, 0))
        self.hold(S, written)
        return value

    def clocks(self) -> list[float]:
        return self.free.copy()

    def advance(self, cycles: list[float]) -> None:
        """Move each pipe's clock on, past iterations that were skipped."""
        for pipe, shift in enumerate(cycles):
            self.free[pipe] += shift
            self.done[pipe] += shift

    @property
    def end(self) -> float:
        return max(*self.free, *self.done)
