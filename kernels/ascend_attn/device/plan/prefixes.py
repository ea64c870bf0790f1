"""Finds the rows of the block table that begin with the same pages.

Each row's page at depths 1, 2, 4 and so on is compared with those of all other rows. A row takes
the depth at which sharing saves most, and as its leader the first row with the same page there.
The two are then compared page by page, so a probe is only ever a hint. Rows with the same leader
and depth form a group. The numbers are float32 because Ascend compares only floats in vectors.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ascend_attn.device.blocks import copy_aligned, load_run, pick, put
from ascend_attn.device.plan.batch import BLOCK, Batch, Sequence, load_sequence
from ascend_attn.launch import profiled_as
from ascend_attn.layers.shard import held_keys

SHARING_ROWS = tl.constexpr(1024)  # later rows share nothing
MATCHED_ROWS = tl.constexpr(8)  # that a program matches at once
_LEVELS = tl.constexpr(16)
NO_RANK = tl.constexpr(1 << 24)  # above the rank of any row
_PAGES = tl.constexpr(512)  # that are compared at once


class Matches(NamedTuple):
    """Vectors over the rows of the batch."""

    rank: Any  # group * SHARING_ROWS + row, or NO_RANK
    pages: Any  # in common with the leader
    tokens: Any


class Table(NamedTuple):
    pointer: Any
    stride: Any  # int64


class Hints(NamedTuple):
    """For each of some rows, the best of its probes."""

    group: Any  # leader * _LEVELS + level, or -1
    size: Any  # rows with the same page there


@triton.jit(
    repr=profiled_as("plan_prefixes"),
    do_not_specialize=(
        "cu_seqlens_q", "lengths", "tokens", "max_keys", "rows", "block_table", "table_stride",
    )
)  # fmt: skip
def match_kernel(
    cu_seqlens_q: tl.tensor, lengths: tl.tensor, tokens: int, max_keys: int, rows: int,
    block_table: tl.tensor, table_stride: int, matches: tl.tensor, const: tl.constexpr,
) -> None:  # fmt: skip
    batch = Batch(cu_seqlens_q, lengths, tokens, max_keys, rows)
    table = Table(block_table, tl.cast(table_stride, tl.int64))
    lane = tl.arange(0, MATCHED_ROWS)
    for first in range(tl.program_id(0) * MATCHED_ROWS, rows, tl.num_programs(0) * MATCHED_ROWS):
        hints = _probe(batch, table, first, const)
        ranks = tl.full([MATCHED_ROWS], NO_RANK, tl.float32)
        common = tl.zeros([MATCHED_ROWS], tl.float32)
        queries = tl.zeros([MATCHED_ROWS], tl.float32)
        end = tl.where(tl.max(hints.group, 0) < 0.0, first, tl.minimum(first + MATCHED_ROWS, rows))
        for row in range(first, end):
            group = pick(hints.group, row - first).to(tl.int32)
            if group >= 0:
                sequence = load_sequence(batch, row, const)
                limit = _shareable_keys(sequence, const) // const.page_size
                pages = _common_pages(table, row, group // _LEVELS, limit)
                size = pick(hints.size, row - first)
                # A row stays out of a group that cannot pay, even with one token in each row.
                may_pay = pays(size, size.to(tl.int32), pages, const)
                stays = may_pay & (pages >= 1 << group % _LEVELS)
                rank = tl.where(stays, group * SHARING_ROWS + row, NO_RANK)
                ranks = put(ranks, row - first, rank)
                common = put(common, row - first, pages)
                queries = put(queries, row - first, tl.where(stays, sequence.tokens, 0))
        tl.store(matches + first + lane, copy_aligned(ranks, rows))
        tl.store(matches + SHARING_ROWS + first + lane, copy_aligned(common, rows))
        tl.store(matches + 2 * SHARING_ROWS + first + lane, copy_aligned(queries, rows))


@triton.jit
def load_matches(matches: tl.tensor, rows: tl.tensor) -> Matches:
    row = tl.arange(0, SHARING_ROWS)
    return Matches(
        tl.load(matches + row, mask=row < rows, other=NO_RANK),
        tl.load(matches + SHARING_ROWS + row, mask=row < rows, other=0.0),
        tl.load(matches + 2 * SHARING_ROWS + row, mask=row < rows, other=0.0),
    )


@triton.jit
def pays(size: tl.tensor, tokens: tl.tensor, pages: tl.tensor, const: tl.constexpr) -> tl.tensor:
    """Whether `size` rows with so many tokens gain by crossing a prefix together."""
    # In steps of a decode tile: a step of the tall tile costs one and a half, and the join costs
    # one for each row, and four at least.
    tiles = tl.cdiv(tokens, const.tiles[const.prefix_shape].tokens)
    return (size - 1.5 * tiles) * (pages * (const.page_size // const.keys)) > size + 4.0


@triton.jit
def _shareable_keys(sequence: Sequence, const: tl.constexpr) -> tl.tensor:
    """The keys before the first query, of a row whose queries fit one packed tile."""
    tokens = tl.cast(sequence.tokens, tl.float32)
    fits = (tokens > 0.0) & (tokens <= const.tiles[const.prefix_shape].tokens)
    return tl.where(fits, held_keys(sequence.position, const), 0)


@triton.jit
def _probe(batch: Batch, table: Table, first: tl.tensor, const: tl.constexpr) -> Hints:
    """Compares the rows from `first` on with each block of rows, as deep as any two agree.

    The blocks here have a column for each of those rows.
    """
    own_reach = _reach(batch, first, MATCHED_ROWS, const)
    deepest = tl.where(batch.rows > 1, tl.max(own_reach, 0).to(tl.int32), 0)
    own_rows = (first + tl.arange(0, MATCHED_ROWS)).to(tl.float32)
    levels = tl.arange(0, _LEVELS).to(tl.float32)[:, None]
    others = tl.zeros([_LEVELS, MATCHED_ROWS], tl.float32)  # rows with the same page
    leaders = others + own_rows[None, :]
    for block in range(0, tl.where(deepest >= const.page_size, batch.rows, 0), BLOCK):
        reach = _reach(batch, block, BLOCK, const)
        rows = (block + tl.arange(0, BLOCK)).to(tl.float32)[:, None]
        reach = tl.where(rows != own_rows[None, :], reach[:, None], 0.0)
        reach = tl.minimum(reach, own_reach[None, :], propagate_nan=tl.PropagateNan.ALL)
        level = 0
        while (level < _LEVELS) & (1 << level <= deepest // const.page_size):
            own = tl.max(_column(table, level, first, batch.rows, MATCHED_ROWS), 1)
            same = _column(table, level, block, batch.rows, BLOCK) == own[None, :]
            same &= reach >= tl.cast(const.page_size << level, tl.float32)
            count = tl.sum(tl.where(same, 1.0, 0.0), 0)
            leader = tl.min(tl.where(same, rows, SHARING_ROWS), 0)
            here = levels == tl.cast(level, tl.float32)
            others += tl.where(here, count[None, :], 0.0)
            leaders = tl.where(here & (leader[None, :] < leaders), leader[None, :], leaders)
            level = tl.where(tl.sum(count, 0) > 0.0, level + 1, _LEVELS)
    saved = others * tl.floor(tl.exp(levels * 0.6931472) + 0.5)  # times the depth
    best = (saved == tl.max(saved, 0)[None, :]) & (saved > 0.0)
    best = levels == tl.max(tl.where(best, levels, -1.0), 0)[None, :]
    groups = tl.sum(tl.where(best, leaders * _LEVELS + levels + 1.0, 0.0), 0) - 1.0
    return Hints(groups, tl.sum(tl.where(best, others, 0.0), 0) + 1.0)


@triton.jit
def _reach(batch: Batch, first: tl.tensor, count: tl.constexpr, const: tl.constexpr) -> tl.tensor:
    return _shareable_keys(load_sequence(batch, first, const, count), const).to(tl.float32)


@triton.jit
def _column(
    table: Table, level: tl.tensor, first: tl.tensor, rows: tl.tensor, count: tl.constexpr
) -> tl.tensor:
    """The page at a probe's depth for `count` rows, repeated along each row of the result."""
    top = table.pointer + (first * table.stride + (1 << level) - 1)
    block = tl.make_block_ptr(top, (rows - first, 1), (table.stride, 1), (0, 0), (count, 1), (1, 0))
    pages = tl.load(block, boundary_check=(0,), padding_option="zero")
    return tl.broadcast_to(pages, (count, MATCHED_ROWS)).to(tl.float32)


@triton.jit
def _common_pages(table: Table, row: tl.tensor, leader: tl.tensor, limit: tl.tensor) -> tl.tensor:
    common = limit
    page = tl.where(row == leader, limit, 0)
    while page < common:
        one = load_run(table.pointer + row * table.stride, page, limit, _PAGES)
        other = load_run(table.pointer + leader * table.stride, page, limit, _PAGES)
        index = (page + tl.arange(0, _PAGES)).to(tl.float32)
        differs = (one - other).to(tl.float32) != 0.0
        common = tl.min(tl.where(differs, index, limit.to(tl.float32)), 0).to(tl.int32)
        page += _PAGES
    return common
