"""Decides which of the matched rows share their prefix, and enters them in the plan.

Rows are admitted by rank, which is group by group, for as long as the workspace has room. Each
token of theirs has a *slot*: its place in that order. It takes two places in the workspace, one for
its result over the prefix and one for that over its own keys.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ascend_attn.device.blocks import lanes
from ascend_attn.device.plan.batch import Batch, Sequence
from ascend_attn.device.plan.choice import room_wanted
from ascend_attn.device.plan.prefixes import NO_RANK, SHARING_ROWS, Matches, load_matches, pays
from ascend_attn.device.plan.records import RECORD, Buffers, store_record


class Admitted(NamedTuple):
    matches: Matches  # with 0 tokens for the other rows
    end: Any  # the lowest rank that is left out
    slots: Any


class Group(NamedTuple):
    number: Any
    first_row: Any
    first_slot: Any
    tokens: Any
    keys: Any  # of its prefix, or 0 if sharing would not pay


@triton.jit
def admit(matches: tl.tensor, batch: Batch, room: tl.tensor, const: tl.constexpr) -> Admitted:
    """Leaves room for the packed tiles of the matched rows that stay out: those save more."""
    found = load_matches(matches, batch.rows)
    shared, alone = 2.0 * found.tokens, room_wanted(found.tokens, batch.tokens, const)
    end = tl.cast(NO_RANK, tl.int32)
    if tl.sum(shared, 0) > room:
        step = end // 2
        end = 0
        while step > 0:
            wanted = tl.sum(tl.where(_below(found.rank, end + step), shared, alone), 0)
            end += tl.where(wanted <= room, step, 0)
            step //= 2
    tokens = tl.where(_below(found.rank, end), found.tokens, 0.0)
    return Admitted(Matches(found.rank, found.pages, tokens), end, tl.sum(tokens, 0).to(tl.int32))


@triton.jit
def room_spared(admitted: Admitted, row: tl.tensor, batch: Batch, const: tl.constexpr) -> tl.tensor:
    """What the admitted rows before `row` would have wanted if they had no slots."""
    wanted = room_wanted(admitted.matches.tokens, batch.tokens, const)
    earlier = _below(tl.arange(0, SHARING_ROWS).to(tl.float32), row)
    return tl.sum(tl.where(earlier, wanted, 0.0), 0).to(tl.int32)


@triton.jit
def no_group() -> Group:
    none = tl.cast(-1, tl.int32)
    return Group(none, none, none, none, none)


@triton.jit
def group_of(admitted: Admitted, rank: tl.tensor, const: tl.constexpr) -> tl.tuple:
    """A row's group, and the slot of the row's first token."""
    ranks, pages, tokens = admitted.matches
    lowest = rank // SHARING_ROWS * SHARING_ROWS
    earlier = _below(ranks, lowest)
    member = _below(ranks, tl.minimum(lowest + SHARING_ROWS, admitted.end)) & ~earlier
    size = tl.sum(tl.where(member, 1.0, 0.0), 0)
    total = tl.sum(tl.where(member, tokens, 0.0), 0).to(tl.int32)
    common = tl.min(tl.where(member, pages, 1e9), 0).to(tl.int32)
    group = Group(
        rank // SHARING_ROWS,
        tl.min(tl.where(member, ranks, 1e9), 0).to(tl.int32) - lowest,
        tl.sum(tl.where(earlier, tokens, 0.0), 0).to(tl.int32),
        total,
        tl.where(pays(size, total, common, const), common * const.page_size, 0),
    )
    return group, tl.sum(tl.where(_below(ranks, rank), tokens, 0.0), 0).to(tl.int32)


@triton.jit
def enter(
    plan: Buffers, group: Group, slot: tl.tensor, sequence: Sequence, task: tl.tensor,
    max_tokens: tl.tensor, const: tl.constexpr,
) -> None:  # fmt: skip
    """Store a row's tokens as members. If it is the first row, `task` starts the group's prefix."""
    record = (group.first_row, slot - group.first_slot, task)
    store_record(plan.prefixes + sequence.source * RECORD, record)
    for token in range(sequence.tokens):
        member = max_tokens + slot + token
        row = member * const.packed_heads + lanes(const.packed_heads, const.upstream)
        tl.store(plan.members + row, sequence.token + token)
        tl.store(plan.positions + row, sequence.position + token)
        tl.store(plan.requests + row, sequence.row)


@triton.jit
def _below(values: tl.tensor, limit: tl.tensor) -> tl.tensor:
    return values < tl.cast(limit, tl.float32)
