"""Checks an operation's types once, and generates a function that repeats only its arithmetic.

For given operand types and constants, Triton turns `a + b` or `tl.load(...)` into a fixed
sequence of builder calls. Deriving that sequence costs far more than running it.
"""

import functools
from collections.abc import Callable
from typing import Any

import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime.interpreter import TensorHandle, interpreter_builder

from ascend_attn.interpreter.codegen import FunctionWriter, Variable
from ascend_attn.interpreter.lowering import lower_call
from ascend_attn.interpreter.values import TypedTensor, get_class, to_typed

# Most `create_` methods are lambdas that forward to one of these.
_PRIMITIVES = frozenset(("binary_op", "unary_op", "cast_impl", "create_idiv"))
_STATE_QUERIES = ("create_get_program_id", "create_get_num_programs", "create_get_sub_vec_id")
# A wait switches to another unit, which must not happen during a recording.
_DEFERRED_CALLS = ("sync_block_set", "sync_block_wait")


class _Recorder:
    """A proxy of the builder that emits each call that depends on an operand or the program."""

    def __init__(self, broadcasts: bool) -> None:
        self.writer = FunctionWriter()
        self.has_deferred_call = False
        self._broadcasts = broadcasts
        self._ascend_builder = self
        # By id. Each entry holds its handle, so that no id is reused.
        self._variables: dict[int, tuple[Any, Variable]] = {}

    def __getattr__(self, name: str) -> Any:
        member = getattr(interpreter_builder, name)
        if self._broadcasts and name == "create_splat":
            return lambda block_type, operand: operand
        if self._broadcasts and name == "create_broadcast":
            return lambda operand, shape: operand
        if name == "create_annotation_mark":
            return member
        if not (name.startswith("create_") or name in _PRIMITIVES or name in _DEFERRED_CALLS):
            return member
        if member.__name__ == "<lambda>" and _PRIMITIVES.intersection(member.__code__.co_names):
            return functools.partial(member.__func__, self)
        return functools.partial(self._record_call, name)

    def add_operands(self, expression: str, argument: Any) -> Any:
        """Return `argument` with a new plain tensor for each TypedTensor, so `x * x` has two."""
        if type(argument) in (list, tuple):
            items = enumerate(argument)
            return type(argument)(self.add_operands(f"{expression}[{i}]", x) for i, x in items)
        if not isinstance(argument, TypedTensor):
            return argument
        tensor = argument.to_plain()
        variable = self.writer.read_operand(expression, argument)
        self._variables[id(tensor.handle)] = tensor.handle, variable
        return tensor

    def emit_result(self, result: Any) -> None:
        if self._is_variable(getattr(result, "handle", None)):
            self.writer.emit_return(self._to_variable(result.handle), get_class(result))
        else:
            self.writer.emit(f"return {self.writer.bind(to_typed(result))}")

    def _record_call(self, method: str, *args: Any) -> Any:
        is_deferred = method in _DEFERRED_CALLS
        if not (is_deferred or method in _STATE_QUERIES or self._is_variable(list(args))):
            return getattr(interpreter_builder, method)(*args)
        self.has_deferred_call |= is_deferred
        variables = self._to_variable(list(args))
        result = None if is_deferred else getattr(interpreter_builder, method)(*args)
        variable = lower_call(self.writer, method, result, variables)
        if result is not None:
            self._variables[id(result)] = result, variable
        return result

    def _is_variable(self, value: Any) -> bool:
        if type(value) is list:
            return any(map(self._is_variable, value))
        return id(value) in self._variables

    def _to_variable(self, value: Any) -> Any:
        if type(value) is list:
            return list(map(self._to_variable, value))
        if id(value) in self._variables:
            return self._variables[id(value)][1]
        return self.writer.read_constant(value) if type(value) is TensorHandle else value


def record_builtin(
    builtin: Callable[..., Any], broadcasts: bool, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, Callable[..., Any]]:
    """Run `builtin`. Return its result, and a function that repeats it on other operands.

    That function takes the values of `args` and `kwargs` by position. If `broadcasts` is True,
    the broadcasting of operands is left to NumPy.
    """
    recorder = _Recorder(broadcasts)
    arguments = (*args, *kwargs.values())
    parameters = [f"a{index}" for index in range(len(arguments))]
    operands = list(map(recorder.add_operands, parameters, arguments))
    keywords = dict(zip(kwargs, operands[len(args) :], strict=True))
    # Triton writes `if tensor` for "is not None", which must not depend on the tensor's value.
    stock_bool, tl.tensor.__bool__ = tl.tensor.__bool__, lambda tensor: True
    try:
        result = builtin(*operands[: len(args)], **keywords, _semantic=TritonSemantic(recorder))
    finally:
        tl.tensor.__bool__ = stock_bool
    recorder.emit_result(result)
    function = recorder.writer.compile_function(builtin.__name__, parameters)
    return function(*arguments) if recorder.has_deferred_call else to_typed(result), function
