"""Scalar operations as Python expressions, and the types of elements."""

import math
import re
from typing import Any

import ml_dtypes
import numpy as np

from ascend_attn_bench.compiler.program import Op

FLOATS: dict[str, Any] = {
    **{"f16": np.float16, "f32": np.float32, "f64": np.float64},
    **{"bf16": ml_dtypes.bfloat16, "f8E4M3FN": ml_dtypes.float8_e4m3fn},
}
DTYPES = {
    name: np.dtype(kind)
    for name, kind in (
        FLOATS | {"i1": "?", "i8": "i1", "i16": "i2", "i32": "i4", "i64": "i8"}
    ).items()
}

# {mask} reads the first operand as unsigned. A division by zero may be hoisted and then not used.
_WRAPPING = {
    **{"addi": "{0} + {1}", "subi": "{0} - {1}", "muli": "{0} * {1}", "shli": "({0} << {1})"},
    **{"divui": "({0} & {mask}) // ({1} & {mask} or 1)", "shrui": "(({0} & {mask}) >> {1})"},
    **{"remui": "({0} & {mask}) % ({1} & {mask} or 1)"},
    **{"minui": "min({0} & {mask}, {1} & {mask})", "maxui": "max({0} & {mask}, {1} & {mask})"},
    **{"trunci": "{0}", "index_cast": "{0}", "index_castui": "({0} & {mask})"},
    **{"fptosi": "(int({0}) if abs({0}) < inf else 0)"},
}
_EXACT = {
    **{"andi": "{0} & {1}", "ori": "{0} | {1}", "xori": "{0} ^ {1}", "shrsi": "{0} >> {1}"},
    **{"minsi": "min({0}, {1})", "maxsi": "max({0}, {1})", "absi": "abs({0})"},
    **{"divsi": "divide({0}, {1})", "remsi": "{0} - divide({0}, {1}) * {1}"},
    **{"floordivsi": "{0} // ({1} or 1)", "ceildivsi": "-(-{0} // ({1} or 1))"},
    **{"extui": "{0} & {mask}", "select": "{1} if {0} else {2}"},
}
_ROUNDED = {
    **{"addf": "{0} + {1}", "subf": "{0} - {1}", "mulf": "{0} * {1}", "negf": "-{0}"},
    **{"divf": "np.divide({0}, {1})", "uitofp": "{0} & {mask}"},
    **{"minimumf": "np.minimum({0}, {1})", "maximumf": "np.maximum({0}, {1})"},
    **{"minnumf": "np.fmin({0}, {1})", "maxnumf": "np.fmax({0}, {1})"},
    **dict.fromkeys(("extf", "truncf", "sitofp"), "{0}"),
}
_INTEGER_TESTS = ("==", "!=", "<", "<=", ">", ">=", "<", "<=", ">", ">=")
# These fail on NaN. MLIR numbers the tests that pass on NaN from 15 down, as their opposites.
_FLOAT_TESTS = (
    *("False", "{0} == {1}", "{0} > {1}", "{0} >= {1}", "{0} < {1}", "{0} <= {1}"),
    *("{0} < {1} or {0} > {1}", "{0} == {0} and {1} == {1}"),
)
_OPPOSITES = {8: 6, 9: 5, 10: 4, 11: 3, 12: 2, 13: 1, 14: 7, 15: 0}
_MAP = re.compile(r"affine_map<\((.*?)\)(?:\[(.*?)\])? -> \((.*?)\)>")


def divide(a: int, b: int) -> int:
    """Rounds towards zero."""
    return (
        a // b
        if a >= 0 < b
        else 0
        if b == 0
        else abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)
    )


# What the expressions need in their scope
HELPERS = {"divide": divide, "inf": math.inf, "nan": math.nan, "np": np, **FLOATS}


def expression(op: Op, operands: list[str]) -> str | None:
    """None for an operation that is not known here."""
    dialect, _, name = op.name.rpartition(".")
    if dialect == "affine":
        return _affine(op, operands)
    if dialect != "arith":
        return None
    result = op.types[op.results[0]]
    if name == "constant":
        return _constant(op.attribute("value"), result)
    bits = _bits(op.types[op.operands[0]])
    mask = (1 << bits) - 1
    if name == "cmpi":
        test = int(op.attribute("predicate"))
        a, b = (f"({each} & {mask})" if test > 5 else each for each in operands)
        return f"{a} {_INTEGER_TESTS[test]} {b}"
    if name == "cmpf":
        test = int(op.attribute("predicate"))
        passes = _FLOAT_TESTS[_OPPOSITES.get(test, test)].format(*operands)
        return f"not ({passes})" if test in _OPPOSITES else f"bool({passes})"
    if name == "extsi" or (name == "index_cast" and bits <= _bits(result)):
        return f"-{operands[0]}" if bits == 1 else operands[0]
    if name in _WRAPPING:
        return _wrapped(_WRAPPING[name].format(*operands, mask=mask), _bits(result))
    if name in _ROUNDED:
        return f"float({result}({_ROUNDED[name].format(*operands, mask=mask)}))"
    return _EXACT[name].format(*operands, mask=mask) if name in _EXACT else None


def _wrapped(value: str, bits: int) -> str:
    """Integers are kept signed, but for those of one bit."""
    half = 1 << bits - 1
    if bits == 1:
        return f"{value} & 1"
    return f"w if {-half} <= (w := {value}) < {half} else (w + {half}) % {2 * half} - {half}"


def _constant(text: str, type_: str) -> str:
    if type_ not in FLOATS:
        return {"true": "1", "false": "0"}.get(text, "0" if "<" in text else text)
    dtype = DTYPES[type_]
    if text.startswith("0x"):  # a number that has no short decimal form is printed as its bits
        return repr(float(np.array(int(text, 16), f"u{dtype.itemsize}").view(dtype)))
    return repr(float(dtype.type(float(text))))


def _bits(type_: str) -> int:
    return int(type_[1:]) if re.fullmatch(r"i\d+", type_) else 64


def _affine(op: Op, operands: list[str]) -> str:
    found = _MAP.search(op.text)
    assert found, op.text
    names = dict(zip(re.findall(r"\w+", f"{found[1]} {found[2] or ''}"), operands, strict=True))
    # a ceildiv b is -(-a // b). Written as a * -1 // b * -1, it needs no parentheses.
    text = re.sub(r"ceildiv (\w+)", r"* -1 // \1 * -1", found[3])
    text = text.replace("floordiv", "//").replace("mod", "%")
    text = re.sub(r"\b[ds]\d+\b", lambda name: names[name[0]], text)
    return text if op.name == "affine.apply" else f"{op.name.removeprefix('affine.')}(({text},))"
