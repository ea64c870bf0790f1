"""Views of memory, with their addresses, sizes and strides as Python expressions."""

import json
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from ascend_attn_bench.compiler.program import DYNAMIC, MemRef, Op, element_bytes, memref
from ascend_attn_bench.simulator.memory import NO_TENSOR


class View(NamedTuple):
    """The addresses of a mask count bits, and all others bytes."""

    start: str
    origin: str  # of the buffer that it looks into. A cast counts its offset from here.
    end: str  # of that buffer
    sizes: tuple[str, ...]
    strides: tuple[str, ...]
    element: str
    space: str
    tensor: int = NO_TENSOR  # which of the launch's arguments that buffer is

    @property
    def parts(self) -> tuple[str, ...]:
        return self.start, self.origin, self.end, *self.sizes, *self.strides

    def held_in(self, name: str, type_: str) -> "View":
        """A like view that is chosen at run time: variables hold all that its type leaves open."""
        shape = _layout(type_).shape
        sizes = (f"{name}_size{axis}" if n == DYNAMIC else str(n) for axis, n in enumerate(shape))
        strides = (f"{name}_stride{axis}" for axis in range(len(shape)))
        where = name, f"{name}_origin", f"{name}_end"
        return View(*where, tuple(sizes), tuple(strides), self.element, self.space, self.tensor)

    def address(self, indices: Sequence[str]) -> str:
        terms = [product(pair) for pair in zip(indices, self.strides, strict=True)]
        return f"{self.start} + ({' + '.join(terms) or 0}) * {element_bytes(self.element)}"

    def in_bytes(self, address: str) -> str:
        return f"({address}) // 8" if self.element == "i1" else address

    def element_at(self, indices: Sequence[str]) -> "View":
        return self._replace(start=self.address(indices), sizes=(), strides=())


def product(factors: tuple[str, ...]) -> str:
    known = all(factor.isdigit() for factor in factors)
    return str(math.prod(map(int, factors))) if known else f"({' * '.join(factors)})"


def as_tuple(items: Sequence[str]) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"


def whole(type_: str, start: str, dynamic: list[str]) -> View:
    """A buffer of its own, in row-major order. `start` is in bytes."""
    shape, element, space = _layout(type_)
    start = f"({start}) * 8" if element == "i1" else start
    sizes = _fill(list(shape), dynamic)
    strides = tuple(product(sizes[axis + 1 :]) for axis in range(len(sizes)))
    end = f"{start} + {product((*sizes, str(element_bytes(element))))}"
    return View(start, start, end, sizes, strides, element, space)


def derive(op: Op, source: View, dynamic: list[str]) -> View | None:
    """The view that a memref operation makes, or None if the operation is not known."""
    type_, name = op.types[op.results[0]], op.name.rpartition(".")[2]
    if name == "view":
        return whole(type_, f"({source.start} + {dynamic.pop(0)})", dynamic)
    if name in ("reinterpret_cast", "subview"):
        offsets, sizes, strides = (
            _fill(op.integers(f"static_{part}"), dynamic)
            for part in ("offsets", "sizes", "strides")
        )
        if name == "reinterpret_cast":
            start = f"{source.origin} + {offsets[0]} * {element_bytes(source.element)}"
            return source._replace(start=start, sizes=sizes, strides=strides)
        strides = tuple(map(product, zip(strides, source.strides, strict=True)))
        kept = _kept_axes(sizes, type_)
        sizes, strides = (tuple(part[axis] for axis in kept) for part in (sizes, strides))
        return source._replace(start=source.address(offsets), sizes=sizes, strides=strides)
    if groups := re.search(r"reassociation = (\[[\[\]\d, ]*\])", op.text):
        return _regroup(op, source, json.loads(groups[1]), dynamic)
    if name in ("cast", "bitcast"):
        return source._replace(element=_layout(type_).element)
    return None


def _layout(type_: str) -> MemRef:
    layout = memref(type_)
    assert layout, type_
    return layout


def _fill(values: list[int], dynamic: list[str]) -> tuple[str, ...]:
    return tuple((dynamic.pop(0) if dynamic else "1") if v == DYNAMIC else str(v) for v in values)


def _kept_axes(sizes: tuple[str, ...], type_: str) -> list[int]:
    """A subview may drop axes of size one."""
    shape = _layout(type_).shape
    kept: list[int] = []
    for axis, size in enumerate(sizes):
        if len(kept) < len(shape) and (size != "1" or shape[len(kept)] == 1):
            kept.append(axis)
    return kept


def _regroup(op: Op, source: View, groups: list[list[int]], dynamic: list[str]) -> View:
    if op.name == "memref.collapse_shape":
        sizes = tuple(product(tuple(source.sizes[axis] for axis in group)) for group in groups)
        inner = (max([a for a in group if source.sizes[a] != "1"] or group) for group in groups)
        return source._replace(sizes=sizes, strides=tuple(source.strides[axis] for axis in inner))
    sizes = _fill(op.integers("static_output_shape"), dynamic)
    strides = [
        product((stride, *sizes[axis + 1 : group[-1] + 1]))
        for stride, group in zip(source.strides, groups, strict=True)
        for axis in group
    ]
    return source._replace(sizes=sizes, strides=tuple(strides) or ("1",) * len(sizes))
