"""Translates a function so that its instructions are done, on a `Unit` that is named `x`."""

import functools
from collections.abc import Sequence
from typing import Any

from ascend_attn_bench.compiler.program import Op
from ascend_attn_bench.simulator import cube, registers, tiles
from ascend_attn_bench.simulator.faults import UnknownInstruction
from ascend_attn_bench.simulator.instructions import Instruction, Operand, Product, Sync, V
from ascend_attn_bench.simulator.memory import Tile
from ascend_attn_bench.simulator.scalars import DTYPES
from ascend_attn_bench.simulator.translator import Access, Routine, Translator
from ascend_attn_bench.simulator.views import View, as_tuple

# They put the unit in the state that the other instructions take for granted.
_SETTINGS = ("hivm.hir.set_ffts_base_addr", "hivm.hir.set_mask_norm")
_SATURATION_BITS = ("48", "60")  # of the control register: each cast says whether it saturates


class Computing(Translator):
    PARAMETERS = "x"

    def routine(self, **scope: Any) -> Routine:
        return super().routine(Tile=Tile, partial=functools.partial, **scope)

    def on_tiles(self, instruction: Instruction) -> None:
        op, constant = instruction.op, self.source.constant
        if unknown := {tile.element for tile in instruction.tiles} - DTYPES.keys():
            raise UnknownInstruction(op, unknown.pop())
        meaning = (cube if instruction.name in cube.INSTRUCTIONS else tiles).meaning_of(instruction)
        groups = Product.of(instruction) if instruction.name == "mmadL1" else instruction.groups()
        self.source.statement(f"x.issue({constant(op)}, {instruction.pipe})")
        self.source.statement(f"{constant(meaning)}(x, {', '.join(map(_at_run_time, groups))})")

    def synchronise(self, op: Op, sync: Sync) -> None:
        arguments = (
            self.source.constant(op),
            *sync.arguments,
            *[repr(sync.reach)] * bool(sync.reach),
        )
        prefix = "yield from " if sync.method == "receive" else ""
        self.source.statement(f"{prefix}x.flags.{sync.method}({', '.join(map(str, arguments))})")

    def access(self, access: Access) -> None:
        op, element = self.source.constant(access.op), _at_run_time(access.element)
        if not access.element.space:
            super().access(access)
        elif access.target:  # a statement, so that it is checked even if its value is not used
            self.source.statement(f"{access.target} = x.load({op}, {element})")
        else:
            self.source.statement(f"x.store({op}, {element}, {access.stored})")

    def other(self, op: Op) -> None:
        saturation = op.name == "hivm.hir.set_ctrl" and op.attribute("idx") in _SATURATION_BITS
        if not saturation and op.name not in _SETTINGS:
            raise UnknownInstruction(op)

    def call(self, op: Op, callee: Op) -> None:
        body = callee.regions[0]
        for parameter, value in zip(body.arguments, op.operands, strict=True):
            self.source.assign(self.name(parameter), self.name(value))
            if value in self.views:
                self.views[parameter] = self.views[value]
        self.source.statement(f"x.issue({self.source.constant(op)}, {V})")
        self.region(body, [])
        self.source.statement("x.end_function()")

    def operation(self, op: Op) -> None:
        if not registers.on_registers(op):
            super().operation(op)
        elif op.operands and op.operands[0] in self.views:
            self._move_register(op, self.views[op.operands[0]])
        elif op.name == "ave.hir.pge":
            self.literals[op.results[0]] = self.source.constant(registers.meaning_of(op)())
        elif op.results:
            operands = ", ".join(map(self.name, op.operands))
            self._results(op, f"{self.source.constant(registers.meaning_of(op))}({operands})")
        else:
            raise UnknownInstruction(op)

    def _move_register(self, op: Op, view: View) -> None:
        _, *operands = map(self.name, op.operands)
        indices, rest = operands[: len(view.sizes)], operands[len(view.sizes) :]
        # The lowering steps through the indices of a mask by bytes.
        start = view._replace(start=view.in_bytes(view.start)).address(indices)
        end = view.in_bytes(view.end + " + 7" * (view.element == "i1"))
        arguments = ", ".join(
            [f"partial(x.lanes, {start}, {view.in_bytes(view.origin)}, {end})", *rest]
        )
        if op.name in ("ave.hir.vload", "ave.hir.vgather"):
            self._results(op, f"{self.source.constant(registers.load_of(op))}({arguments})")
        elif op.name in ("ave.hir.masked_store", "ave.hir.store_with_stride"):
            store = self.source.constant(registers.store_of(op, DTYPES[view.element]))
            self.source.statement(f"{store}({arguments})")
        else:
            raise UnknownInstruction(op)

    def _results(self, op: Op, expression: str) -> None:
        first, *others = names = [self.name(value) for value in op.results]
        self.source.assign(f"{first}_all" if others else first, expression)
        for number, name in enumerate(names if others else ()):
            self.source.assign(name, f"{first}_all[{number}]")


def _at_run_time(operand: Operand | Sequence[Operand]) -> str:
    if isinstance(operand, View):
        start, origin, end, sizes, strides, element, space, _ = operand
        layout = f"{as_tuple(sizes)}, {as_tuple(strides)}"
        return f"Tile({space!r}, {element!r}, {start}, {origin}, {end}, {layout})"
    return operand if isinstance(operand, str) else as_tuple([*map(_at_run_time, operand)])
