"""The automatic schedule: plain loops over the stages, which the compiler turns into a pipeline."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ascend_attn.device import softmax
from ascend_attn.device.attend.call import Call
from ascend_attn.device.attend.keys import (
    add_values,
    load_keys,
    load_values,
    locate_keys,
    unmasked_steps,
)
from ascend_attn.device.attend.output import finish_rows, store_rows
from ascend_attn.device.attend.queries import Queries, RowFacts, describe_rows, load_queries
from ascend_attn.device.attend.scores import change_scores, key_offsets, mask_scores, multiply
from ascend_attn.device.blocks import clamp
from ascend_attn.device.plan.records import Piece, Task, load_piece, portion_at, tasks_of
from ascend_attn.device.softmax import Softmax
from ascend_attn.device.units import cube_waits_for_vectors


class Steps(NamedTuple):
    """A `number` of steps from `begin`, jumping over `skipped` more at `skip_at`."""

    begin: Any
    number: Any
    skip_at: Any
    skipped: Any
    full_to: Any  # steps from `skip_at` up to here need no mask, or None


@triton.jit
def attend_portion(call: Call, queue: tl.tensor, shape: tl.constexpr, const: tl.constexpr) -> None:
    tile: tl.constexpr = const.tiles[shape]
    portion = portion_at(call.plan.portions, tl.program_id(0), shape, const)
    first_task, end_task = tasks_of(portion)
    for done in range(first_task * tile.passes, end_task * tile.passes):
        piece = load_piece(queue, portion, done // tile.passes, tile)
        first_row = done % tile.passes * tile.height
        row = first_row + tl.arange(0, tile.height)
        state = _attend_piece(call, piece, first_row, tile, const)
        factor, lse = finish_rows(call, piece, row, state.peak, state.total, tile)
        store_rows(call, piece, first_row, state.weighted * factor[:, None], lse, tile, const)


@triton.jit
def _attend_piece(
    call: Call, piece: Piece, first_row: tl.tensor, tile: tl.constexpr, const: tl.constexpr
) -> Softmax:
    task, begin, end, _ = piece
    queries = load_queries(call, task, first_row, tile.height, tile, const)
    rows = describe_rows(call, task, first_row, tile.height, task.keys, tile, const)
    if const.registers and const.mods.key_bounds is not None:
        # The user's code may take any buffer of the vector units, so the cube must wait for it.
        done = (rows.first_key + rows.last_key)[:, None] > float("-inf")
        q = tl.where(done, queries.q, 0.0).to(queries.q.dtype)
        queries = Queries(q, queries.rope, queries.scale)
    state = softmax.start(tile.height, const.v_head_dim, const.upstream)
    if tile.kind == "prefill" and const.registers and not const.upstream:
        # Constant zeros would be shared with a packed tile of this height, and so stay in memory.
        zeros = tl.full(state.weighted.shape, tl.cast(task.tokens, tl.float32) * 0.0, tl.float32)
        state = Softmax(state.peak, state.total, zeros)
        # A5's compiler lets the cube write a loop's scores over what the vector units still hold
        # of the loop before. Other tiles get their queries from those units, and so wait for them.
        if const.mods.key_bounds is None:
            cube_waits_for_vectors()
    # Key tiles that all rows of a prefill tile see in full need no mask.
    if tile.kind != "prefill" or const.masks_every_step:
        steps = Steps(begin, end - begin, 0, 0, None)
        state = _scan(state, call, task, queries, rows, steps, True, tile.span, tile, const)
    elif const.registers:  # in one loop, since a second would need another such wait
        full_from, full_to = unmasked_steps(call, task, const)
        steps = Steps(begin, end - begin, full_from, 0, full_to)
        state = _scan(state, call, task, queries, rows, steps, True, 1, tile, const)
    else:  # those first, since the softmax does not care about order
        full_from, full_to = unmasked_steps(call, task, const)
        full_from = clamp(full_from, begin, end)
        full_to = clamp(full_to, full_from, end)
        full = (full_to - full_from) // tile.span * tile.span  # the next loop takes the odd ones
        steps = Steps(full_from, full, 0, 0, None)
        state = _scan(state, call, task, queries, rows, steps, False, tile.span, tile, const)
        steps = Steps(
            begin, end - begin - full, full_from, full, full_to if tile.span > 1 else None
        )
        state = _scan(state, call, task, queries, rows, steps, True, 1, tile, const)
    return state


@triton.jit
def _scan(
    state: Softmax, call: Call, task: Task, queries: Queries, rows: RowFacts, steps: Steps,
    masked: tl.constexpr, span: tl.constexpr, tile: tl.constexpr, const: tl.constexpr,
) -> Softmax:  # fmt: skip
    """Each round takes `span` steps, which share one hand-over between cube and vector units."""
    offsets = key_offsets(call, const)
    for done in range(0, steps.number, span):
        all_scores: tl.tuple = ()
        all_values: tl.tuple = ()
        for ahead in tl.static_range(span):
            step = steps.begin + tl.minimum(done + ahead, steps.number - 1)
            step += tl.where(step >= steps.skip_at, steps.skipped, 0)
            spare = done + ahead >= steps.number
            at = locate_keys(call.keys, task, step, step % tile.visits, tile, const, spare)
            k, k_rope = load_keys(call.keys, at, queries.q.dtype, masked, const)
            scores = multiply(queries, k, k_rope, const)
            scores = change_scores(scores, queries.scale, call.scoring, rows, at, offsets, const)
            if masked and (
                steps.full_to is None or (step < steps.skip_at) | (step >= steps.full_to)
            ):
                scores = mask_scores(scores, call.scoring, rows, at, offsets, tile, const)
            all_scores += (scores,)
            all_values += (load_values(call.keys, at, k, masked, const),)

        peak, decay = softmax.raise_peak(state.peak, all_scores, const.upstream)
        summed = None
        weighted = None
        for ahead in tl.static_range(span):
            weights = softmax.weigh(all_scores[ahead], peak)
            summed = weights if ahead == 0 else summed + weights
            weighted = add_values(weighted, weights, all_values[ahead])
        state = softmax.add_keys(state, peak, decay, tl.sum(summed, 1), weighted)
    return state
