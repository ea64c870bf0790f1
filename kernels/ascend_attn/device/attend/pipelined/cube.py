"""The cube's loop: the two matrix products of each round."""

import triton
import triton.language as tl

from ascend_attn.device import units
from ascend_attn.device.attend.call import Call
from ascend_attn.device.attend.keys import (
    add_values,
    load_channels,
    load_keys,
    locate_keys,
    unmasked_steps,
)
from ascend_attn.device.attend.pipelined.diagonal import add_diagonal
from ascend_attn.device.attend.pipelined.ring import (
    LAG,
    MULTIPLIED,
    STAGED,
    WEIGHED,
    block,
    slot_at,
)
from ascend_attn.device.attend.pipelined.rounds import Round, no_rounds, take_turn
from ascend_attn.device.attend.pipelined.staging import staged_queries, staged_tile
from ascend_attn.device.attend.queries import Queries, load_queries
from ascend_attn.device.attend.scores import multiply
from ascend_attn.device.blocks import clamp
from ascend_attn.device.plan.records import portion_at, tasks_of

_SMALL_RESULT = tl.constexpr(4096)  # numbers: the cube has room for two such beside its scores


@triton.jit
def run_cube(call: Call, queue: tl.tensor, shape: tl.constexpr, const: tl.constexpr) -> None:
    tile: tl.constexpr = const.tiles[shape]
    portion = portion_at(call.plan.portions, tl.program_id(0), shape, const)
    first_task, end_task = tasks_of(portion)
    if first_task < end_task:
        rounds = no_rounds(queue, portion, first_task, tile)
        while rounds[0].index < end_task + LAG - 1:
            rounds = take_turn(rounds, queue, portion, end_task, call, tile, const)
            if rounds[LAG].steps > 0:
                units.wait_for_vectors(WEIGHED)
            if (const.rope_dim > 0 and tile.value_parts > 1) and rounds[LAG].steps <= 0:
                # The compiler lets a sum of two products overwrite the last turn's while that is
                # being stored. A second part of the values waits for that store, as this does.
                tl.debug_barrier()
            _multiply_values(call, rounds[LAG], tile, const)
            if tile.staged and rounds[0].steps > 0:
                units.wait_for_vectors(STAGED)
            _multiply_keys(call, rounds[0], tile, const)
            units.tell_vectors(MULTIPLIED)


@triton.jit
def _multiply_keys(call: Call, round: Round, tile: tl.constexpr, const: tl.constexpr) -> None:
    rows: tl.constexpr = tile.rows // tile.kv_heads
    plain = round.steps
    if tile.cube_masks:  # in a masked form too, where it does no harm
        _, full_to = unmasked_steps(call, round.piece.task, const)
        plain = clamp(full_to - round.step, 0, round.steps)
    for kv_head in range(tile.kv_heads):
        queries = _queries(call, round, kv_head * rows, rows, tile, const)
        if tile.buffers > 2 and tile.kv_heads > 1:
            units.keep(queries.q, tile.buffers)
        for done in range(plain):
            _multiply_step(call, round, done, kv_head, queries, False, tile, const)
        if tile.cube_masks:
            for done in range(plain, round.steps):
                _multiply_step(call, round, done, kv_head, queries, True, tile, const)


@triton.jit
def _multiply_step(
    call: Call, round: Round, done: tl.tensor, kv_head: tl.tensor, queries: Queries,
    on_diagonal: tl.constexpr, tile: tl.constexpr, const: tl.constexpr,
) -> None:  # fmt: skip
    """One tile of keys, for one KV head."""
    rows: tl.constexpr = tile.rows // tile.kv_heads
    stride: tl.constexpr = tile.span * const.keys
    if call.ring.cast_k is not None:
        slot = slot_at(call.ring.cast_k, const.ring.cast_k, round.turn)
        k = staged_tile(slot, done * tile.kv_heads + kv_head, const.head_dim, const.head_dim, const)
        k_rope = 0
    else:
        at = locate_keys(call.keys, round.piece.task, round.step + done, kv_head, tile, const)
        # Keys past the sequence's end give scores that the mask replaces.
        k, k_rope = load_keys(
            call.keys, at, call.q.pointer.dtype.element_ty, not const.paged, const
        )
    if tile.buffers > 2:
        units.keep(k, tile.buffers)
    if on_diagonal or (const.rope_dim > 0 and tile.value_parts == 1):
        # Around a loop, even of one iteration, the compiler sets the flags that a sum needs.
        product = tl.zeros([rows, k.shape[0]], tl.float32)
        for _ in range(tl.minimum(round.steps, 1)):
            product = multiply(queries, k, k_rope, const, product)
            if on_diagonal:
                product = add_diagonal(product, call, round.piece.task, at.start, tile, const)
    else:
        product = multiply(queries, k, k_rope, const)
        if tile.tall:  # the next product then need not wait for this one's store
            units.keep(product, 2)
    scores = slot_at(call.ring.scores, const.ring.scores, round.turn)
    target = scores + kv_head * rows * stride + done * const.keys
    tl.store(block(target, stride, rows, const.keys), product)


@triton.jit
def _queries(
    call: Call, round: Round, first_row: tl.tensor,
    rows: tl.constexpr, tile: tl.constexpr, const: tl.constexpr,
) -> Queries:  # fmt: skip
    if tile.staged:
        queries = staged_queries(call, round, first_row, rows, tile, const)
    else:
        queries = load_queries(call, round.piece.task, first_row, rows, tile, const)
    return queries


@triton.jit
def _multiply_values(call: Call, round: Round, tile: tl.constexpr, const: tl.constexpr) -> None:
    """The steps add up inside the cube, for one KV head and one part of the channels at a time."""
    rows: tl.constexpr = tile.rows // tile.kv_heads
    stride: tl.constexpr = tile.span * const.keys
    width: tl.constexpr = const.v_head_dim // tile.value_parts
    weights = slot_at(call.ring.weights, const.ring.weights, round.turn)
    results = slot_at(call.ring.results, const.ring.results, round.turn)
    for part in range(tl.where(round.steps > 0, tile.kv_heads * tile.value_parts, 0)):
        kv_head = part // tile.value_parts
        channel = part % tile.value_parts * width
        result = tl.zeros([rows, width], tl.float32)
        for done in range(round.steps):
            source = weights + kv_head * rows * stride + done * const.keys
            at_weights = block(source, stride, rows, const.keys)
            if call.ring.cast_v is not None:
                step_weights = tl.load(at_weights)
                slot = slot_at(call.ring.cast_v, const.ring.cast_v, round.turn) + channel
                v = staged_tile(
                    slot, done * tile.kv_heads + kv_head, const.v_head_dim, width, const
                )
            else:
                step = round.step + done
                at = locate_keys(call.keys, round.piece.task, step, kv_head, tile, const)
                v = load_channels(call.keys, at, channel, width, const)
                live = tl.arange(0, const.keys)[None, :] < at.live
                step_weights = tl.load(at_weights, mask=live, other=0.0)
                units.sum_only_loaded(step_weights, v)
            if tile.buffers > 2:
                units.keep(v, tile.buffers)
                units.keep(step_weights, tile.buffers)
            if tile.apart:
                units.keep_apart(v)
                units.keep_apart(step_weights)
            result = add_values(result, step_weights, v)
        if rows * width <= _SMALL_RESULT:
            units.keep(result, 2)
        target = results + kv_head * rows * const.v_head_dim + channel
        tl.store(block(target, const.v_head_dim, rows, width), result)
