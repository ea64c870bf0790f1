"""Source code for fixed-width integer arithmetic on Python ints, with the results of NumPy."""

import numpy as np

from ascend_attn.interpreter.codegen import FunctionWriter

_COMPACT_LIMIT = 2**30 - 1  # CPython compares ints up to this magnitude on a fast path

# Templates by the name of the ufunc. Division by 0 gives 0, and shifts saturate.
_BOOLEAN_TEMPLATES = {
    "bitwise_and": "{a} & {b}",
    "bitwise_or": "{a} | {b}",
    "bitwise_xor": "{a} ^ {b}",
    "equal": "{a} == {b}",
    "not_equal": "{a} != {b}",
    "less": "{a} < {b}",
    "less_equal": "{a} <= {b}",
    "greater": "{a} > {b}",
    "greater_equal": "{a} >= {b}",
    "minimum": "{a} if {a} < {b} else {b}",
    "maximum": "{a} if {a} > {b} else {b}",
}
_OVERFLOWING_TEMPLATES = {
    "add": "{a} + {b}",
    "subtract": "{a} - {b}",
    "multiply": "{a} * {b}",
    "left_shift": "{a} << {b} if 0 <= {b} < {bit_count} else 0",
    "truncating_divide": "0 if not {b} else {a} // {b} if {a} ^ {b} >= 0 else -(-{a} // {b})",
}
_TEMPLATES = {
    **_BOOLEAN_TEMPLATES,
    **_OVERFLOWING_TEMPLATES,
    "right_shift": "{a} >> ({b} if {b} >= 0 else {bit_count})",
    "fmod": "0 if not {b} else {a} % {b} if {a} ^ {b} >= 0 else -(-{a} % {b})",
}


def emit_binary(
    writer: FunctionWriter, operation: str, left: str, right: str, storage: np.dtype
) -> str | None:
    """Return the local that holds the result, or None if `operation` has no template."""
    template = (_BOOLEAN_TEMPLATES if storage.kind == "b" else _TEMPLATES).get(operation)
    if template is None:
        return None
    name = writer.assign(template.format(a=left, b=right, bit_count=8 * storage.itemsize))
    if operation in _OVERFLOWING_TEMPLATES:
        emit_wraparound(writer, name, storage)
    return name


def emit_cast(writer: FunctionWriter, operand: str, source: np.dtype, target: np.dtype) -> str:
    """Return the local that holds `operand`, converted from `source` to `target`."""
    if target.kind == "b":
        return writer.assign(f"{operand} != 0")
    name = writer.assign(f"+{operand}" if source.kind == "b" else operand)
    if not np.can_cast(source, target):
        emit_wraparound(writer, name, target)
    return name


def emit_wraparound(writer: FunctionWriter, name: str, storage: np.dtype) -> None:
    low, high = np.iinfo(storage).min, np.iinfo(storage).max
    in_range = f"{max(low, -_COMPACT_LIMIT)} <= {name} <= {min(high, _COMPACT_LIMIT)}"
    writer.emit(f"if not {in_range}: {name} = (({name} - {low}) & {high - low}) + {low}")
