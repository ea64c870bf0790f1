"""Long loops run a few of their iterations, which then stand for the rest."""

import functools
from collections.abc import Iterable, Iterator
from enum import IntEnum, auto
from typing import NamedTuple

from ascend_attn_bench.estimate.tally import Tally
from ascend_attn_bench.estimate.unit import Unit

_GOLDEN = 0.6180339887  # spreads samples so that they do not beat with a period in the work


class Loop(IntEnum):
    WHOLE = auto()  # carries state, or is short: never sampled
    UNEVEN = auto()  # over work items, each with its own cost
    STEADY = auto()  # the same work in each iteration, but for the last
    GROUPED = auto()  # steady, with each iteration a whole pipeline over several tiles
    ROTATING = auto()  # steady, with buffers chosen by the iteration's number
    STAGED = auto()  # likewise, and each stage of its pipeline has a counter of its own


class Sample(NamedTuple):
    head: int  # iterations that fill the pipelines
    middle: int  # iterations that stand for all between head and tail
    tail: int  # the last ones, which drain the pipelines and may read a partly filled page
    whole: int = 0  # a loop up to this long is not sampled


Detail = dict[Loop, Sample]
Visits = list[tuple[int, float]]  # positions in a loop, each with the iterations it stands for


def coarse(tail: int) -> Detail:
    """Enough to count each core's work and to rank the cores."""
    return {
        Loop.UNEVEN: Sample(1, 64, 1, whole=512),
        Loop.STEADY: Sample(0, 1, tail),
        Loop.GROUPED: Sample(0, 1, (tail + 6) // 4),
        Loop.ROTATING: Sample(5, 1, max(tail, 5)),  # its stages start and stop a few rounds apart
        Loop.STAGED: Sample(0, 1, tail),
    }


# Enough to time a core.
FINE: Detail = {
    Loop.UNEVEN: Sample(1, 128, 1, whole=512),
    Loop.STEADY: Sample(3, 6, 3),
    Loop.GROUPED: Sample(2, 2, 2),
    Loop.ROTATING: Sample(5, 6, 8),
    Loop.STAGED: Sample(5, 6, 8),
}
# Leaps are multiples of these, so that rotating buffers keep their turn.
_ROTATIONS = {Loop.ROTATING: 12, Loop.STAGED: 6}


class Walk:
    """One sampled run of a loop, and the time that it leaves out."""

    def __init__(self, unit: Unit | Tally, detail: Detail, kind: Loop, indices: range) -> None:
        self.unit, self.indices, self.outer_weight = unit, indices, unit.weight
        self.marks = [unit.clocks()]
        sample = detail.get(kind, Sample(0, 1, len(indices)))
        self.head, self.middle = sample.head, sample.middle
        self.skipped = _skipped(kind, sample, len(indices))

    def visit(self, visits: Visits) -> Iterator[int]:
        for index in _weighted(self.unit, self.indices, visits):
            yield index
            self.mark()
        self.finish()

    def enter_stage(self, counter: int) -> None:
        position = (counter - self.indices.start) // self.indices.step
        standing_in = self.head <= position < self.head + self.middle
        self.unit.weight = self.outer_weight * (1 + standing_in * self.skipped / self.middle)

    def leave_stage(self, counter: int) -> int:
        """The stage's next counter, which leaps once the middle is done."""
        self.unit.weight = self.outer_weight
        start, step = self.indices.start, self.indices.step
        return counter + self.skipped * step * (counter == start + (self.head + self.middle) * step)

    def mark(self) -> None:
        self.marks.append(self.unit.clocks())

    def finish(self) -> None:
        """Move each clock on by what the skipped iterations would have taken."""
        self.unit.weight = self.outer_weight
        if self.skipped:
            before, after = self.marks[self.head], self.marks[self.head + self.middle]
            times = self.skipped / self.middle
            self.unit.advance([(b - a) * times for a, b in zip(before, after, strict=True)])


def iterate(unit: Unit | Tally, detail: Detail, kind: Loop, indices: range) -> Iterable[int]:
    count = len(indices)
    if count <= 2 or kind not in detail or not (visits := _visits(kind, detail[kind], count)):
        return indices
    if isinstance(unit, Tally):
        return _weighted(unit, indices, visits)
    return Walk(unit, detail, kind, indices).visit(visits)


def _skipped(kind: Loop, sample: Sample, count: int) -> int:
    spare = count - sample.head - sample.middle - sample.tail if count > sample.whole else 0
    return max(spare - spare % _ROTATIONS.get(kind, 1), 0)


@functools.lru_cache(maxsize=4096)
def _visits(kind: Loop, sample: Sample, count: int) -> Visits:
    """The head, samples of the middle, and the tail. Empty if nothing is skipped."""
    if not (skipped := _skipped(kind, sample, count)):
        return []
    head, middle = sample.head, sample.middle
    weight = 1 + skipped / middle
    spread = [int((i + i * _GOLDEN % 1) * weight) for i in range(middle)]
    return [
        *((position, 1) for position in range(head)),
        *((head + i, weight) for i in (range(middle) if kind is Loop.ROTATING else spread)),
        *((position, 1) for position in range(head + middle + skipped, count)),
    ]


def _weighted(unit: Unit | Tally, indices: range, visits: Visits) -> Iterator[int]:
    outer = unit.weight
    for position, weight in visits:
        unit.weight = outer * weight
        yield indices[position]
    unit.weight = outer
