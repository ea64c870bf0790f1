"""What can be wrong with a program, apart from its result."""

from typing import NamedTuple

from ascend_attn_bench.compiler.program import Op

RACE = "race"
DEADLOCK = "deadlock"
FLAG_LEFT_SET = "flag left set"
FLAG_OVERFLOW = "flag set too often"
OUTSIDE = "address outside its buffer"
OVERLAP = "overlapping buffers"

_SHOWN = 4


class Fault(NamedTuple):
    kind: str
    detail: str

    def __str__(self) -> str:
        return f"{self.kind}: {self.detail}"


class ProgramFault(RuntimeError):
    def __init__(self, subject: str, faults: list[Fault]) -> None:
        more = [f"and {len(faults) - _SHOWN} more"] * (len(faults) > _SHOWN)
        super().__init__(f"{subject}: " + "; ".join([*map(str, faults[:_SHOWN]), *more]))
        self.faults = faults


class UnknownInstruction(NotImplementedError):
    def __init__(self, op: Op, form: str = "") -> None:
        super().__init__(f"the simulator does not know {op}" + (form and f" with {form}"))


class Faults:
    """The faults of one launch. One that recurs at the same instructions is kept once."""

    def __init__(self, subject: str) -> None:
        self.subject = subject
        self.found: dict[tuple[str, frozenset[Op]], Fault] = {}

    def add(self, kind: str, detail: str, *ops: Op) -> None:
        self.found.setdefault((kind, frozenset(ops)), Fault(kind, detail))

    def error(self) -> ProgramFault:
        return ProgramFault(self.subject, list(self.found.values()))

    def fatal(self, kind: str, detail: str, *ops: Op) -> ProgramFault:
        """For a fault after which the program cannot go on."""
        self.add(kind, detail, *ops)
        return self.error()
