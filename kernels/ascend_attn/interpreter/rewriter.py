"""Rewrites a kernel's syntax tree, so that assignments, loops and scopes act as when compiled."""

import ast
from collections.abc import Iterator
from typing import Any

from triton.runtime.interpreter import ASTTransformer

from ascend_attn.interpreter.values import convert_assigned, get_integer_class, unconverted_types

_ASSIGNED_VALUE = (
    "_assigned if _kernel_type(_assigned := VALUE) in _kernel_unconverted_types "
    "else _kernel_convert(_assigned)"
)


def iterate_range(*bounds: Any, step: Any = None, **hints: Any) -> Iterator[Any]:
    """A loop whose counter is a tensor, and so overflows as it does once compiled."""
    bounds += () if step is None else (step,)
    bit_count = 32
    for bound in bounds:
        if hasattr(bound, "dtype") and bound.dtype.name == "int64":
            bit_count = 64
    counter_class, limit = get_integer_class(bit_count), 1 << bit_count - 1
    for index in range(*bounds):
        if not -limit <= index < limit:
            raise OverflowError(f"loop index {index} is out of bounds for int{bit_count}")
        counter = counter_class()
        counter.data = index
        yield counter


# The names that rewritten code uses. A global of the kernel's module would shadow one.
KERNEL_GLOBALS = {
    "_kernel_type": type,
    "_kernel_unconverted_types": unconverted_types,
    "_kernel_convert": convert_assigned,
    "_kernel_range": iterate_range,
}


class Rewriter(ASTTransformer):
    def visit_Assign(self, assignment: ast.Assign) -> ast.AST:
        """Convert a number to a tensor as Triton does, but make no call for other values."""
        if len(assignment.targets) > 1:
            raise ValueError("Multiple assignments are not supported")
        conversion: Any = ast.parse(_ASSIGNED_VALUE, mode="eval").body
        for node in ast.walk(conversion):
            ast.copy_location(node, assignment)
        conversion.test.left.args[0].value = assignment.value
        assignment.value = conversion
        return assignment

    def visit_For(self, loop: ast.For) -> ast.AST:
        if isinstance(loop.iter, ast.Call) and ast.unparse(loop.iter.func) == "range":
            loop.iter.func = ast.Name("_kernel_range", ast.Load())
        return self.generic_visit(loop)

    def visit_With(self, block: ast.With) -> ast.AST:
        """A scope becomes a function, which the builder runs once for each of its units."""
        self.generic_visit(block)
        call = block.items[0].context_expr
        if not (isinstance(call, ast.Call) and ast.unparse(call.func).endswith("scope")):
            return block
        function: Any = ast.parse("@interpreter_builder.scope()\ndef body(): pass").body[0]
        function.decorator_list[0].args = call.args
        function.decorator_list[0].keywords = call.keywords
        function.body = block.body
        return function
