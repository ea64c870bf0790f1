"""Translates one call of the builder into Python or NumPy statements that need no handles.

Each rule gets the recorded result and the call's arguments, with a Variable for each handle.
A rule that returns None leaves the call to the builder, which defines the semantics.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from triton.runtime.interpreter import TensorHandle, interpreter_builder

from ascend_attn.interpreter import integers
from ascend_attn.interpreter.codegen import FunctionWriter, Variable
from ascend_attn.interpreter.numerics import DECODERS, ENCODERS
from ascend_attn.interpreter.values import holds_integers

_INT64 = np.dtype(np.int64)


def lower_call(writer: FunctionWriter, method: str, result: Any, args: list[Any]) -> Any:
    """Emit `builder.method(*args)`. Return its Variable, if `result` is a handle."""
    rule = _RULES.get(method)
    if rule and (variable := rule(writer, result, *args)):
        return variable
    arguments = ", ".join(map(writer.format_argument, args))
    call = f"{writer.bind(getattr(interpreter_builder, method))}({arguments})"
    if type(result) is TensorHandle:
        return writer.read_handle(call, result)
    writer.emit(call)
    return None


def _describe_result(name: str, result: Any, holds_int: bool = False) -> Variable:
    return Variable(name, result.data.dtype, result.dtype, holds_int)


def _is_native(*operands: Variable) -> bool:
    """Return True if all operands have one type, and NumPy computes with it directly."""
    return all(
        not x.source and x.dtype.name not in DECODERS and x.storage == operands[0].storage
        for x in operands
    )


def _format_broadcast(writer: FunctionWriter, operand: Variable) -> str:
    """Format an operand whose counterpart is an array. NumPy is fastest with 0-d scalars."""
    if operand.constant is not None and operand.constant.shape == (1,):
        return writer.bind(operand.constant.reshape(()))
    return operand.name


def _lower_scalar_binary(
    writer: FunctionWriter, result: Any, left: Variable, right: Variable, operation: str
) -> Variable | None:
    if not (left.holds_int and right.holds_int and _is_native(left, right)):
        return None
    name = integers.emit_binary(writer, operation, left.name, right.name, left.storage)
    return _describe_result(name, result, True) if name else None


def _lower_binary(
    writer: FunctionWriter, result: Any, left: Variable, right: Variable, ufunc: np.ufunc
) -> Variable | None:
    if left.holds_int and right.holds_int:
        return _lower_scalar_binary(writer, result, left, right, ufunc.__name__)
    if not _is_native(left, right):
        return None
    if ufunc.resolve_dtypes((left.storage, right.storage, None))[-1] != result.data.dtype:
        return None
    first = left.name if right.holds_int else _format_broadcast(writer, left)
    second = right.name if left.holds_int else _format_broadcast(writer, right)
    expression = f"{writer.bind(ufunc)}({first}, {second})"
    return _describe_result(writer.assign(expression), result)


def _lower_division(
    writer: FunctionWriter, result: Any, left: Variable, right: Variable
) -> Variable | None:
    return _lower_scalar_binary(writer, result, left, right, "truncating_divide")


def _lower_arithmetic_shift(
    writer: FunctionWriter, result: Any, left: Variable, right: Variable
) -> Variable | None:
    is_signed = left.storage.kind == "i"
    return _lower_binary(writer, result, left, right, np.right_shift) if is_signed else None


def _lower_unary(
    writer: FunctionWriter, result: Any, operand: Variable, function: Any
) -> Variable | None:
    if not _is_native(operand) or operand.storage.kind != "f":
        return None
    return _describe_result(writer.assign(f"{writer.bind(function)}({operand.name})"), result)


def _lower_cast(writer: FunctionWriter, result: Any, operand: Variable, _: Any) -> Variable | None:
    if operand.source:
        return None
    if operand.holds_int and holds_integers(result):
        name = integers.emit_cast(writer, operand.name, operand.storage, result.data.dtype)
        return _describe_result(name, result, True)
    values = writer.format_array(operand)
    if decoder := DECODERS.get(operand.dtype.name):
        values = f"{writer.bind(decoder)}({values})"
    if encoder := ENCODERS.get(result.dtype.name):
        values = f"{writer.bind(encoder)}({values})"
    else:
        values = f"{values}.astype({writer.bind(result.data.dtype)}, copy=False)"
    return _describe_result(writer.assign(values), result)


def _lower_select(writer: FunctionWriter, result: Any, *operands: Variable) -> Variable | None:
    condition, left, right = operands
    if left.source or right.source or left.storage != right.storage:
        return None
    if all(operand.holds_int for operand in operands):
        name = writer.assign(f"{left.name} if {condition.name} else {right.name}")
        return _describe_result(name, result, True)
    arrays = ", ".join(map(writer.format_array, operands))
    return _describe_result(writer.assign(f"{writer.bind(np.where)}({arrays})"), result)


def _lower_expand_dims(writer: FunctionWriter, _: Any, operand: Variable, axis: int) -> Variable:
    index = writer.bind((slice(None),) * axis + (None,))
    name = writer.assign(f"{writer.format_array(operand)}[{index}]")
    return replace(operand, name=name, holds_int=False, constant=None)


def _lower_reshape(writer: FunctionWriter, result: Any, operand: Variable, *_: Any) -> Variable:
    name = writer.assign(f"{writer.format_array(operand)}.reshape({result.data.shape})")
    return replace(operand, name=name, holds_int=False, constant=None)


def _lower_splat(writer: FunctionWriter, result: Any, _: Any, operand: Variable) -> Variable:
    name = writer.assign(
        f"{writer.bind(np.empty)}({result.data.shape}, {writer.bind(operand.storage)})"
    )
    writer.emit(f"{name}[...] = {operand.name}")
    return replace(operand, name=name, holds_int=False, constant=None)


def _format_slices(writer: FunctionWriter, *bounds: Any) -> str:
    """Format the subscript for a list each of offsets, sizes and strides."""
    slices = []
    for offset, size, stride in zip(*bounds, strict=True):
        if type(offset) is not Variable:
            start = str(int(offset))
        else:
            start = offset.name if offset.holds_int else writer.assign(f"{offset.name}.item()")
        slices.append(f"{start}:{start} + {int(size * stride)}:{int(stride)}")
    return ", ".join(slices)


def _lower_extract_slice(
    writer: FunctionWriter, _: Any, operand: Variable, *bounds: Any
) -> Variable:
    name = writer.assign(f"{writer.format_array(operand)}[{_format_slices(writer, *bounds)}]")
    return replace(operand, name=name, holds_int=False, constant=None)


def _lower_insert_slice(
    writer: FunctionWriter, result: Any, operand: Variable, update: Variable, *bounds: Any
) -> Variable | None:
    if operand.source:
        return None
    name = writer.assign(f"{writer.format_array(operand)}.copy()")
    writer.emit(f"{name}[{_format_slices(writer, *bounds)}] = {writer.format_array(update)}")
    return _describe_result(name, result)


def _lower_program_id(writer: FunctionWriter, result: Any, axis: int) -> Variable:
    name = writer.assign(f"{writer.bind(interpreter_builder)}.grid_idx[{axis}]")
    return _describe_result(name, result, True)


def _lower_pointer_add(
    writer: FunctionWriter, _: Any, pointer: Variable, offset: Variable
) -> Variable | None:
    if not pointer.source:
        return None
    if not offset.holds_int:
        step = f"{offset.name}.astype({writer.bind(_INT64)}, copy=False)"
    elif np.can_cast(offset.storage, _INT64):
        step = offset.name
    else:
        step = integers.emit_cast(writer, offset.name, offset.storage, _INT64)
    name = writer.assign(f"{step} + {pointer.name}")
    holds_int = pointer.holds_int and offset.holds_int
    if holds_int:
        integers.emit_wraparound(writer, name, _INT64)
    return replace(pointer, name=name, holds_int=holds_int)


def _lower_load(writer: FunctionWriter, result: Any, pointer: Variable, *_: Any) -> Variable | None:
    if pointer.source and pointer.holds_int and holds_integers(result):
        name = writer.assign(f"{pointer.source}.load_integer({pointer.name})")
        return _describe_result(name, result, True)
    return _lower_masked_load(writer, result, pointer, None, None)


def _lower_masked_load(
    writer: FunctionWriter, result: Any, pointer: Variable, *operands: Any
) -> Variable | None:
    if not pointer.source:
        return None
    arrays = [writer.format_array(x) if x else "None" for x in (pointer, *operands[:2])]
    return _describe_result(writer.assign(f"{pointer.source}.load({', '.join(arrays)})"), result)


def _lower_store(
    writer: FunctionWriter, result: Any, pointer: Variable, values: Variable, *_: Any
) -> Variable | None:
    return _lower_masked_store(writer, result, pointer, values, None)


def _lower_masked_store(
    writer: FunctionWriter, _: Any, pointer: Variable, values: Variable, *operands: Any
) -> Variable | None:
    if not pointer.source:
        return None
    arrays = [writer.format_array(x) if x else "None" for x in (pointer, values, operands[0])]
    writer.emit(f"{pointer.source}.store({', '.join(arrays)})")
    return values


_RULES: dict[str, Callable[..., Variable | None]] = {
    "binary_op": _lower_binary,
    "unary_op": _lower_unary,
    "cast_impl": _lower_cast,
    "create_idiv": _lower_division,
    "create_ashr": _lower_arithmetic_shift,
    "create_select": _lower_select,
    "create_expand_dims": _lower_expand_dims,
    "create_reshape": _lower_reshape,
    "create_splat": _lower_splat,
    "create_extract_slice": _lower_extract_slice,
    "create_insert_slice": _lower_insert_slice,
    "create_get_program_id": _lower_program_id,
    "create_addptr": _lower_pointer_add,
    "create_load": _lower_load,
    "create_masked_load": _lower_masked_load,
    "create_store": _lower_store,
    "create_masked_store": _lower_masked_store,
}
