"""Builds the Python function that repeats a recorded sequence of builder calls."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from triton.runtime.interpreter import TensorHandle

from ascend_attn.interpreter.memory import TensorPointer
from ascend_attn.interpreter.values import TypedTensor, holds_integers


@dataclass
class Variable:
    """A value in a generated function, in one of the representations of TypedTensor."""

    name: str  # an identifier or a literal
    storage: np.dtype
    dtype: Any  # the handle's Triton type, or None if `source` is set
    holds_int: bool = False
    source: str | None = None  # the expression for a pointer's TensorPointer
    constant: np.ndarray | None = None


class FunctionWriter:
    """Collects the statements of one function, and the constants that they name."""

    def __init__(self) -> None:
        self._statements: list[str] = []
        self._globals: dict[str, Any] = {"TensorHandle": TensorHandle, "array": np.array}

    def bind(self, constant: Any) -> str:
        """Return a global name for `constant`."""
        name = f"c{len(self._globals)}"
        self._globals[name] = constant
        return name

    def emit(self, statement: str) -> None:
        self._statements.append(statement)

    def assign(self, expression: str) -> str:
        """Return the name of a new local that holds `expression`."""
        name = f"v{len(self._statements)}"
        self.emit(f"{name} = {expression}")
        return name

    def read_operand(self, expression: str, operand: TypedTensor) -> Variable:
        source = f"{expression}.source" if operand.handle_dtype is None else None
        name = self.assign(f"{expression}.data")
        return Variable(name, operand.storage, operand.handle_dtype, operand.holds_int, source)

    def read_constant(self, handle: Any) -> Variable:
        data = handle.data
        holds_int = data.shape == (1,) and holds_integers(handle)
        name = f"({data.item()})" if holds_int else self.bind(data)
        return Variable(name, data.dtype, handle.dtype, holds_int, constant=data)

    def read_handle(self, expression: str, example: Any) -> Variable:
        """Unpack `expression`, which gives a TensorHandle of the same types as `example`."""
        if type(example.dtype) is not TensorPointer:
            return Variable(self.assign(f"{expression}.data"), example.data.dtype, example.dtype)
        handle = self.assign(expression)
        offsets = self.assign(f"{handle}.dtype.to_offsets({handle}.data)")
        return Variable(offsets, np.dtype(np.int64), None, source=f"{handle}.dtype")

    def format_array(self, variable: Variable) -> str:
        if variable.constant is not None:
            return self.bind(variable.constant)
        if variable.holds_int:
            return f"array(({variable.name},), {self.bind(variable.storage)})"
        return variable.name

    def format_argument(self, argument: Any) -> str:
        """Return the expression that passes `argument` to a method of the builder."""
        if type(argument) is list:
            return f"[{', '.join(map(self.format_argument, argument))}]"
        if type(argument) is not Variable:
            return self.bind(argument)
        data = self.format_array(argument)
        if argument.source:
            return f"TensorHandle({argument.source}.to_addresses({data}), {argument.source})"
        return f"TensorHandle({data}, {self.bind(argument.dtype)})"

    def emit_return(self, variable: Variable, result_class: type[TypedTensor]) -> None:
        if not result_class.holds_int:
            data = self.format_array(variable)
        else:
            data = variable.name if variable.holds_int else f"{variable.name}.item()"
        if result_class.holds_int and result_class.storage.kind == "b":
            true, false = result_class(), result_class()
            true.data, false.data = True, False
            self.emit(f"return {self.bind(true)} if {data} else {self.bind(false)}")
            return
        result = self.assign(f"{self.bind(result_class)}()")
        self.emit(f"{result}.data = {data}")
        if variable.source:
            self.emit(f"{result}.source = {variable.source}")
        self.emit(f"return {result}")

    def compile_function(self, name: str, parameters: list[str]) -> Callable[..., Any]:
        source = "\n    ".join([f"def {name}({', '.join(parameters)}):", *self._statements])
        exec(compile(source, f"<replay of {name}>", "exec"), self._globals)
        return self._globals[name]
