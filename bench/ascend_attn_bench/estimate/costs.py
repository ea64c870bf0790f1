"""Cycles that one instruction keeps its pipe busy."""

import math
from collections import defaultdict
from typing import NamedTuple

from ascend_attn_bench.compiler.program import Op, element_bytes
from ascend_attn_bench.estimate import hardware as hw

Shape = tuple[int, ...]


class Transfer(NamedTuple):
    """What is fixed about one DMA instruction."""

    pipe: int
    tensor: int  # the argument on its global side
    element: int
    writes: bool
    path: str  # the field of Hardware that limits it


def dma(transfer: Transfer, sizes: Shape, strides: Shape, chip: hw.Hardware) -> tuple[int, float]:
    """Its bytes, and its cycles on the core's own path."""
    if min(sizes, default=1) <= 0:
        return 0, 0
    cycles = padded_bytes(sizes, strides, transfer.element) / getattr(chip, transfer.path)
    setup = hw.STORE_SETUP if transfer.writes else hw.LOAD_SETUP
    return math.prod(sizes) * transfer.element, cycles + setup


def gather(sizes: Shape) -> float:
    return hw.GATHER_SETUP + math.prod(sizes) * hw.GATHER_PER_ELEMENT


def scalar_copy(sizes: Shape) -> int:
    return math.prod(sizes) * hw.SCALAR_COPY


def padded_bytes(sizes: Shape, strides: Shape, element: int) -> int:
    """What a DMA's path carries: each run of neighbouring bytes, rounded up to whole bursts."""
    run = 1
    for stride, size in sorted(zip(strides, sizes, strict=True)):
        run *= size if stride == run else 1
    bursts = math.ceil(run * element / hw.BURST_BYTES)
    return math.prod(sizes) // max(run, 1) * bursts * hw.BURST_BYTES


def cube(m: int, k: int, n: int, element: int, chip: hw.Hardware) -> tuple[float, float, int]:
    """Cycles to bring both operands to L0, cycles to multiply, and the parts that k is cut into."""
    m, n, k = math.ceil(m / 16) * 16, math.ceil(n / 16) * 16, math.ceil(k * element / 32) * 32
    load = m * k / chip.l1_to_l0a + n * k / chip.l1_to_l0b
    multiply = m * n * k / (16 * 16 * 32) * (2 if element == 4 else 1)
    return load, hw.CUBE_SETUP + multiply, max(math.ceil(max(m, n) * k / hw.L0_HALF_BYTES), 1)


def vector(op: Op, *shapes: Shape) -> float:
    """An instruction on the unified buffer, given the shapes of its tensor operands."""
    name = op.name.rpartition(".")[2]
    sizes = [1 / 8 if m.element == "i1" else element_bytes(m.element) for m in op.memrefs()]
    repeats = max(map(_repeats, shapes, sizes))
    if name.startswith("vcum"):
        return hw.VECTOR_SETUP * shapes[0][op.integers("cum_dims")[0]] + repeats * hw.VECTOR_BINARY
    if name == "vreduce":  # halves are combined until one register is left, which is then folded
        last_axis = op.integers("reduce_dims")[-1] == len(shapes[0]) - 1
        folds = math.prod(shapes[1]) if last_axis else 0
        return (
            2 * hw.VECTOR_SETUP
            + max(repeats - folds, 0) * hw.VECTOR_BINARY
            + folds * hw.VECTOR_ROW_REDUCE
        )
    inputs = op.segments()[0] if op.segments() else []
    binary = sum(op.types[name].startswith("memref") for name in inputs) > 1
    rate = hw.VECTOR_SLOWER.get(name, hw.VECTOR_BINARY if binary else hw.VECTOR_UNARY)
    # An operand that is broadcast along a row is first spread by an instruction of its own.
    return hw.VECTOR_SETUP * (2 if op.integers("broadcast") else 1) + repeats * rate


def _repeats(shape: Shape, element: float) -> int:
    """Rows are padded to blocks of 32 bytes, and one repeat covers eight blocks."""
    blocks = math.prod(shape[:-1]) * math.ceil(math.prod(shape[-1:]) * element / 32)
    return math.ceil(blocks / 8)


def vector_function(function: Op) -> float:
    """One of A5's fused functions. Its loads, stores and arithmetic have ports of their own."""
    constants = {
        op.results[0]: int(op.attribute("value"))
        for op in function.walk()
        if op.name == "arith.constant" and op.attribute("value").lstrip("-").isdigit()
    }
    ports: dict[str, float] = defaultdict(float)

    def count(op: Op, times: int) -> None:
        dialect, _, name = op.name.rpartition(".")
        if name == "for" and all(bound in constants for bound in op.operands[:3]):
            times *= len(range(*map(constants.__getitem__, op.operands[:3])))
        elif dialect == "ave.hir" and not name.startswith(("pge", "plt")):
            port = "load" if "load" in name else "store" if "store" in name else "arithmetic"
            rates = {"load": hw.REGISTER_LOAD, "store": hw.REGISTER_STORE}
            ports[port] += times * rates.get(port, hw.REGISTER_SLOWER.get(name, hw.REGISTER_OP))
        for region in op.regions:
            for inner in region.ops:
                count(inner, times)

    count(function, 1)
    return hw.FUNCTION_SETUP + max(ports.values(), default=0)
