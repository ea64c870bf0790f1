"""What the cube's instructions do.

L1 and L0C hold a matrix as columns of fractals: the shape [columns / c0, rows / 16, 16, c0].
"""

import functools
import re

import numpy as np

from ascend_attn_bench.compiler.program import Op
from ascend_attn_bench.simulator.faults import UnknownInstruction
from ascend_attn_bench.simulator.instructions import FIX, MTE1, MTE2, Instruction, M, Product
from ascend_attn_bench.simulator.memory import Tile
from ascend_attn_bench.simulator.tiles import Group, Meaning, refuse_forms
from ascend_attn_bench.simulator.unit import Unit

INSTRUCTIONS = ("nd2nz", "mmadL1", "fixpipe")

_FRACTAL_BYTES = 16 * 16 * 4  # in L0C
_UNKNOWN_FORMS = (
    *("init_out_buffer = true", "enable_HF32", "enable_I4", "nz2dn", "COLUMN_SPLIT"),
    *("channel_split = true", "atomic"),
)
_PLAIN_CASTS = ("", "NO_QUANT", "F322F16", "F322BF16")


def meaning_of(instruction: Instruction) -> Meaning:
    op, name, _ = instruction
    refuse_forms(instruction, _UNKNOWN_FORMS)
    modes = re.findall(r"unit_flag<(\w+)>", op.text)
    if name == "nd2nz":
        return _to_fractals
    if name == "mmadL1":
        if Product.of(instruction).bias or instruction.tiles[-1].element != "f32":
            raise UnknownInstruction(op, "a bias or integers")
        return functools.partial(_multiply, op.has("a_transpose"), op.has("b_transpose"), modes)
    plain = op.attribute("pre_quant") in _PLAIN_CASTS and op.attribute("pre_relu") in (
        "",
        "NO_RELU",
    )
    if not plain or op.attribute("dma_mode") != "nz2nd" or any(instruction.groups()[3:]):
        raise UnknownInstruction(op, "anything but a plain move to rows")
    return functools.partial(_from_fractals, _targets(instruction), modes)


def _targets(instruction: Instruction) -> tuple[str, ...]:
    """The address spaces among which a fixpipe divides its rows."""
    op, space = instruction.op, instruction.tiles[1].space
    if space != "ub":
        return (space,)
    if op.attribute("dual_dst_mode") == "ROW_SPLIT":
        return "ub0", "ub1"
    return ("ub1",) if op.attribute("sub_block_idx").endswith("1") else ("ub0",)


def _columns(tile: Tile, rows: int, columns: int) -> Tile:
    """The fractals that hold a matrix, as [columns / c0, rows, c0]."""
    c0 = tile.sizes[3]
    return tile._replace(sizes=(-(-columns // c0), rows, c0), strides=(tile.strides[0], c0, 1))


def _read(unit: Unit, tile: Tile, rows: int, columns: int, transposed: bool = False) -> np.ndarray:
    if transposed:
        return _read(unit, tile, columns, rows).T
    parts = unit.read(_columns(tile, rows, columns)).astype(np.float32)
    return parts.transpose(1, 0, 2).reshape(rows, -1)[:, :columns]


def _write(unit: Unit, tile: Tile, matrix: np.ndarray, padding: float) -> None:
    (rows, columns), c0 = matrix.shape, tile.sizes[3]
    if columns % c0:
        matrix = np.pad(matrix, [(0, 0), (0, -columns % c0)], constant_values=padding)
    parts = matrix.reshape(rows, matrix.shape[1] // c0, c0)
    unit.write(_columns(tile, rows, columns), parts.transpose(1, 0, 2))


def _to_fractals(unit: Unit, sources: Group, targets: Group, *_: Group) -> None:
    _write(unit, targets[0], unit.read(sources[0]), 0)


def _multiply(
    a_transposed: bool, b_transposed: bool, modes: list[str], unit: Unit,
    a: Tile, b: Tile, c: Tile, fresh: bool, shape: Group, loaded: Group, freed: Group,
    conditions: Group, _: Group,
) -> None:  # fmt: skip
    """MTE1 moves each operand to L0, and then the cube works on all the rows that C has."""
    op, flags, (_, k, n), m = unit.op, unit.flags, shape, c.sizes[1] * c.sizes[2]
    operands = []
    for side, layout in enumerate(((a, m, k, a_transposed), (b, k, n, b_transposed))):
        if loaded[side] >= 0:
            flags.wait(op, MTE2, MTE1, loaded[side])
        unit.issue(op, MTE1)
        operands += [_read(unit, *layout)] if all(shape) else []
        if freed[side] >= 0:
            flags.set(op, MTE1, MTE2, freed[side])
    if all(shape):
        unit.issue(op, M)
        unit.pipe.learn(flags.pipes[MTE1].drained())
        _follow_unit_flag(unit, op, M, _mode(modes, conditions), _columns(c, m, n))
        product = operands[0] @ operands[1]
        _write(unit, c, product if fresh else _read(unit, c, m, n) + product, np.nan)


def _from_fractals(
    spaces: tuple[str, ...], modes: list[str], unit: Unit,
    sources: Group, targets: Group, conditions: Group, *_: Group,
) -> None:  # fmt: skip
    (source,), (target,) = sources, targets
    rows, columns = target.sizes[0] * len(spaces), target.sizes[1]
    if rows and columns:
        mode = _mode(modes, conditions)
        _follow_unit_flag(unit, unit.op, FIX, mode, _columns(source, rows, columns))
        parts = np.split(_read(unit, source, rows, columns), len(spaces))
        for space, part in zip(spaces, parts, strict=True):
            unit.write(target._replace(space=space), part)


def _mode(modes: list[str], conditions: Group) -> str:
    """That of the first condition that holds."""
    chosen = (mode for mode, holds in zip(modes, conditions or (True,), strict=False) if holds)
    return next(chosen, "DISABLED")


def _follow_unit_flag(unit: Unit, op: Op, pipe: int, mode: str, tile: Tile) -> None:
    """The hardware can order the cube and the fixpipe itself, by a flag on each part of L0C."""
    if mode != "DISABLED":
        starts = (tile.start + 4 * column * tile.strides[0] for column in range(tile.sizes[0]))
        height = range(-(-tile.sizes[1] // 16))
        fractals = [start // _FRACTAL_BYTES + row for start in starts for row in height]
        unit.flags.await_fractals(op, pipe, fractals)
        if mode == "ENABLED_WITH_UPDATE":
            unit.flags.turn_fractals(op, pipe, fractals)
