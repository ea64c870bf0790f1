"""Runs the scopes of one program as coroutines, which switch only where they wait for a flag."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from contextvars import copy_context

from greenlet import greenlet


class Unit:
    """The cube core or one of the two vector cores."""

    def __init__(self, kind: str, sub_block_index: int, body: Callable[[], None]) -> None:
        self.kind, self.sub_block_index = kind, sub_block_index
        self.coroutine = greenlet(body)
        self.coroutine.gr_context = copy_context()  # it holds NumPy's error state
        self.partners: list[Unit] = []
        self.flag_counts: Counter[int] = Counter()  # how often this unit has set each flag
        self.wait_counts: Counter[int] = Counter()  # and how often it has passed a wait for each
        self.awaited_flag: int | None = None

    def is_ready(self) -> bool:
        flag = self.awaited_flag
        return flag is None or all(
            partner.flag_counts[flag] > self.wait_counts[flag] for partner in self.partners
        )


class Scheduler:
    """Runs each unit as a greenlet on the caller's thread, which is faster than a thread each."""

    current_unit: Unit

    def __init__(self, scopes: dict[str, Callable[[], None]]) -> None:
        self._units = [
            Unit(kind, index, body)
            for kind, body in scopes.items()
            for index in range(2 if kind == "vector" else 1)
        ]
        for unit in self._units:
            unit.partners = [other for other in self._units if other.kind != unit.kind]

    def run_units(self) -> None:
        """Run every unit to its end, or raise the first error."""
        try:
            while unfinished := [unit for unit in self._units if not unit.coroutine.dead]:
                unit = next(filter(Unit.is_ready, unfinished), None)
                if unit is None:
                    waits = (f"{x.kind} waits for flag {x.awaited_flag}" for x in unfinished)
                    raise RuntimeError(f"deadlock: {', '.join(waits)}")
                self.current_unit = unit
                unit.coroutine.switch()
        finally:
            for unit in self._units:
                if unit.coroutine:  # suspended by an error in another unit
                    unit.coroutine.throw()

    def set_flag(self, flag: int) -> None:
        self.current_unit.flag_counts[flag] += 1

    def wait_flag(self, flag: int) -> None:
        """Suspend the current unit until each of its partners has set `flag`."""
        unit = self.current_unit
        unit.awaited_flag = flag
        if not unit.is_ready():
            assert unit.coroutine.parent is not None
            unit.coroutine.parent.switch()
        unit.wait_counts[flag] += 1
        unit.awaited_flag = None
