"""Selects the generated function for a builtin's operand types and constants."""

from collections.abc import Callable
from typing import Any

import triton.language as tl
from triton.runtime.interpreter import interpreter_semantic

from ascend_attn.interpreter.keys import OpaqueArgumentError, get_key, key_functions
from ascend_attn.interpreter.replay import record_builtin
from ascend_attn.interpreter.values import to_typed

_ARITHMETIC = ["add", "sub", "mul", "truediv", "floordiv", "mod", "and", "or", "xor"]
_OPERATORS = {
    f"__{side}{name}__"
    for name in (*_ARITHMETIC, "lshift", "rshift", "lt", "le", "gt", "ge", "eq", "ne")
    for side in ("", "r")
}
# NumPy broadcasts the operands of these by itself.
_BROADCASTING = {
    *_OPERATORS,
    *("__neg__", "__invert__", "where", "minimum", "maximum", "clamp", "load", "store"),
}
REPLAYABLE = {
    *_BROADCASTING,
    *("to", "cast", "dot", "reduce", "arange", "full", "program_id", "num_programs"),
    *("__getitem__", "expand_dims", "broadcast_to", "reshape", "trans", "permute"),
    *("abs", "exp", "exp2", "log", "log2", "sqrt", "floor", "ceil"),
    *("extract_slice", "insert_slice", "compile_hint"),
    *("sub_vec_id", "sync_block_set", "sync_block_wait"),
}
_FUNCTION = object()  # the key of a trie node's function


def _normalize_argument(argument: Any) -> Any:
    """Make each tensor a TypedTensor. `constexpr + tensor` leaves one inside a constexpr."""
    if type(argument) in (list, tuple):
        return type(argument)(map(_normalize_argument, argument))
    if type(argument) is tl.constexpr and isinstance(argument.value, tl.tensor):
        argument = argument.value
    return to_typed(argument)


class _Dispatcher:
    """The generated functions of one builtin, in a trie with a level for each argument."""

    def __init__(self, name: str, builtin: Callable[..., Any]) -> None:
        self.root: dict[Any, Any] = {}
        self._builtin, self._broadcasts = builtin, name in _BROADCASTING

    def resolve_and_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The slow path: record the call, unless its normalized arguments have a function."""
        args = tuple(map(_normalize_argument, args))
        kwargs = {name: _normalize_argument(value) for name, value in kwargs.items()}
        arguments = (*args, *kwargs.values())
        try:
            keys = [*map(get_key, arguments), *([tuple(kwargs)] if kwargs else [])]
        except OpaqueArgumentError:
            keys = None
        if keys is None:
            return to_typed(self._builtin(*args, **kwargs, _semantic=interpreter_semantic))
        node = self.root
        for key in keys:
            node = node.setdefault(key, {})
        if _FUNCTION in node:
            return node[_FUNCTION](*arguments)
        result, node[_FUNCTION] = record_builtin(self._builtin, self._broadcasts, args, kwargs)
        return result


def wrap_builtin(name: str, builtin: Callable[..., Any]) -> Callable[..., Any]:
    """Return `builtin`, a function of triton.language, as the interpreter should call it."""
    dispatcher = _Dispatcher(name, builtin)
    root = dispatcher.root

    def call_stock(*args: Any, _semantic: Any = None, **kwargs: Any) -> Any:
        if _semantic is not None:
            return builtin(*args, **kwargs, _semantic=_semantic)
        return to_typed(builtin(*args, **kwargs, _semantic=interpreter_semantic))

    def call_function(*args: Any, _semantic: Any = None, **kwargs: Any) -> Any:
        if _semantic is not None:
            return builtin(*args, **kwargs, _semantic=_semantic)
        node: Any = root
        arguments = (*args, *kwargs.values()) if kwargs else args
        try:
            for argument in arguments:
                kind = type(argument)
                if kind is int:
                    node = node[argument]
                else:
                    node = node[kind] if kind in node else node[key_functions[kind](argument)]
            function = (node[tuple(kwargs)] if kwargs else node)[_FUNCTION]
        except LookupError:
            function = None
        return function(*arguments) if function else dispatcher.resolve_and_call(args, kwargs)

    def call_operator(left: Any, right: Any, _semantic: Any = None) -> Any:
        if _semantic is not None:
            return builtin(left, right, _semantic=_semantic)
        kind = type(right)
        try:
            node = root[type(left)]
            if kind is int:
                function = node[right][_FUNCTION]
            else:
                function = node[kind if kind in node else key_functions[kind](right)][_FUNCTION]
        except LookupError:
            function = None
        return function(left, right) if function else dispatcher.resolve_and_call((left, right), {})

    if name not in REPLAYABLE:
        return call_stock
    return call_operator if name in _OPERATORS or name == "__getitem__" else call_function
