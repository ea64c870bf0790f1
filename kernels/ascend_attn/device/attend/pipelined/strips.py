"""The softmax of a round, a strip of rows at a time, since all its scores do not fit on chip."""

import triton
import triton.language as tl

from ascend_attn.device import softmax, units
from ascend_attn.device.attend.call import Call
from ascend_attn.device.attend.keys import KeyTile
from ascend_attn.device.attend.pipelined.history import KEPT, in_strips, line_of, note, recall
from ascend_attn.device.attend.pipelined.ring import block, slot_at
from ascend_attn.device.attend.pipelined.rounds import Round, opens_piece
from ascend_attn.device.attend.queries import describe_rows
from ascend_attn.device.attend.scores import change_scores, mask_scores


@triton.jit
def weigh_round(
    call: Call, round: Round, first_row: tl.tensor,
    peaks: tl.tensor, totals: tl.tensor, scales: tl.tensor,
    index: tl.constexpr, tile: tl.constexpr, const: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """If the round has this form, store its weights, and note its peak and their total."""
    form: tl.constexpr = tile.forms[index]
    keys: tl.constexpr = form.steps * const.keys
    stride: tl.constexpr = tile.span * const.keys
    strips: tl.constexpr = tile.rows // 2 // form.rows
    shape: tl.constexpr = peaks.shape
    peaks, totals = in_strips(peaks, form.rows), in_strips(totals, form.rows)
    for strip in range(tl.where(round.form == index, strips, 0)):
        row = first_row + strip * form.rows
        source = slot_at(call.ring.scores, const.ring.scores, round.turn) + row * stride
        scores = tl.load(block(source, stride, form.rows, keys))
        units.keep(scores, 2)
        scale = call.scoring.scale
        if const.scaled_rows:
            line = line_of(round.index) * strips + strip
            scale = recall(in_strips(scales, form.rows), line)[:, None]
        scores = _prepare(call, round, row, scores, scale, form.masked, tile, const)

        before = tl.where(opens_piece(round), KEPT, line_of(round.turn - 1)) * strips + strip
        peak, _ = softmax.raise_peak(recall(peaks, before), (scores,), False)
        weights = softmax.weigh(scores, peak)
        target = slot_at(call.ring.weights, const.ring.weights, round.turn) + row * stride
        tl.store(block(target, stride, form.rows, keys), weights.to(target.dtype.element_ty))
        now = line_of(round.turn) * strips + strip
        peaks, totals = note(peaks, now, peak), note(totals, now, tl.sum(weights, 1))
    return peaks.reshape(shape), totals.reshape(shape)


@triton.jit
def _prepare(
    call: Call, round: Round, first_row: tl.tensor, scores: tl.tensor, scale: tl.tensor,
    masked: tl.constexpr, tile: tl.constexpr, const: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A masked form may be wider than its round. The mask then hides what the slot held before."""
    task = round.piece.task
    at = KeyTile(0, 0, 0, 0, (task.first_tile + round.step) * const.keys, 0)
    end = tl.minimum(task.keys, at.start + round.steps * const.keys)
    rows = describe_rows(call, task, first_row, scores.shape[0], end, tile, const)
    offsets = tl.arange(0, scores.shape[1]).to(tl.float32)
    scores = change_scores(scores, scale, call.scoring, rows, at, offsets, const)
    if masked:
        scores = mask_scores(scores, call.scoring, rows, at, offsets, tile, const)
    return scores
