"""Tensors that keep their Triton type in their class, and only their data in the instance.

An operation can then be selected by `type(operand)`, and its result needs one allocation.
"""

import functools
from typing import Any, ClassVar

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle, interpreter_semantic

from ascend_attn.interpreter.memory import TensorPointer

_STANDARD_FIELDS = frozenset(("handle", "shape", "numel", "type", "dtype"))


class TypedTensor(tl.tensor):
    """An immutable tl.tensor. Triton's own code reads it through `handle`."""

    fields: ClassVar[dict[str, Any]]  # the attributes of an equal tl.tensor, except `handle`
    handle_dtype: ClassVar[Any]  # None for a pointer into a tensor argument
    storage: ClassVar[np.dtype]  # of `data`, or the range of `data` if that is an int
    holds_int: ClassVar[bool]

    data: Any  # a Python int or bool for an integer scalar, and otherwise an array
    source: TensorPointer  # only for a pointer, whose `data` are then element offsets into it

    __init__ = object.__init__

    @property
    def handle(self) -> Any:
        data = np.array([self.data], self.storage) if self.holds_int else self.data
        if self.handle_dtype is None:
            return TensorHandle(self.source.to_addresses(data), self.source)
        return TensorHandle(data, self.handle_dtype)

    def to_plain(self) -> Any:
        """Return an equal tl.tensor with a handle of its own."""
        tensor = object.__new__(tl.tensor)
        tensor.__dict__.update(self.fields, handle=self.handle)
        return tensor


class _IntegerScalar(TypedTensor):
    def __bool__(self) -> bool:
        return self.data != 0

    def __index__(self) -> int:
        return +self.data  # a bool becomes an int


class Shape(tl.tuple):
    """A tensor's shape. tl.tuple would wrap each index in a new constexpr."""

    def __getitem__(self, index: Any) -> Any:
        return self.values[index] if type(index) is int else super().__getitem__(index)


_classes: dict[tuple[Any, ...], type[TypedTensor]] = {}


def get_class(tensor: Any) -> type[TypedTensor]:
    """Return the subclass of TypedTensor for a plain tensor that has a TensorHandle."""
    handle, fields = tensor.handle, vars(tensor)
    is_pointer = type(handle.dtype) is TensorPointer
    key: tuple[Any, ...] = (tensor.type.name, is_pointer, handle.dtype.name, handle.data.dtype)
    if len(fields) > len(_STANDARD_FIELDS):  # Triton-Ascend marks booleans that it holds as int8
        key += tuple(item for item in fields.items() if item[0] not in _STANDARD_FIELDS)
    if key not in _classes:
        fields = {name: value for name, value in fields.items() if name != "handle"}
        fields["shape"] = Shape(tensor.shape)
        is_scalar = not tensor.type.is_block()
        is_integer = is_scalar and holds_integers(handle)
        attributes = {
            "fields": fields,
            "handle_dtype": None if is_pointer else handle.dtype,
            "storage": np.dtype(np.int64) if is_pointer else handle.data.dtype,
            "holds_int": is_integer or (is_scalar and is_pointer),
        }
        base = _IntegerScalar if is_integer else TypedTensor
        _classes[key] = type(f"tensor[{tensor.type.name}]", (base,), fields | attributes)
    return _classes[key]


def holds_integers(handle: Any) -> bool:
    return handle.data.dtype.kind in "iub" and handle.dtype.scalar.is_int()


def to_typed(value: Any) -> Any:
    """Convert a plain tensor to a TypedTensor. Block pointers and other values are unchanged."""
    if type(value) is not tl.tensor or type(value.handle) is not TensorHandle:
        return value
    tensor, data = get_class(value)(), np.atleast_1d(value.handle.data)
    if tensor.handle_dtype is None:
        tensor.source = value.handle.dtype
        data = tensor.source.to_offsets(data)
    tensor.data = data.item() if tensor.holds_int else data
    return tensor


@functools.cache
def get_integer_class(bit_count: int) -> type[TypedTensor]:
    """Return the class of signed scalars of `bit_count` bits."""
    dtype = tl.dtype(f"int{bit_count}")
    return get_class(tl.tensor(TensorHandle(np.zeros(1, dtype.name), dtype), dtype))


@functools.lru_cache(maxsize=4096, typed=True)
def _convert_number(value: float) -> Any:
    return to_typed(interpreter_semantic.to_tensor(value))


# Types that an assignment leaves unchanged. Rewritten kernels test this before they call.
unconverted_types: set[type] = set()


def convert_assigned(value: Any) -> Any:
    """Return what `x = value` binds in a kernel, where a number becomes a tensor."""
    if type(value) is tl.constexpr and isinstance(value.value, int | float | tl.tensor):
        value = value.value
    if isinstance(value, int | float):
        return _convert_number(value)
    if not isinstance(value, tl.constexpr) and type(value) is not tl.tensor:
        unconverted_types.add(type(value))
    return to_typed(interpreter_semantic.to_tensor(value, False))
