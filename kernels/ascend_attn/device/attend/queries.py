"""Fills a tile with queries, and works out what each of its rows may see."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ascend_attn.device.attend.call import Call
from ascend_attn.device.blocks import by_token, lanes, per_head, quotient, without_padding
from ascend_attn.device.plan.records import SHARED_KEYS, Task, tile_origin
from ascend_attn.device.softmax import row_max
from ascend_attn.device.tensors import Rows, of_task, row_at, row_descales, token_block
from ascend_attn.layers.mask import MAX_CONTEXT, visible_keys

_ANY_CONTEXT = tl.constexpr(MAX_CONTEXT)


class Queries(NamedTuple):
    """In this and the next record, fields of options that are off hold 0 and are never used."""

    q: Any
    rope: Any
    scale: Any  # of the scores: a scalar, or [rows, 1]


class RowFacts(NamedTuple):
    """Vectors [rows] in float32, which is what Ascend compares quickly."""

    slopes: Any
    position: Any
    first_key: Any
    last_key: Any
    kv_head: Any  # counted from the tile's first
    # For the user's functions: int32 columns [rows, 1], or scalars where all rows agree
    request: Any
    head: Any
    query: Any


@triton.jit
def locate_rows(call: Call, task: Task, row: tl.tensor, tile: tl.constexpr) -> tl.tuple:
    """The token and the head of each row. Spare rows hold some other token of q."""
    token = tile_origin(task, call.output.tokens, tile)
    head = task.block * tile.heads
    if tile.kind == "packed":
        token = tl.load(call.plan.members + token * tile.heads + row)
        token = tl.minimum(token, call.output.tokens - 1)
        head += row % tile.heads
    elif tile.kind == "decode":
        head += row
    else:
        token += row
    return token, head


@triton.jit
def kv_head_of(row: tl.tensor, tile: tl.constexpr, const: tl.constexpr) -> tl.tensor:
    if tile.paired:
        row -= quotient(row, tile.heads) * tile.heads
    return quotient(row, const.group) if tile.kv_heads > 1 else row * 0


@triton.jit
def load_queries(
    call: Call,
    task: Task,
    first_row: tl.tensor,
    count: tl.constexpr,
    tile: tl.constexpr,
    const: tl.constexpr,
    shared_prefix: tl.constexpr = True,
) -> Queries:
    """With `shared_prefix=False`, the task's tokens are consecutive in q and need no gather."""
    gather: tl.constexpr = shared_prefix and const.gathers and not tile.paired
    q = _load_rows(call.q, call, task, first_row, count, const.head_dim, gather, tile, const)
    rope: tl.tensor = 0
    if const.rope_dim > 0:
        rope = _load_rows(
            call.q_rope, call, task, first_row, count, const.rope_dim, gather, tile, const
        )
    scale = call.scoring.scale
    if call.keys.k.descale.scales is not None:
        # The queries take K's scales once, so that each key tile needs only one cast, to float16.
        kv_head = kv_head_of(by_token(first_row, count, tile), tile, const)
        descales = row_descales(call.keys.k.descale, task, kv_head, const.head_dim, tile, const)
        scaled = q.to(tl.float32) * descales
        if q.dtype != tl.float32:
            # Each row is brought into float16's range, and its scores are scaled back.
            size = tl.maximum(row_max(tl.abs(scaled), const.upstream), 1e-30)[:, None]
            if const.rope_dim > 0:  # its scores are scaled back too
                wide = rope.to(tl.float32)
                size = tl.maximum(size, row_max(tl.abs(wide), const.upstream)[:, None] / 1024)
                rope = (wide / size).to(rope.dtype)
            scaled = (scaled / size).to(tl.float16)
            scale = size * scale
        q = scaled
    return Queries(q, rope, scale)


@triton.jit
def describe_rows(
    call: Call, task: Task, first_row: tl.tensor, count: tl.constexpr, keys: tl.tensor,
    tile: tl.constexpr, const: tl.constexpr,
) -> RowFacts:  # fmt: skip
    """No row sees more than the first `keys` keys."""
    row = by_token(first_row, count, tile)
    slid = tile_origin(task, call.output.tokens, tile) - task.token
    position = task.position + slid + quotient(row, tile.heads)
    if const.pipelined and (not const.mask.causal or const.mods.key_bounds is not None):
        # The same number, but not a splat, which the compiler would hand to the cube with no flag
        keys = tl.minimum(keys, row + _ANY_CONTEXT)
    scoring = call.scoring
    bounded: tl.constexpr = const.mods.mask_mod is None  # or else that hides what they would
    first_key, last_key = visible_keys(
        position, keys, task.request, scoring.tensors, const, bounded
    )
    first_head = task.block * tile.heads
    head = first_head
    if tile.heads > 1:
        head = (head + row - quotient(row, tile.heads) * tile.heads)[:, None]
    request = task.request
    if tile.kind == "packed" and not tile.paired:
        # To the mask, the queries of a shared prefix all stand at its end. They see all of it.
        member = task.token * tile.heads + row
        shared = tl.where(task.covers == SHARED_KEYS, 1, 0)
        position += (tl.load(call.plan.positions + member) - position) * shared
        if tile.shares:
            request = (request + (tl.load(call.plan.requests + member) - request) * shared)[:, None]
    slopes = 0
    if scoring.alibi_slopes is not None:
        slopes = per_head(scoring.alibi_slopes + first_head, row, tile)
    elif scoring.request_slopes is not None and tile.shares:
        slopes = row.to(tl.float32) * 0.0
        for each in range(first_row, first_row + count):
            live = tl.minimum(each, task.tokens * tile.heads - 1)  # others may name any request
            member_of = tl.load(call.plan.requests + task.token * tile.heads + live)
            its = tl.where(task.covers == SHARED_KEYS, member_of, task.request) * const.q_heads
            slope = tl.load(scoring.request_slopes + its + first_head + each % tile.heads)
            own = row.to(tl.float32) == tl.cast(each, tl.float32)
            slopes = tl.where(own, slope.to(tl.float32), slopes)
    elif scoring.request_slopes is not None:
        slopes = per_head(
            scoring.request_slopes + task.request * const.q_heads + first_head, row, tile
        )
    return RowFacts(
        slopes,
        position.to(tl.float32),
        first_key.to(tl.float32),
        last_key.to(tl.float32),
        kv_head_of(row, tile, const).to(tl.float32),
        request,
        head,
        position[:, None],
    )


@triton.jit
def _load_rows(
    rows: Rows, call: Call, task: Task, first_row: tl.tensor, count: tl.constexpr,
    dim: tl.constexpr, gather: tl.constexpr, tile: tl.constexpr, const: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if (tile.kind == "packed" and not gather) or (tile.kind == "prefill" and not tile.slides):
        at = token_block(of_task(rows, task, tile), task, first_row, count, dim, tile)
        block = tl.load(at, boundary_check=(0,)).reshape(count, dim)
    else:
        token, head = locate_rows(call, task, first_row + tl.arange(0, count), tile)
        block = tl.load(row_at(rows, token, head)[:, None] + lanes(dim, const.upstream)[None, :])
    if const.registers and (tile.kind == "decode" or (tile.kind == "packed" and dim % 32)):
        # This sends a decode tile through the vector units, so that the cube waits for them. It
        # also ties the block to the other vectors of rows, or A5's compiler would try to split its
        # columns between those units: with an odd number of sixteens it gives up, and one idles.
        row = (first_row + tl.arange(0, count)).to(tl.float32)
        live = row[:, None] < tl.cast(task.tokens * tile.heads, tl.float32)
        block = tl.where(live, block, 0.0).to(block.dtype)
    return without_padding(block, dim)
