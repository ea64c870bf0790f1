"""The flags and barriers of one unit: what they order, and the ways in which they go wrong."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator

from ascend_attn_bench.compiler.program import Op
from ascend_attn_bench.simulator.faults import DEADLOCK, FLAG_LEFT_SET, FLAG_OVERFLOW, Faults
from ascend_attn_bench.simulator.instructions import PIPE_NAMES, PIPES, M, S, V
from ascend_attn_bench.simulator.races import Clock, Pipe

DEEPEST = 15  # a flag between units is a counter of four bits


class Channel:
    """One flag, from one unit to another. In a clock it stands for the waits that have passed."""

    def __init__(self) -> None:
        self.pending: deque[tuple[Clock, Op]] = deque()
        self.sent = 0


class Flags:
    def __init__(self, unit: str, faults: Faults, registers: bool) -> None:
        self.unit, self.faults = unit, faults
        in_order = (S, M, V) if registers else (S, M)
        self.pipes = [Pipe(f"{PIPE_NAMES[p]} of {unit}", p in in_order) for p in PIPES]
        self.reached: dict[str, list[Flags]] = {}  # by the reach of a flag
        self.awaited: tuple[Op, str] | None = None  # while it is blocked
        self.passed = 0  # waits for other units
        self._events: dict[tuple[int, int, int], tuple[Clock, Op]] = {}
        self._inbox: dict[tuple[Flags, int], Channel] = defaultdict(Channel)
        self._fractals: dict[int, tuple[bool, Clock, Op]] = {}  # of L0C: full, since when, by what

    def set(self, op: Op, source: int, target: int, event: int) -> None:
        if earlier := self._events.get((source, target, event)):
            again = f"{op} sets {_event(source, target, event)} again after {earlier[1]}"
            raise self.faults.fatal(FLAG_OVERFLOW, f"{self.unit}: {again}", op)
        self._events[source, target, event] = self.pipes[source].drained(), op

    def wait(self, op: Op, source: int, target: int, event: int) -> None:
        if not (found := self._events.pop((source, target, event), None)):
            never = f"{op} waits for {_event(source, target, event)}, which was not set"
            raise self.faults.fatal(DEADLOCK, f"{self.unit}: {never}", op)
        self._hold(target, found[0])

    def barrier(self, op: Op, pipe: int) -> None:
        """A barrier on the scalar unit stands for one on all pipes."""
        if pipe == S:
            for each in self.pipes:
                self._hold(S, each.drained())
        else:
            self.pipes[pipe].known[self.pipes[pipe]] = self.pipes[pipe].issued

    def signal(self, op: Op, pipe: int, flag: int, reach: str) -> None:
        clock = self.pipes[pipe].drained()
        for other in self.reached[reach]:
            channel = other._inbox[self, flag]
            channel.pending.append((clock, op))
            channel.sent += 1
            if channel.sent - clock.get(channel, 0) > DEEPEST:
                ahead = f"{op} can set flag {flag} over {DEEPEST} times ahead of {other.unit}"
                self.faults.add(FLAG_OVERFLOW, f"{self.unit}: {ahead}", op)

    def receive(self, op: Op, pipe: int, flag: int, reach: str) -> Iterator[None]:
        """Yields while a unit that must set the flag has not been run that far."""
        for other in self.reached[reach]:
            channel = self._inbox[other, flag]
            while not channel.pending:
                self.awaited = op, f"flag {flag} from {other.unit}"
                yield
            clock, _ = channel.pending.popleft()
            self._hold(pipe, {**clock, channel: channel.sent - len(channel.pending)})
        self.awaited = None
        self.passed += 1

    def await_fractals(self, op: Op, pipe: int, fractals: Iterable[int]) -> None:
        """With the unit flag on, a product waits for empty parts of L0C, and a store for full."""
        states = [self._fractals.get(fractal, (False, {}, op)) for fractal in fractals]
        if any(full == (pipe == M) for full, *_ in states):
            never = "emptied" if pipe == M else "filled"
            detail = f"{self.unit}: the unit flag holds {op} until a part of L0C is {never}"
            raise self.faults.fatal(DEADLOCK, detail, op)
        for clock in {id(clock): clock for _, clock, _ in states}.values():
            self.pipes[pipe].learn(clock)

    def turn_fractals(self, op: Op, pipe: int, fractals: Iterable[int]) -> None:
        self._fractals.update(dict.fromkeys(fractals, (pipe == M, self.pipes[pipe].drained(), op)))

    def finish(self) -> None:
        """A flag that stays set would let a wait of the next kernel through."""
        left = [(_event(*key), op) for key, (_, op) in self._events.items()]
        left += [("the unit flag", op) for full, _, op in self._fractals.values() if full]
        for (other, flag), channel in self._inbox.items():
            left += [(f"flag {flag} from {other.unit}", op) for _, op in channel.pending]
        for flag_name, op in left:
            self.faults.add(FLAG_LEFT_SET, f"{self.unit} never takes {flag_name}, set by {op}", op)

    def _hold(self, pipe: int, clock: Clock) -> None:
        """While the scalar unit waits it issues nothing, so all pipes wait with it."""
        for each in self.pipes if pipe == S else [self.pipes[pipe]]:
            each.learn(clock)


def _event(source: int, target: int, event: int) -> str:
    return f"event {event} from {PIPE_NAMES[source]} to {PIPE_NAMES[target]}"
