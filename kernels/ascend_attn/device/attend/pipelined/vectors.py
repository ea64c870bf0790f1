"""The loop of a vector unit, which has half the rows of each tile."""

import triton
import triton.language as tl

from ascend_attn.device import softmax, units
from ascend_attn.device.attend.call import Call
from ascend_attn.device.attend.output import finish_rows, store_rows
from ascend_attn.device.attend.pipelined.history import line_of, new_history, note, recall
from ascend_attn.device.attend.pipelined.ring import (
    LAG,
    LEAD,
    MULTIPLIED,
    STAGED,
    WEIGHED,
    block,
    slot_at,
)
from ascend_attn.device.attend.pipelined.rounds import (
    Round,
    no_rounds,
    opens_piece,
    piece_goes_on,
    take_turn,
)
from ascend_attn.device.attend.pipelined.staging import stage_queries, stage_tiles
from ascend_attn.device.attend.pipelined.strips import weigh_round
from ascend_attn.device.blocks import by_token
from ascend_attn.device.plan.records import portion_at, tasks_of


@triton.jit
def run_vector(call: Call, queue: tl.tensor, shape: tl.constexpr, const: tl.constexpr) -> None:
    tile: tl.constexpr = const.tiles[shape]
    lead: tl.constexpr = LEAD * tile.staged
    rows: tl.constexpr = tile.rows // 2
    portion = portion_at(call.plan.portions, tl.program_id(0), shape, const)
    first_task, end_task = tasks_of(portion)
    if first_task < end_task:
        first_row = units.half() * rows
        rounds = no_rounds(queue, portion, first_task, tile)
        peaks = new_history(rows, softmax.LOWEST)
        totals = new_history(rows, 0.0)
        scales = new_history(rows, 1.0)
        _, total, weighted = softmax.start(rows, const.v_head_dim, False)
        sums = (total, weighted)
        while rounds[0].index < end_task + lead + LAG - 1:
            rounds = take_turn(rounds, queue, portion, end_task, call, tile, const)
            if tile.staged:
                scales = _stage(call, rounds[0], first_row, scales, tile, const)

            round, oldest = rounds[lead], rounds[lead + LAG]
            if round.turn >= 0:
                units.wait_for_cube(MULTIPLIED)
            result = _load_result(call, oldest, first_row, rows, const)
            if not tile.loads_early:
                sums = _add_result(
                    call, oldest, first_row, sums, result, peaks, totals, tile, const
                )
            for form in tl.static_range(len(tile.forms)):
                peaks, totals = weigh_round(
                    call, round, first_row, peaks, totals, scales, form, tile, const
                )
            if call.ring.cast_k is not None:
                stage_tiles(call, rounds[0], round, tile, const)
                if rounds[0].steps > 0:
                    units.tell_cube(STAGED)
            if round.steps > 0:
                units.tell_cube(WEIGHED)
            if tile.loads_early:
                sums = _add_result(
                    call, oldest, first_row, sums, result, peaks, totals, tile, const
                )


@triton.jit
def _stage(
    call: Call, round: Round, first_row: tl.tensor, scales: tl.tensor,
    tile: tl.constexpr, const: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Returns `scales`, with those of the round's rows."""
    if const.scaled_rows:  # the compiler can change a history in a loop, but not in an `if`
        for _ in range(tl.where(opens_piece(round), 1, 0)):
            scale = stage_queries(call, round, first_row, tile, const)
            scales = note(scales, line_of(round.index), scale)
    elif opens_piece(round):
        stage_queries(call, round, first_row, tile, const)
    if call.ring.cast_k is None and round.steps > 0:
        units.tell_cube(STAGED)
    return scales


@triton.jit
def _load_result(
    call: Call, round: Round, first_row: tl.tensor, rows: tl.constexpr, const: tl.constexpr
) -> tl.tensor:
    slot = slot_at(call.ring.results, const.ring.results, round.turn)
    dim: tl.constexpr = const.v_head_dim
    return tl.load(block(slot + first_row * dim, dim, rows, dim))


@triton.jit
def _add_result(
    call: Call, round: Round, first_row: tl.tensor, sums: tl.tuple, result: tl.tensor,
    peaks: tl.tensor, totals: tl.tensor, tile: tl.constexpr, const: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Then bring the sums down to the next round's peak, or store the piece and start afresh."""
    peak = recall(peaks, line_of(round.turn))
    total = sums[0] + recall(totals, line_of(round.turn))
    weighted = sums[1] + result
    row = by_token(first_row, total.shape[0], tile)
    if piece_goes_on(round):
        factor = tl.exp(peak - recall(peaks, line_of(round.turn + 1)))
        total *= factor
    else:  # the log-sum-exp takes the total's place
        factor, total = finish_rows(call, round.piece, row, peak, total, tile)
    weighted *= factor[:, None]
    # As a loop, this works in place. As an `if`, it would take another buffer and a copy.
    for zero in range(tl.where(piece_goes_on(round), 0, 1)):
        if round.steps > 0:
            store_rows(call, round.piece, first_row, weighted, total, tile, const)
        total = tl.full(total.shape, zero, tl.float32)
        weighted = tl.full(weighted.shape, zero, tl.float32)
    return total, weighted
