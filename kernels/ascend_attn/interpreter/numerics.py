"""Arithmetic for Triton's interpreter, which holds bfloat16 and float8 as unsigned integers."""

from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle, _get_np_dtype


def _float8_values() -> np.ndarray:
    """The value of each of the 256 float8_e4m3fn codes."""
    exponent, mantissa = np.divmod(np.arange(128), 8)
    values = np.where(exponent > 0, 8 + mantissa, 2 * mantissa) * 2.0 ** (exponent - 10)
    values[-1] = np.nan
    return np.concatenate([values, -values]).astype(np.float32)


_FLOAT8 = _float8_values()
# Halfway points between neighbouring codes. Whatever lies beyond the last becomes NaN.
_FLOAT8_TIES = np.append((_FLOAT8[:126] + _FLOAT8[1:127]) / 2, np.float32(464))


def _to_float8(values: np.ndarray) -> np.ndarray:
    size = np.abs(values)
    down, up = np.searchsorted(_FLOAT8_TIES, size), np.searchsorted(_FLOAT8_TIES, size, "right")
    return (np.where(down % 2 == 0, down, up) + 128 * np.signbit(values)).astype(np.uint8)


def _to_bfloat16(values: np.ndarray) -> np.ndarray:
    bits = values.astype(np.float32, copy=False).view(np.uint32)
    rounded = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype(np.uint16)
    rounded[np.isnan(values)] = 0x7FC0
    return rounded


DECODERS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "bf16": lambda bits: np.left_shift(bits, 16, dtype=np.uint32).view(np.float32),
    "fp8e4nv": _FLOAT8.take,
}
ENCODERS = {"bf16": _to_bfloat16, "fp8e4nv": _to_float8}
_NUMPY_TYPES: dict[str, np.dtype] = {}


def numpy_type(dtype: Any) -> np.dtype:
    """The NumPy type in which the interpreter holds a Triton type."""
    if dtype.name not in _NUMPY_TYPES:
        _NUMPY_TYPES[dtype.name] = _get_np_dtype(dtype)
    return _NUMPY_TYPES[dtype.name]


def decode(handle: Any) -> np.ndarray:
    """A block's values, in a type that NumPy can compute with."""
    decoder = DECODERS.get(handle.dtype.name)
    return decoder(handle.data) if decoder else handle.data


def encode(values: np.ndarray, dtype: Any) -> Any:
    """A block of `dtype`. Floats round to nearest, ties to even."""
    encoder = ENCODERS.get(dtype.name)
    data = encoder(values) if encoder else values.astype(numpy_type(dtype), copy=False)
    return TensorHandle(data, dtype)


class Numerics:
    """Overrides for the interpreter's builder."""

    def get_bf16(self, value: float) -> Any:
        return encode(np.array([value], np.float32), tl.bfloat16)

    def get_fp8e4nv(self, value: float) -> Any:
        return encode(np.array([value], np.float32), tl.float8e4nv)

    def get_all_ones_value(self, dtype: Any) -> Any:
        """The operand of `~`. Triton-Ascend's raises OverflowError for an unsigned `dtype`."""
        return encode(np.array([-1]), dtype.scalar)

    def cast_impl(self, source: Any, dtype: Any) -> Any:
        return encode(decode(source), dtype.scalar)

    def create_fp_to_fp(self, source: Any, dtype: Any, rounding: Any) -> Any:
        float8 = tl.float8e4nv in (source.dtype, dtype.scalar)
        if float8 and (rounding is None or rounding.name == "RTNE"):
            return self.cast_impl(source, dtype)
        return InterpreterBuilder.create_fp_to_fp(self, source, dtype, rounding)

    def unary_op(self, operand: Any, op: Callable[..., np.ndarray]) -> Any:
        return encode(op(decode(operand)), operand.dtype)

    def binary_op(self, left: Any, right: Any, op: Callable[..., np.ndarray]) -> Any:
        if left.dtype.name in DECODERS:
            values = op(decode(left), decode(right))
        elif (values := op(left.data, right.data)).dtype is left.data.dtype:
            return TensorHandle(values, left.dtype)
        return TensorHandle(values, tl.int1) if values.dtype == bool else encode(values, left.dtype)

    def create_expand_dims(self, operand: Any, axis: int) -> Any:
        return TensorHandle(operand.data[(slice(None),) * axis + (None,)], operand.dtype)

    def create_select(self, condition: Any, left: Any, right: Any) -> Any:
        return TensorHandle(np.where(condition.data, left.data, right.data), right.dtype)

    def create_clampf(self, operand: Any, low: Any, high: Any, propagate_nan: Any) -> Any:
        return encode(np.clip(decode(operand), decode(low), decode(high)), operand.dtype)

    def create_idiv(self, left: Any, right: Any) -> Any:
        """Division towards zero, as on every device."""
        return TensorHandle((left.data - np.fmod(left.data, right.data)) // right.data, left.dtype)

    def create_dot(self, left: Any, right: Any, total: Any, *precision: Any) -> Any:
        """One product per row, since BLAS sums in an order that depends on a row's place."""
        wide = np.promote_types(total.data.dtype, np.float32 if left.dtype.is_floating() else "i4")
        rows = np.ascontiguousarray(decode(left), wide)[..., None, :]
        columns = np.ascontiguousarray(decode(right), wide)[..., None, :, :]
        return encode(np.matmul(rows, columns)[..., 0, :] + total.data, total.dtype)

    def create_reduction(self, operand: Any, op: np.ufunc, axis: int | None, keep: bool) -> Any:
        values = decode(operand)
        if values.dtype == np.float16:
            values = values.astype(np.float32)
        return encode(np.atleast_1d(op.reduce(values, axis, keepdims=keep)), operand.dtype)
