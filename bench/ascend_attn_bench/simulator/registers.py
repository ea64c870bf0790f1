"""What the instructions inside A5's fused vector functions do.

A register is 256 bytes, whatever its type says: 64 values of 16 bits lie in every second lane. Only
64-bit values take two registers. A predicate has one bit for each byte, and a lane follows that of
its first byte. Lanes that it turns off become zero.
"""

import functools
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from ascend_attn_bench.compiler.program import Op
from ascend_attn_bench.simulator import arithmetic
from ascend_attn_bench.simulator.arithmetic import Function
from ascend_attn_bench.simulator.faults import UnknownInstruction
from ascend_attn_bench.simulator.memory import BLOCK, POISON
from ascend_attn_bench.simulator.scalars import DTYPES

REGISTER = 256
Lanes = Callable[[int, int, bool], np.ndarray]  # bytes, by offset, size and whether to write them

_VECTOR = re.compile(r"vector<(?:(\d+)x)?(\w+)>")
_WITH_SCALAR = {
    **{"adds": "add", "muls": "mul", "shls": "shl", "shrs": "shr"},
    **dict.fromkeys(("mins", "smin", "smins"), "min"),
    **dict.fromkeys(("maxs", "smax", "smaxs"), "max"),
}
_CASTS = ("vextf", "vtruncf", "vextsi", "vtrunci", "vsitofp", "vfptosi", "vtrc")
_PARTS = {"": 0, "part_even": 0, "part_odd": 1, "pp0": 0, "pp1": 1, "pp2": 2, "pp3": 3}


def on_registers(op: Op) -> bool:
    return op.name.startswith("ave.") or any(map(_VECTOR.match, op.types.values()))


def meaning_of(op: Op) -> Function:
    """A function of the operands that gives the result, or a tuple of results."""
    name = op.name.rpartition(".")[2]
    if name == "unrealized_conversion_cast":
        return lambda register: register
    result = _dtype(op, op.results[0])
    if name == "pge":
        return functools.partial(_first, _lane_count(op), _predicate_width(op))
    if name == "plt":
        width = _predicate_width(op)
        return lambda count: (_first(max(count, 0), width), max(count - REGISTER // width, 0))
    if name == "bitcast":
        return lambda register: register.view(result)
    if name in ("vintlv", "vdintlv"):
        return _interleave if name == "vintlv" else _deinterleave
    if name == "vsel":
        return lambda mask, a, b: np.where(_lanes_on(mask, a), a, b)
    if name == "vci" and op.attribute("increase_p") == "INCREASE":
        return lambda first: np.arange(_lanes(result), dtype=result) + result.type(first)
    if name in ("broadcast", "scalar_broadcast"):
        every = _first(REGISTER, 1)
        return lambda value, mask=every: _masked(np.full(_lanes(result), value, result), mask)
    if name == "vector_broadcast" and op.attribute("low") == "true":
        return lambda register, mask: _masked(np.full_like(register, register[0]), mask)
    if name in _CASTS:
        return _cast(op, _dtype(op, op.operands[0]), result)
    return _arithmetic(op, name, _dtype(op, op.operands[0]))


def _arithmetic(op: Op, name: str, dtype: np.dtype) -> Function:
    if name == "reduction":
        return functools.partial(_reduce, arithmetic.function(op, op.attribute("kind"), dtype))
    if name == "vcmp":
        compare = arithmetic.function(op, op.attribute("cmp").lower(), dtype)
        return lambda a, b, mask: _spread(compare(a, b) & _lanes_on(mask, a))
    name = name.removeprefix("v")
    name = _WITH_SCALAR.get(name, name)
    function = arithmetic.function(op, name, dtype)
    if name in ("shl", "shr"):
        logical = arithmetic.function(op, name, dtype, signed=False)
        return lambda a, b, mask, signed: _masked((function if signed else logical)(a, b), mask)
    return lambda *operands: _masked(function(*operands[:-1]), operands[-1])


def _cast(op: Op, source: np.dtype, target: np.dtype) -> Function:
    """The narrower type uses one in two or four of its lanes."""
    saturate = op.attribute("sat") == "true"
    convert = arithmetic.conversion(op, source, target, op.attribute("rnd") or "rint", saturate)
    part, lanes = _PARTS[op.attribute("part") or op.attribute("pp")], _lanes(target)

    def cast(register: np.ndarray, mask: np.ndarray) -> np.ndarray:
        if len(register) >= lanes:
            ratio = len(register) // lanes
            return _masked(convert(register[part % ratio :: ratio]), mask)
        result = np.zeros(lanes, target)
        result[part :: lanes // len(register)] = _masked(convert(register), mask)
        return result

    return cast


def _reduce(function: Any, register: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Only the first lane is of use."""
    result = np.full(register.nbytes, POISON, np.uint8).view(register.dtype)
    result[0] = function.reduce(register[_lanes_on(mask, register)])
    return result


def _interleave(a: np.ndarray, b: np.ndarray) -> list[np.ndarray]:
    return np.split(np.stack([a, b], 1).reshape(-1), 2)


def _deinterleave(a: np.ndarray, b: np.ndarray) -> list[np.ndarray]:
    return list(np.concatenate([a, b]).reshape(-1, 2).T.copy())


def load_of(op: Op) -> Function:
    """A function of the memory, and for a gather of its indices and its predicate too."""
    dtype, pattern = _dtype(op, op.results[0]), _pattern(op)
    lanes = _lanes(dtype)

    def fetch(memory: Lanes, size: int) -> np.ndarray:
        there = memory(0, size, False)
        if len(there) == size:
            return there.copy()
        return np.concatenate([there, np.full(size - len(there), POISON, np.uint8)])

    if op.name.endswith("vgather"):
        return functools.partial(_gather, dtype)
    if dtype.kind == "b" and pattern == "NORM":
        size = REGISTER // _predicate_width(op) // 8
        return lambda memory: _spread(np.unpackbits(fetch(memory, size), bitorder="little"))
    if pattern == "NORM":
        return lambda memory: fetch(memory, lanes * dtype.itemsize).view(dtype)
    if pattern == f"BRC_B{8 * dtype.itemsize}":
        return lambda memory: fetch(memory, dtype.itemsize).view(dtype).repeat(lanes)
    if pattern == f"DINTLV_B{8 * dtype.itemsize}":
        return lambda memory: _deinterleave(*np.split(fetch(memory, 2 * REGISTER).view(dtype), 2))
    if found := re.fullmatch(r"UNPK(4?)_B(\d+)", pattern):
        ratio, width = int(found[1] or 2), int(found[2]) // 8
        narrow, wide = f"u{width}", f"u{width * ratio}"
        return lambda memory: fetch(memory, REGISTER // ratio).view(narrow).astype(wide).view(dtype)
    raise UnknownInstruction(op, pattern)


def _gather(dtype: np.dtype, memory: Lanes, indices: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Each value lands in the lane of its index."""
    result, on = np.zeros(_lanes(dtype), dtype), _lanes_on(mask, indices)
    values = [memory(int(i) * dtype.itemsize, dtype.itemsize, False) for i in indices[on]]
    result[:: len(result) // len(indices)][on] = np.array(values, np.uint8).view(dtype).ravel()
    return result


def store_of(op: Op, element: np.dtype) -> Function:
    """A function of the memory, the stride if there is one, the predicate and the register."""
    if op.name.endswith("store_with_stride"):
        return _store_blocks
    if element.kind == "b":
        return functools.partial(_store_predicate, _predicate_width(op))
    if (pattern := _pattern(op)) == "NORM":
        return _store_first
    found = re.fullmatch(r"(NORM|ONEPT|PK|PK4)_B(\d+)", pattern)
    if not found:
        raise UnknownInstruction(op, pattern)
    width = int(found[2]) // 8
    lane, kept = f"u{width}", f"u{width // {'PK': 2, 'PK4': 4}.get(found[1], 1)}"

    def store(memory: Lanes, mask: np.ndarray, register: np.ndarray) -> None:
        values = register.view(lane)
        on = _first(1, 1)[: len(values)] if found[1] == "ONEPT" else _lanes_on(mask, values)
        _store_lanes(memory, 0, values.astype(kept, copy=False), on)

    return store


def _pattern(op: Op) -> str:
    """At an unaligned address, several lanes move as they lie, whatever the pattern says."""
    pattern = op.attribute("pattern")
    unaligned = op.has("unaligned_ub_access") and not pattern.startswith(("BRC", "ONEPT", "DINTLV"))
    return "NORM" if unaligned else pattern


def _store_first(memory: Lanes, mask: np.ndarray, register: np.ndarray) -> None:
    """An unaligned store takes only a count from its predicate."""
    first = register[: np.count_nonzero(mask)]
    _store_lanes(memory, 0, first, np.ones(len(first), bool))


def _store_lanes(memory: Lanes, offset: int, values: np.ndarray, on: np.ndarray) -> None:
    if count := on.tobytes().rfind(1) + 1:
        there = memory(offset, count * values.itemsize, True).view(values.dtype)
        np.copyto(there, values[:count], where=on[:count])


def _store_blocks(memory: Lanes, stride: int, mask: np.ndarray, register: np.ndarray) -> None:
    """Each block of the register goes `stride` elements after the one before."""
    blocks = (each.reshape(REGISTER // BLOCK, -1) for each in (register, _lanes_on(mask, register)))
    for number, (values, on) in enumerate(zip(*blocks, strict=True)):
        _store_lanes(memory, number * stride * register.itemsize, values, on)


def _store_predicate(width: int, memory: Lanes, _: np.ndarray, predicate: np.ndarray) -> None:
    packed = np.packbits(predicate[::width], bitorder="little")
    memory(0, len(packed), True)[...] = packed


def _dtype(op: Op, value: str) -> np.dtype:
    found = _VECTOR.match(op.types[value])
    element = found[2] if found else op.types[value]
    if element not in DTYPES:
        raise UnknownInstruction(op, element)
    return DTYPES[element]


def _lanes(dtype: np.dtype) -> int:
    return max(REGISTER // dtype.itemsize, 64)


def _predicate_width(op: Op) -> int:
    """The bytes of the lanes that a predicate is for."""
    found = re.fullmatch(r"pb(\d+)", op.attribute("functionType"))
    if not found:
        raise UnknownInstruction(op, "no width")
    return int(found[1]) // 8


def _lane_count(op: Op) -> int:
    pattern, lanes = op.attribute("pattern"), REGISTER // _predicate_width(op)
    counts = {"ALL": lanes, "H": lanes // 2, "Q": lanes // 4, "ALLF": 0}
    if pattern not in counts and not pattern.startswith("VL"):
        raise UnknownInstruction(op, pattern)
    return counts[pattern] if pattern in counts else int(pattern[2:])


@functools.lru_cache(maxsize=1024)
def _first(count: int, width: int) -> np.ndarray:
    return _spread(np.arange(REGISTER // width) < count)


def _spread(on: np.ndarray) -> np.ndarray:
    predicate = np.zeros(REGISTER, bool)
    predicate[:: REGISTER // len(on)] = on
    return predicate


def _lanes_on(predicate: np.ndarray, register: np.ndarray) -> np.ndarray:
    return predicate[:: REGISTER // len(register)]


def _masked(register: np.ndarray, predicate: np.ndarray) -> np.ndarray:
    """`register` must be new, since it is changed."""
    if predicate is not _first(len(register), REGISTER // len(register)):
        register[~_lanes_on(predicate, register)] = 0
    return register
