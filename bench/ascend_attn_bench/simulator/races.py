"""Finds pairs of accesses that touch the same bytes, one of them writing, in no fixed order.

Each pipe counts the instructions that it has been issued, and has a clock: for each other pipe, how
many are known to have finished before its own next one starts. Only flags and barriers advance a
clock. So a race is found even if the simulator happened to run the two in the lucky order.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from ascend_attn_bench.compiler.program import Op

if TYPE_CHECKING:
    from ascend_attn_bench.simulator.memory import Place

Clock = dict[Any, int]


@dataclass(eq=False)
class Pipe:
    name: str
    in_order: bool  # whether it needs no barrier between two dependent instructions of its own
    issued: int = 0
    known: Clock = field(default_factory=dict)

    def issue(self) -> None:
        if self.in_order:
            self.known[self] = self.issued
        self.issued += 1

    def drained(self) -> Clock:
        """What is known once all that was issued to it has finished."""
        return {**self.known, self: self.issued}

    def learn(self, clock: Clock) -> None:
        known = self.known
        for key, count in clock.items():
            if count > known.get(key, 0):
                known[key] = count


class Earlier(NamedTuple):
    pipe: Pipe
    op: Op
    writes: bool


class _Log:
    """The last access of one pipe to each place, oldest first, and the range that they span."""

    def __init__(self, place: "Place") -> None:
        self.accesses: dict[Place, tuple[int, Op]] = {}
        self.low, self.high = place.low, place.high


class History:
    """The accesses to one memory."""

    def __init__(self) -> None:
        self.logs: dict[bool, dict[Pipe, _Log]] = {True: {}, False: {}}  # by whether they wrote

    def unordered(self, pipe: Pipe, place: "Place", writes: bool) -> Iterator[Earlier]:
        """The accesses that conflict with one by the pipe's latest instruction."""
        for wrote in (True, False) if writes else (True,):
            for other, log in self.logs[wrote].items():
                if log.high <= place.low or place.high <= log.low:
                    continue
                finished = pipe.known.get(other, 0)
                for there, (number, op) in reversed(log.accesses.items()):
                    if number <= finished:
                        break
                    if (other is not pipe or number < pipe.issued) and there.overlaps(place):
                        yield Earlier(other, op, wrote)

    def add(self, pipe: Pipe, op: Op, place: "Place", writes: bool) -> None:
        logs = self.logs[writes]
        log = logs.get(pipe) or logs.setdefault(pipe, _Log(place))
        if log.accesses.pop(place, None) is None:
            log.low, log.high = min(log.low, place.low), max(log.high, place.high)
        log.accesses[place] = pipe.issued, op
