"""Operands that the cube cannot load by itself, which the vector units put in the ring for it."""

import triton
import triton.language as tl

from ascend_attn.device import units
from ascend_attn.device.attend.call import Call
from ascend_attn.device.attend.keys import KeyTile, load_tile, locate_keys
from ascend_attn.device.attend.pipelined.ring import block, slot_at, slot_if
from ascend_attn.device.attend.pipelined.rounds import Round
from ascend_attn.device.attend.queries import Queries, load_queries
from ascend_attn.device.plan.records import SHARED_KEYS
from ascend_attn.device.tensors import Cache


@triton.jit
def stage_queries(
    call: Call, round: Round, first_row: tl.tensor, tile: tl.constexpr, const: tl.constexpr
) -> tl.tensor:
    """Stage this unit's half of a piece's queries, and return the scale of their scores."""
    # Each branch has its own store: the compiler copies the result of an `if` element by element.
    may_gather: tl.constexpr = tile.kind == "packed" and not tile.paired and const.gathers
    if may_gather and round.piece.task.covers == SHARED_KEYS:
        scale = _copy_queries(call, round, first_row, True, tile, const)
    else:
        scale = _copy_queries(call, round, first_row, False, tile, const)
    return scale


@triton.jit
def _copy_queries(
    call: Call, round: Round, first_row: tl.tensor,
    shared_prefix: tl.constexpr, tile: tl.constexpr, const: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    rows: tl.constexpr = tile.rows // 2
    queries = load_queries(call, round.piece.task, first_row, rows, tile, const, shared_prefix)
    q_at, rope_at = _queries_at(call, round, first_row, tile, const)
    tl.store(block(q_at, const.head_dim, rows, const.head_dim), queries.q)
    if const.rope_dim > 0:
        tl.store(block(rope_at, const.rope_dim, rows, const.rope_dim), queries.rope)
    return queries.scale


@triton.jit
def staged_queries(
    call: Call, round: Round, first_row: tl.tensor,
    rows: tl.constexpr, tile: tl.constexpr, const: tl.constexpr,
) -> Queries:  # fmt: skip
    q_at, rope_at = _queries_at(call, round, first_row, tile, const)
    q = tl.load(block(q_at, const.head_dim, rows, const.head_dim))
    rope = 0
    if const.rope_dim > 0:
        rope = tl.load(block(rope_at, const.rope_dim, rows, const.rope_dim))
    return Queries(q, rope, 0)


@triton.jit
def _queries_at(
    call: Call, round: Round, row: tl.tensor, tile: tl.constexpr, const: tl.constexpr
) -> tl.tuple:
    """All rounds of a piece use one slot."""
    first = slot_if(call.ring.queries, const.ring.queries, round.index, round.steps > 0)
    return first + row * const.head_dim, first + tile.rows * const.head_dim + row * const.rope_dim


@triton.jit
def stage_tiles(
    call: Call, of_keys: Round, of_values: Round, tile: tl.constexpr, const: tl.constexpr
) -> None:
    """Cast this unit's half of each tile of a quantised cache, for two rounds.

    Keys and values alternate, since a store waits for the last one to the same tensor.
    """
    k = slot_at(call.ring.cast_k, const.ring.cast_k, of_keys.turn)
    v = slot_at(call.ring.cast_v, const.ring.cast_v, of_values.turn)
    for index in range(tl.maximum(of_keys.steps, of_values.steps) * tile.kv_heads):
        _stage_tile(call, of_keys, index, call.keys.k, k, const.head_dim, tile, const)
        _stage_tile(call, of_values, index, call.keys.v, v, const.v_head_dim, tile, const)


@triton.jit
def _stage_tile(
    call: Call, round: Round, index: tl.tensor, cache: Cache, slot: tl.tensor,
    dim: tl.constexpr, tile: tl.constexpr, const: tl.constexpr,
) -> None:  # fmt: skip
    if index < round.steps * tile.kv_heads:
        rows: tl.constexpr = const.keys // 2
        row = units.half() * rows
        step = round.step + index // tile.kv_heads
        at = locate_keys(call.keys, round.piece.task, step, index % tile.kv_heads, tile, const)
        at = KeyTile(at.page, at.slot + row, at.head, 0, 0, at.live - row)
        # An integer past the sequence's end is finite, so a weight of zero cancels it.
        stored = load_tile(cache, at, rows, dim, False, const)
        units.keep(stored, 2)
        target = block(slot + (index * const.keys + row) * dim, dim, rows, dim)
        tl.store(target, stored.to(slot.dtype.element_ty))


@triton.jit
def staged_tile(
    slot: tl.tensor, index: tl.tensor, dim: tl.constexpr, width: tl.constexpr, const: tl.constexpr
) -> tl.tensor:
    return tl.load(block(slot + index * const.keys * dim, dim, const.keys, width))
