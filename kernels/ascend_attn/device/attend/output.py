"""Turns the softmax of a piece into its result, and stores that."""

import triton
import triton.language as tl

from ascend_attn.device import softmax
from ascend_attn.device.attend.call import Call
from ascend_attn.device.attend.queries import kv_head_of, locate_rows
from ascend_attn.device.blocks import by_token, copy_aligned, lanes, per_head
from ascend_attn.device.plan.records import (
    LSE_LANES,
    SHARED_KEYS,
    Piece,
    Task,
    live_rows,
    piece_row,
)
from ascend_attn.device.tensors import (
    Rows,
    row_descales,
    store_block,
    store_lse,
    store_output,
    store_tokens,
    widened,
)


@triton.jit
def finish_rows(
    call: Call, piece: Piece, row: tl.tensor, peak: tl.tensor, total: tl.tensor, tile: tl.constexpr
) -> tl.tuple:
    """The factor that turns each row's weighted values into its output, and its log-sum-exp."""
    task = piece.task
    decay = 1.0
    if call.scoring.sinks is not None:
        # Of all the pieces that make up a row's result, exactly one counts the sink.
        sinks = per_head(call.scoring.sinks + task.block * tile.heads, row, tile)
        absent = tl.where((piece.begin == 0) & (task.covers != SHARED_KEYS), 0.0, float("-inf"))
        sinks += absent
        peak, decay = softmax.raised(peak, sinks)
        total = total * decay + tl.exp(sinks - peak)
    divisor, lse = softmax.normalise(peak, total)
    return decay / divisor, lse


@triton.jit
def store_rows(
    call: Call, piece: Piece, first_row: tl.tensor, values: tl.tensor, lse: tl.tensor,
    tile: tl.constexpr, const: tl.constexpr,
) -> None:  # fmt: skip
    """To the output if the piece is all of their result, or else to the workspace for the join."""
    task, begin, end, order = piece
    row = by_token(first_row, values.shape[0], tile)
    if call.keys.v.descale.scales is not None:
        kv_head = kv_head_of(row, tile, const)
        values *= row_descales(call.keys.v.descale, task, kv_head, const.v_head_dim, tile, const)
    # The pipelined schedule carries `values` through its loop, unless the scales made a new buffer.
    loop_carried: tl.constexpr = const.pipelined and call.keys.v.descale.scales is None
    live = live_rows(task, row, call.output.tokens, tile)
    if tile.direct and (task.workspace_row < 0) & (end - begin == task.steps):
        if loop_carried and call.output.rows.pointer.dtype.element_ty == tl.float32:  # no cast
            values = copy_aligned(values, end - begin)
        if tile.kind != "decode" and not tile.slides:
            store_tokens(call.output, task, first_row, values, lse, tile, const)
        else:
            token, head = locate_rows(call, task, row, tile)
            store_output(call.output, token, head, values, lse, live, const)
    else:
        if loop_carried:
            values = copy_aligned(values, end - begin)
        first = piece_row(task, order, begin == 0, tile, const)
        if tile.paired:
            _store_pair(call.plan.partial, first, task, first_row, values, tile)
            _store_pair(call.plan.partial_lse, first, task, first_row, widened(lse), tile)
        else:
            rows = first + row
            columns = lanes(const.v_head_dim, const.upstream)[None, :]
            tl.store(call.plan.partial + rows[:, None] * const.v_head_dim + columns, values, live)
            store_lse(call.plan.partial_lse + rows * LSE_LANES, lse, live)


@triton.jit
def _store_pair(
    workspace: tl.tensor, first: tl.tensor, task: Task, first_row: tl.tensor, values: tl.tensor,
    tile: tl.constexpr,
) -> None:  # fmt: skip
    """Token by token from row `first` on, which is how the join reads every tile."""
    dim: tl.constexpr = values.shape[1]
    store_block(Rows(workspace + first * dim, tile.heads * dim, dim), task, first_row, values, tile)
