"""Hashable keys for the arguments of builtins. Equal keys share a generated function."""

import enum
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import triton.language as tl

from ascend_attn.interpreter.values import Shape, TypedTensor

_COLUMN_INDEX, _ROW_INDEX = (slice(None), None), (None, slice(None))


class OpaqueArgumentError(LookupError):
    """An argument holds run-time values that a generated function cannot read."""


def get_key(argument: Any) -> Any:
    """Return a tensor's class, or a key that distinguishes constants such as 1, 1.0 and True."""
    return key_functions[type(argument)](argument)


def _get_sequence_key(items: Any) -> Any:
    key: list[Any] = [type(items)]
    for item in items:
        key.append(item if type(item) is int else key_functions[type(item)](item))
    return tuple(key)


def _get_tuple_key(items: tuple[Any, ...]) -> Any:
    if len(items) == 2 and slice in (type(items[0]), type(items[1])):
        if items == _COLUMN_INDEX:
            return "[:, None]"
        if items == _ROW_INDEX:
            return "[None, :]"
    return _get_sequence_key(items)


def _get_constexpr_key(constant: Any) -> Any:
    value = constant.value
    if type(value) is int:
        return tl.constexpr, value
    _reject_tensors([value])
    return tl.constexpr, get_key(value)


def _get_triton_tuple_key(items: Any) -> Any:
    _reject_tensors(items.values)
    return _get_sequence_key(items)


def _reject_tensors(items: Any) -> None:
    for item in items:
        if isinstance(item, tl.tensor):
            raise OpaqueArgumentError
        if type(item) in (list, tuple):
            _reject_tensors(item)


def _reject_argument(argument: Any) -> Any:
    raise OpaqueArgumentError


def _get_value_key(argument: Any) -> Any:
    return type(argument), argument


def _get_repr_key(argument: Any) -> Any:
    return type(argument), repr(argument)


class _KeyFunctions(dict[type, Callable[[Any], Any]]):
    def __missing__(self, kind: type) -> Callable[[Any], Any]:
        function: Callable[[Any], Any] = _get_repr_key
        if issubclass(kind, TypedTensor):
            function = type
        elif issubclass(kind, tl.core.base_value):  # plain tensors, block pointers, descriptors
            function = _reject_argument
        elif issubclass(kind, enum.Enum):
            function = attrgetter("__class__", "_name_")
        elif hasattr(kind, "__members__"):  # an enum of pybind11
            function = _get_value_key
        return self.setdefault(kind, function)


key_functions = _KeyFunctions(
    {
        int: int,
        str: _get_value_key,
        bool: _get_value_key,
        type(None): type,
        list: _get_sequence_key,
        tuple: _get_tuple_key,
        tl.dtype: attrgetter("name"),
        tl.constexpr: _get_constexpr_key,
        tl.tuple: _get_triton_tuple_key,
        Shape: _get_sequence_key,
    }
)
