"""Turns a function of a scheduled program into a Python generator.

The generator does the scalar arithmetic and control flow for real, and yields wherever it must
wait for another unit. What an instruction on tiles costs or computes is left to subclasses.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ascend_attn_bench.compiler.program import Op, Region, element_bytes, memref
from ascend_attn_bench.simulator import scalars, views
from ascend_attn_bench.simulator.instructions import Instruction, Sync, reach_of, synchronisation
from ascend_attn_bench.simulator.memory import NO_TENSOR, SPACE_BITS
from ascend_attn_bench.simulator.source import Source
from ascend_attn_bench.simulator.views import View, as_tuple

Routine = Callable[..., Iterator[None]]

_POSITIONS = {"get_block_idx": "block", "get_sub_block_idx": "sub_block"}


class Access(NamedTuple):
    """A scalar load into `target`, or a store of `stored`."""

    op: Op
    element: View
    target: str
    stored: str


class Translator:
    PARAMETERS = ""  # of the generator, after the launch's arguments and the unit's position

    def __init__(self, function: Op, module: Op) -> None:
        self.functions = {op.attribute("sym_name"): op for op in module.regions[0].ops}
        self.source = Source()
        self.literals: dict[str, str] = {}
        self.views: dict[str, View] = {}
        self._bind(function)
        self.source.statement("local = {}")
        self.region(function.regions[0], [])
        self.source.statement("yield")

    def routine(self, **scope: Any) -> Routine:
        scope = scalars.HELPERS | self.source.constants | scope
        header = f"def routine(arguments, block, sub_block, {self.PARAMETERS}):"
        exec(self.source.text(header), scope)
        return scope["routine"]

    def name(self, value: str) -> str:
        return self.literals.get(value) or "v_" + value[1:].replace("#", "_")

    # What subclasses add to

    def count(self, operations: int) -> None:
        """The scalar unit does this many operations."""

    def flush(self) -> None:
        """A straight run of instructions ends."""

    def on_tiles(self, instruction: Instruction) -> None:
        pass

    def synchronise(self, op: Op, sync: Sync) -> None:
        pass

    def call(self, op: Op, callee: Op) -> None:
        """One of A5's fused vector functions."""

    def other(self, op: Op) -> None:
        """Any operation that is none of the above, and no scalar work that is known here."""

    def access(self, access: Access) -> None:
        """Here, only to the stack."""
        if access.target:
            self.source.assign(access.target, f"local[{access.element.start}]")
        else:
            self.source.statement(f"local[{access.element.start}] = {access.stored}")

    def iterations(self, loop: Op, indices: str) -> str:
        return indices

    # Control flow

    def region(self, region: Region, results: list[str]) -> None:
        for op in region.ops:
            if op.name == "scf.for":
                self._for(op)
            elif op.name == "scf.while":
                self.while_loop(op)
            elif op.name == "scf.if":
                self._if(op)
            elif op.name == "scf.yield":
                self.copy(results, op.operands, op)
            elif op.name not in ("scf.condition", "func.return"):
                self.operation(op)
        self.flush()

    def copy(self, targets: list[str], values: list[str], op: Op) -> None:
        """All at once, since a loop may swap them. `op` has either side among its own values."""
        pairs: list[tuple[str, str]] = []
        for target, value in zip(targets, values, strict=True):
            if view := self.views.get(value):
                type_ = op.types.get(value) or op.types[target]
                held = self.views.setdefault(target, view.held_in(self.name(target), type_))
                parts = zip(held.parts, view.parts, strict=True)
                pairs += [(name, part) for name, part in parts if not name.isdigit()]
            else:
                pairs.append((self.name(target), self.name(value)))
        for name, part in pairs:
            self.source.assign(f"{name}_next", part)
        for name, _ in pairs:
            self.source.assign(name, f"{name}_next")

    def while_loop(self, op: Op) -> None:
        before, after = op.regions
        condition = before.ops[-1]
        test, *passed = condition.operands
        self.flush()
        self.copy(before.arguments, op.operands, op)
        with self.source.block("while True"):
            self.region(before, [])
            self.source.statement(f"if not {self.name(test)}: break")
            self.copy(after.arguments, passed, condition)
            self.region(after, before.arguments)
            if any(map(reach_of, op.walk())):
                self.source.statement("yield")  # it may be polling another unit
        self.copy(op.results, passed, condition)

    def _for(self, op: Op) -> None:
        index, *carried = op.regions[0].arguments
        self.flush()
        self.copy(carried, op.operands[3:], op)
        indices = self.iterations(op, f"range({', '.join(map(self.name, op.operands[:3]))})")
        with self.source.block(f"for {self.name(index)} in {indices}"):
            self.count(2)
            self.region(op.regions[0], carried)
        self.copy(op.results, carried, op)

    def _if(self, op: Op) -> None:
        self.flush()
        self.count(1)
        with self.source.block(f"if {self.name(op.operands[0])}"):
            self.region(op.regions[0], op.results)
        with self.source.block("else"):
            self.region(op.regions[1], op.results)

    # Straight-line code

    def operation(self, op: Op) -> None:
        dialect, _, name = op.name.rpartition(".")
        operands = [self.name(value) for value in op.operands]
        if op.name == "memref.load":
            element = self.views[op.operands[0]].element_at(operands[1:])
            self.access(Access(op, element, self.name(op.results[0]), ""))
        elif op.name == "memref.store":
            element = self.views[op.operands[1]].element_at(operands[2:])
            self.access(Access(op, element, "", operands[0]))
        elif op.results:
            self._value(op, name, operands)
        elif op.name == "func.call":
            self.call(op, self.functions[op.attribute("callee")])
        elif sync := synchronisation(op, operands):
            self.synchronise(op, sync)
        elif dialect == "hivm.hir" and op.memrefs() and "lock" not in name.split("_"):
            given = [self.views.get(value) or self.name(value) for value in op.operands]
            self.on_tiles(Instruction(op, name, given))
        else:
            self.other(op)

    def _value(self, op: Op, name: str, operands: list[str]) -> None:
        result = op.results[0]
        target, type_ = self.name(result), op.types[result]
        source = next((self.views[value] for value in op.operands if value in self.views), None)
        if name == "constant":
            self.literals[result] = str(scalars.expression(op, []))
        elif name in _POSITIONS:
            self.source.assign(target, _POSITIONS[name])
        elif name == "extract_strided_metadata" and source:
            self._place(result, source._replace(start=source.origin, sizes=(), strides=()))
            offset = f"({source.start} - ({source.origin})) // {element_bytes(source.element)}"
            parts = offset, *source.sizes, *source.strides
            for value, part in zip(op.results[1:], parts, strict=True):
                self.source.assign(self.name(value), part)
        elif name == "extract_aligned_pointer_as_index" and source:
            self.source.assign(target, source.in_bytes(source.origin))
        elif name == "dim" and source:
            self.source.assign(target, f"{as_tuple(source.sizes)}[{operands[1]}]")
        elif name == "pointer_cast":  # a buffer that the compiler placed
            self._place(result, views.whole(type_, operands[0], operands[1:]))
        elif name == "alloca":
            self._place(result, views.whole(type_, str(-len(self.views) << 20), operands))
        elif name == "select" and source:
            self.count(1)
            self._select(op, source.held_in(target, type_))
        elif source and memref(type_) and (view := views.derive(op, source, operands[1:])):
            self._place(result, view)
        elif expression := scalars.expression(op, operands):
            self.count(1)
            self.source.assign(target, expression)
        else:
            self.other(op)

    def _place(self, value: str, view: View) -> None:
        self.source.assign(self.name(value), view.start)
        self.views[value] = view._replace(start=self.name(value))

    def _select(self, op: Op, chosen: View) -> None:
        self.views[op.results[0]] = chosen
        test, one, other = op.operands
        parts = chosen.parts, self.views[one].parts, self.views[other].parts
        for name, a, b in zip(*parts, strict=True):
            if not name.isdigit():
                self.source.assign(name, f"{a} if {self.name(test)} else {b}")

    def _bind(self, function: Op) -> None:
        """The compiler's own parameters come first, then the launch's, then the grid."""
        own = function.text.count("hacc.arg_type =")
        types = function.regions[0].types
        self.source.statement(f"assert len(arguments) == {len(types) - own}")
        for position, value in enumerate(function.regions[0].arguments, -own):
            if memref(types[value]):
                view = views.whole(types[value], f"({position << SPACE_BITS})", [])
                self._place(value, view._replace(end="inf", tensor=max(position, NO_TENSOR)))
            else:
                argument = f"arguments[{position}]" if position >= 0 else "0"
                self.source.assign(self.name(value), argument)
