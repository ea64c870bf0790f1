"""Arithmetic on lanes, which instructions on tiles and on A5's registers share."""

import functools
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from ascend_attn_bench.compiler.program import Op
from ascend_attn_bench.simulator.faults import UnknownInstruction

Function = Callable[..., Any]

_FUNCTIONS: dict[str, Function] = {
    **{"add": np.add, "sum": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide},
    **{"min": np.minimum, "max": np.maximum, "abs": np.abs, "sqrt": np.sqrt},
    **{"exp": np.exp, "ln": np.log, "expdif": lambda a, b: np.exp(a - b), "sel": np.where},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert},
    **{"shl": np.left_shift, "shr": np.right_shift},
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal},
    **{"gt": np.greater, "ge": np.greater_equal},
}
_ROUNDINGS: dict[str, Function] = {
    **{"rint": np.rint, "floor": np.floor, "ceil": np.ceil},
    **dict.fromkeys(("trunc", "truncwithoverflow"), np.trunc),
}


def function(op: Op, name: str, dtype: np.dtype, signed: bool = True) -> Function:
    """`dtype` is that of the operands."""
    if name not in _FUNCTIONS or (name == "div" and dtype.kind == "i"):
        raise UnknownInstruction(op, "" if name not in _FUNCTIONS else "integers")
    plain = _FUNCTIONS[name]
    on_bits = name in ("and", "or", "xor", "not") and dtype.kind not in "ib"
    if not on_bits and (signed or dtype.kind != "i"):
        return plain
    unsigned = np.dtype(f"u{dtype.itemsize}")

    def on_unsigned(*operands: Any) -> np.ndarray:
        result = plain(*(np.asarray(each, dtype).view(unsigned) for each in operands))
        return result if result.dtype == bool else result.view(dtype)

    return on_unsigned


def conversion(op: Op, source: np.dtype, target: np.dtype, mode: str, saturate: bool) -> Function:
    """Between floats of one type it rounds to a whole number."""
    integers = source.kind in "ib", target.kind in "ib"
    if all(integers):
        limits = np.iinfo(target) if saturate and target.itemsize < source.itemsize else None
        return lambda x: (np.clip(x, limits.min, limits.max) if limits else x).astype(target)
    if (integers[1] or source == target) and mode in _ROUNDINGS:
        return functools.partial(_to_whole, _ROUNDINGS[mode], target)
    if mode != "rint" and target.itemsize <= source.itemsize:
        raise UnknownInstruction(op, f"the rounding {mode}")
    largest = float(ml_dtypes.finfo(target).max)
    return lambda x: (np.clip(x, -largest, largest) if saturate else x).astype(target)


def _to_whole(rounding: Function, target: np.dtype, values: np.ndarray) -> np.ndarray:
    whole = rounding(values.astype(np.float64))
    if target.kind == "i":
        whole = np.clip(np.nan_to_num(whole), np.iinfo(target).min, np.iinfo(target).max)
    return whole.astype(target)
