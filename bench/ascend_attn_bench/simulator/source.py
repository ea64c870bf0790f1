"""Python source under construction, from which unused assignments are then dropped."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

_NAME = re.compile(r"\bv_\w+")


class Line(NamedTuple):
    depth: int
    target: str  # "" for a statement that always stays
    text: str
    decisive: str  # the part in which a wrong value would change the work, not just an address


class Source:
    def __init__(self) -> None:
        self.lines: list[Line] = []
        self.constants: dict[str, Any] = {}
        self.depth = 1

    def assign(self, target: str, expression: str) -> None:
        self.lines.append(Line(self.depth, target, expression, ""))

    def reassign(self, target: str, expression: str) -> None:
        self.lines = [
            line._replace(text=expression) if line.target == target else line for line in self.lines
        ]

    def statement(self, text: str, decisive: str | None = None) -> None:
        self.lines.append(Line(self.depth, "", text, text if decisive is None else decisive))

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.statement(header + ":")
        self.depth += 1
        self.statement("pass")
        yield
        self.depth -= 1

    def constant(self, value: Any) -> str:
        name = f"constant_{len(self.constants)}"
        self.constants[name] = value
        return name

    def decisive(self) -> set[str]:
        """The variables that decide which instructions run, and on how much data."""
        return self.needed_by(line.decisive for line in self.lines)

    def needed_by(self, roots: Iterable[str]) -> set[str]:
        sources: dict[str, list[str]] = {}
        for line in self.lines:
            sources.setdefault(line.target, []).extend(_NAME.findall(line.text))
        pending = [name for text in roots for name in _NAME.findall(text)]
        needed: set[str] = set()
        while pending:
            if (name := pending.pop()) not in needed:
                needed.add(name)
                pending += sources.get(name, [])
        return needed

    def text(self, header: str) -> str:
        needed = self.needed_by(line.text for line in self.lines if not line.target) | {""}
        body = (
            " " * line.depth + (f"{line.target} = " if line.target else "") + line.text
            for line in self.lines
            if line.target in needed
        )
        return "\n".join((header, *body))
