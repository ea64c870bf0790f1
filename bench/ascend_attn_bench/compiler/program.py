"""Reads a scheduled program, printed in MLIR's generic form, into a tree of operations."""

import functools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

DYNAMIC = -(1 << 63)  # MLIR's mark for a size, stride or offset that is an operand

_OPERATION = re.compile(r'(?:(.+?) = )?"([\w.]+)"\(([^)]*)\)(.*)')
_MEMREF = re.compile(r"memref<((?:[\d?]+x)*)(\w+)(?:.*address_space<(\w+)>)?")
_TYPE = re.compile(r"memref<.*?>(?=, (?:memref|vector|index|[ifb]\w*\d)|\)|$)|vector<.*?>|!?[\w.]+")


class MemRef(NamedTuple):
    shape: tuple[int, ...]  # DYNAMIC where known only at run time
    element: str
    space: str  # gm (global), ub (unified buffer), cbuf (L1), cc (L0C), ssbuf, or "" (stack)

    @property
    def single(self) -> bool:
        return all(size == 1 for size in self.shape)


@dataclass(eq=False)
class Region:
    arguments: list[str] = field(default_factory=list)
    types: dict[str, str] = field(default_factory=dict)  # of the arguments
    ops: list["Op"] = field(default_factory=list)


@dataclass(eq=False)
class Op:
    name: str
    results: list[str]
    operands: list[str]
    text: str  # attributes, then the signature
    line: int  # in the program's text, from 1
    regions: list[Region] = field(default_factory=list)

    def __str__(self) -> str:
        return f"{self.name.removeprefix('hivm.hir.')} at line {self.line}"

    def walk(self) -> Iterator["Op"]:
        yield self
        for region in self.regions:
            for op in region.ops:
                yield from op.walk()

    def attribute(self, name: str) -> str:
        """A scalar attribute, or the inside of one such as #hivm.pipe<PIPE_V>; "" if absent."""
        found = re.search(rf'\b{name} = (?:#[\w.]+<)?["@]?([^\s,>"}}]+)', self.text)
        return found[1] if found else ""

    def has(self, name: str) -> bool:
        return bool(re.search(rf"\b{name}\b", self.text))

    def integers(self, name: str) -> list[int]:
        found = re.search(rf"\b{name} = array<i\d+:?([^>]*)>", self.text)
        return [int(number) for number in re.findall(r"-?\d+", found[1])] if found else []

    def segments(self) -> list[list[str]]:
        """The operands, grouped as the operation declares them."""
        operands = iter(self.operands)
        return [[next(operands) for _ in range(n)] for n in self.integers("operandSegmentSizes")]

    @functools.cached_property
    def types(self) -> dict[str, str]:
        """The type of each operand and result."""
        signature = self.text[self.text.rindex(" : (") + 3 :]
        return dict(zip(self.operands + self.results, _TYPE.findall(signature), strict=False))

    def memrefs(self) -> list[MemRef]:
        return [m for name in self.operands if (m := memref(self.types[name]))]


@functools.cache
def memref(type_: str) -> MemRef | None:
    found = _MEMREF.match(type_)
    if not found:
        return None
    shape = tuple(DYNAMIC if n == "?" else int(n) for n in found[1].split("x")[:-1])
    return MemRef(shape, found[2], found[3] or "")


def element_bytes(element: str) -> int:
    bits = re.search(r"\d+", element)
    return math.ceil(int(bits[0]) / 8) if bits else 8


def parse(text: str) -> Op:
    top = Op("", [], [], "", 0, [Region()])
    open_ops = [top]
    for number, line in enumerate(map(str.strip, text.splitlines()), 1):
        parent = open_ops[-1]
        if line == "}, {":
            parent.regions.append(Region())
        elif line.startswith("})"):
            open_ops.pop().text += line[2:]
        elif line.startswith("^"):
            types = dict(re.findall(r"(%\w+): (.*?)(?=, %|\):$)", line))
            parent.regions[-1] = Region(list(types), types)
        elif found := _OPERATION.fullmatch(line):
            operands = re.findall(r"%[\w#]+", found[3])
            op = Op(found[2], _results(found[1]), operands, found[4], number)
            parent.regions[-1].ops.append(op)
            if line.endswith("({"):
                op.regions.append(Region())
                open_ops.append(op)
    return top.regions[0].ops[0]


def _results(text: str | None) -> list[str]:
    name, _, count = (text or "").partition(":")
    return [f"{name}#{i}" for i in range(int(count))] if count else [name] if name else []


def entries(module: Op) -> dict[str, Op]:
    """The function that each kind of core runs: "AIC" (cube), "AIV" (vector), or both."""
    return {
        op.attribute("hivm.func_core_type"): op
        for op in module.regions[0].ops
        if "hacc.entry" in op.text
    }


def is_scalar_copy(op: Op) -> bool:
    """Whether `op` copies a tile element by element, because its alignment is not proven."""
    return op.name == "hivm.hir.copy" and op.has("unaligned_scalar_copy")


def workspace_bytes(module: Op) -> int:
    """The global memory that the compiler takes for each program, to pass tiles between units."""
    functions = module.regions[0].ops
    sizes = (
        op for op in functions if op.attribute("sym_name").endswith("workspace_shape_function")
    )
    return sum(int(op.regions[0].ops[0].attribute("value")) for op in sizes)
