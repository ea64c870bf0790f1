"""What the DMAs and the vector instructions of A2 and A3 do to their tiles.

Each meaning is a function of the unit and the instruction's groups of operands.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ascend_attn_bench.simulator import arithmetic
from ascend_attn_bench.simulator.faults import UnknownInstruction
from ascend_attn_bench.simulator.instructions import Instruction
from ascend_attn_bench.simulator.memory import BLOCK, Tile
from ascend_attn_bench.simulator.scalars import DTYPES
from ascend_attn_bench.simulator.unit import Unit

Meaning = Callable[..., None]
Group = tuple[Any, ...]

# Forms that change what an instruction does, and that are not simulated
_UNKNOWN_FORMS = (
    *("atomic_kind", "collapse_reassociation", "PadFirstElem", "init_out_buffer = true"),
    *("may_implicit_transpose_with_last_axis = true", "round = true", "transpose = array<i64: "),
)


def refuse_forms(instruction: Instruction, forms: tuple[str, ...]) -> None:
    for form in forms:
        if form in instruction.op.text:
            raise UnknownInstruction(instruction.op, form.partition(" ")[0])


def meaning_of(instruction: Instruction) -> Meaning:
    op, name, _ = instruction
    refuse_forms(instruction, _UNKNOWN_FORMS)
    groups = instruction.groups()
    if name in ("load", "store", "copy"):
        if any(groups[3 if name == "load" else 2 :]):
            raise UnknownInstruction(op, "padding on either side")
        return _load if name == "load" else _copy
    if name == "vgather":  # it declares no groups
        gather = functools.partial(_compute, _function(instruction))
        return lambda unit, values, indices, *rest: gather(unit, values + indices, *rest)
    if name == "indirect_load":
        return _load_each
    if name == "varange":
        return _arange
    if not name.startswith("v") or any(groups[3:]):
        raise UnknownInstruction(op)
    return functools.partial(_compute, _function(instruction))


def _function(instruction: Instruction) -> arithmetic.Function:
    op, name, _ = instruction
    source, *_ = dtypes = [DTYPES[tile.element] for tile in instruction.tiles]
    if name == "vbrc":
        return lambda value: value
    if name == "vgather":
        return lambda values, indices: np.take_along_axis(values, indices, -1)
    if name == "vcast":
        if op.attribute("cast") != "cast_signed" and source.kind != "b":
            raise UnknownInstruction(op, op.attribute("cast"))
        mode = op.attribute("round_mode")
        saturate = dtypes[1].kind == "i" and mode != "truncwithoverflow"
        return arithmetic.conversion(op, source, dtypes[1], mode, saturate)
    if name == "vreduce":
        signed = op.attribute("unsigned_src") != "true"
        fold = arithmetic.function(op, op.attribute("arith"), source, signed)
        if not isinstance(fold, np.ufunc):
            raise UnknownInstruction(op, "unsigned or bitwise values")
        return functools.partial(fold.reduce, axis=tuple(op.integers("reduce_dims")), keepdims=True)
    signed = op.attribute("is_signed") != "false"
    return arithmetic.function(op, op.attribute("compare_mode") or name[1:], source, signed)


def _compute(
    function: arithmetic.Function, unit: Unit, inputs: Group, outputs: Group, *rest: Group
) -> None:
    """The last tile, if there is one more, is scratch space for the library's routine."""
    (output,), scratch = outputs, rest[0] if rest else ()
    tiles = [each for each in inputs if type(each) is Tile]
    for tile in tiles:
        if not _in_place(tile, output):
            unit.keep_apart(output, tile)
    values = function(*(unit.read(each) if type(each) is Tile else each for each in inputs))
    unit.write(output, values)
    for spare in scratch:
        for tile in (*tiles, output):
            unit.keep_apart(spare, tile)
        unit.spoil(spare)


def _in_place(source: Tile, target: Tile) -> bool:
    """Whether each element is read before the instruction's results reach its bytes."""
    if source.element == "i1" or target.element == "i1":
        same_bit = source.element == target.element and source.start == target.start
        return same_bit or (target.element == "i1" and target.start == 8 * source.start)
    narrows = target.dtype.itemsize <= source.dtype.itemsize
    return source.start == target.start and source.sizes == target.sizes and narrows


def _arange(unit: Unit, outputs: Group, offset: Group, strides: Group) -> None:
    unit.write(outputs[0], sum(offset) + np.tensordot(strides, np.indices(outputs[0].sizes), 1))


def _copy(unit: Unit, sources: Group, targets: Group) -> None:
    """The source says how much is moved."""
    source, target = sources[0], targets[0]._replace(sizes=sources[0].sizes)
    if source.space == target.space and source[:3] != target[:3]:
        unit.keep_apart(target, source)
    unit.write(target, unit.read(source))


def _load_each(unit: Unit, *groups: Group) -> None:
    """A5's gather from global memory, which takes an offset for each element."""
    (source,), (offsets,), (target,), mask, other = groups
    places = unit.read(offsets)
    live = unit.read(mask[0]) != 0 if mask else np.ones(places.shape, bool)
    values = np.array(unit.read(other[0]) if other else np.zeros(places.shape), target.dtype)
    for place in np.unique(places[live]).tolist():
        start = source.start + place * source.dtype.itemsize
        one = source._replace(start=start, sizes=(1,), strides=(1,))
        values[live & (places == place)] = unit.read(one)[0]
    unit.write(target, values)


def _load(unit: Unit, sources: Group, targets: Group, padding: Group, *_: Group) -> None:
    """The DMA fills whole blocks, so a row that ends inside one is followed by padding."""
    _copy(unit, sources, targets)
    (source,), (target,) = sources, targets
    width, sizes = target.dtype.itemsize, source.sizes
    if 0 in sizes or not sizes or source.strides[-1] != 1 or target.strides[-1] != 1:
        return
    aligned = all(step * width % BLOCK == 0 for step in target.strides[:-1])
    end = target.start + sizes[-1] * width
    if aligned and target.start % BLOCK == 0 and end % BLOCK:
        rest = target._replace(start=end, sizes=(*sizes[:-1], -end % BLOCK // width))
        if padding:
            unit.write(rest, padding[0])
        else:
            unit.spoil(rest)
