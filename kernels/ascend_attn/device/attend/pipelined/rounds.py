"""Cuts a portion into rounds. The cube and the vector units each do so, and agree."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ascend_attn.device.attend.call import Call
from ascend_attn.device.attend.keys import unmasked_steps
from ascend_attn.device.attend.pipelined.diagonal import diagonal_end
from ascend_attn.device.plan.records import Piece, load_piece


class Round(NamedTuple):
    piece: Piece
    index: Any  # of its task. Past the portion's end it counts on, while the pipeline drains.
    step: Any  # its first
    steps: Any  # 0 while the pipeline fills or drains
    form: Any  # its index in the tile's `forms`, or -1 if it has no steps
    turn: Any  # how many rounds came before it


@triton.jit
def no_rounds(
    queue: tl.tensor, portion: tl.tensor, first_task: tl.tensor, tile: tl.constexpr
) -> tl.tuple:
    """The rounds under way, newest first, before the first turn: LEAD + LAG + 1 empty ones."""
    piece = load_piece(queue, portion, first_task, tile)
    zero = first_task * 0
    empty = Round(piece, first_task, piece.begin, zero, zero - 1, zero - 1)
    return empty, empty, empty, empty, empty, empty  # Triton's + on tuples would drop the names


@triton.jit
def take_turn(
    rounds: tl.tuple, queue: tl.tensor, portion: tl.tensor, end_task: tl.tensor, call: Call,
    tile: tl.constexpr, const: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The rounds under way, one turn later."""
    piece, index, step, steps, _, turn = rounds[0]
    step += steps
    if step >= piece.end:
        index += 1
        if index < end_task:
            piece = load_piece(queue, portion, index, tile)
            step = piece.begin
    steps, form = _choose_form(piece, step, call, tile, const)
    newest = Round(piece, index, step, steps, form, turn + 1)
    return newest, rounds[0], rounds[1], rounds[2], rounds[3], rounds[4]


@triton.jit
def _choose_form(
    piece: Piece, step: tl.tensor, call: Call, tile: tl.constexpr, const: tl.constexpr
) -> tl.tuple:
    """The widest unmasked form that the next steps fill, or else the narrowest masked one."""
    steps = tl.minimum(piece.end - step, tile.forms[0].steps)
    if not tile.forms[-1].masked:
        full_from, full_to = unmasked_steps(call, piece.task, const)
        if tile.cube_masks:
            full_to = diagonal_end(call, piece.task, full_to, const)
        if const.mods.key_bounds is not None:  # mask no more steps than need it
            soon = (step < full_from) & (full_from < full_to)
            steps = tl.where(soon, tl.minimum(steps, full_from - step), steps)
        full = tl.where(step >= full_from, tl.minimum(full_to, piece.end) - step, 0)
    form = tl.where(steps > 0, 0, -1)
    for i in tl.static_range(1, len(tile.forms)):
        if tile.forms[i].masked:
            form = tl.where((steps > 0) & (steps <= tile.forms[i].steps), i, form)
        else:
            form = tl.where(full >= tile.forms[i].steps, i, form)
            steps = tl.where(full >= tile.forms[i].steps, tile.forms[i].steps, steps)
    return steps, form


@triton.jit
def opens_piece(round: Round) -> tl.tensor:
    return (round.step == round.piece.begin) & (round.steps > 0)


@triton.jit
def piece_goes_on(round: Round) -> tl.tensor:
    return (round.step + round.steps < round.piece.end) & (round.steps > 0)
