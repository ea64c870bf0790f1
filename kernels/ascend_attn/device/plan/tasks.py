"""Turns the batch into tasks. Each program lists those of one *slice* of the rows.

No program waits for another, so each must know what the rows before its slice add to the lists. In
a small batch it counts that itself. In a large one, an earlier launch has counted each slice. The
last program has no slice, and stores the totals.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ascend_attn.device.plan import groups
from ascend_attn.device.plan.batch import BLOCK, Batch, Sequence, load_sequence
from ascend_attn.device.plan.choice import choose_tile, room_wanted
from ascend_attn.device.plan.counts import Counts, load_counts, no_counts, store_counts
from ascend_attn.device.plan.prefixes import SHARING_ROWS
from ascend_attn.device.plan.records import (
    ALL_KEYS,
    OWN_KEYS,
    RECORD,
    SHARED_KEYS,
    Buffers,
    Queue,
    Task,
    queue_at,
    store_record,
    store_wide_record,
    task_at,
)
from ascend_attn.launch import profiled_as
from ascend_attn.layers.mask import visible_keys

# What a launch does
COUNT, LIST, COUNT_AND_LIST = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


class Lists(NamedTuple):
    plan: Buffers
    capacity: Any
    stores: Any  # false for rows that are only counted
    tensors: Any  # for the user's bounds


class Work(NamedTuple):
    """Queries that become tasks: those of a sequence, or those of a group over its prefix."""

    sequence: Sequence
    skipped_keys: Any
    workspace: Any  # the place of the first one, in tokens, or -1
    covers: Any


@triton.jit(
    repr=profiled_as("plan_tasks"),
    do_not_specialize=(
        "cu_seqlens_q", "lengths", "tokens", "max_keys", "rows", "capacity", "max_tokens", "room",
        "job",
    )
)  # fmt: skip
def list_kernel(
    cu_seqlens_q: tl.tensor, lengths: tl.tensor, tokens: int, max_keys: int, rows: int,
    matches: tl.tensor, slice_counts: tl.tensor, plan: Buffers, capacity: int, max_tokens: int,
    room: int, job: int, tensors: tl.tuple, const: tl.constexpr,
) -> None:  # fmt: skip
    """`room` is the workspace for results, in tokens."""
    batch = Batch(cu_seqlens_q, lengths, tokens, max_keys, rows)
    slices = tl.num_programs(0) - 1
    first = tl.program_id(0) * rows // slices
    end = tl.minimum((tl.program_id(0) + 1) * rows // slices, rows)
    start = tl.where(job == COUNT_AND_LIST, 0, first)
    counts = no_counts(const)
    if job == LIST:
        counts = load_counts(slice_counts, const)
    covered, used = _sum_up(Batch(cu_seqlens_q, lengths, tokens, max_keys, start), const)
    if matches is not None:
        admitted = groups.admit(matches, batch, room, const)
        used += 2 * admitted.slots - groups.room_spared(admitted, start, batch, const)
        group, slot = groups.no_group(), 0

    for row in range(start, end):
        lists = Lists(plan, capacity, (job != COUNT) & (row >= first), tensors)
        sequence = load_sequence(batch, row, const)
        if sequence.tokens > 0:
            wanted = room_wanted(sequence.tokens, tokens, const)
            place, taken = used, wanted
            shared = 0  # keys that it leaves to its group
            if matches is not None:
                rank = tl.load(matches + tl.minimum(row, SHARING_ROWS - 1)).to(tl.int32)
                if (rank < admitted.end) & (row < SHARING_ROWS):
                    if rank // SHARING_ROWS != group.number:
                        group, slot = groups.group_of(admitted, rank, const)
                    counts = _share(lists, counts, group, slot, sequence, max_tokens, const)
                    place, taken, shared = admitted.slots + slot, 0, group.keys
                    slot += sequence.tokens
            used += taken
            # Offsets fall back in some forms of padding, and a token has only one owner.
            if sequence.token >= covered:
                full = (wanted > 0) & (place + wanted > room)
                joined = (shared > 0) | ((wanted > 0) & ~full)
                covers = tl.where(shared > 0, OWN_KEYS, ALL_KEYS)
                work = Work(sequence, shared, tl.where(joined, place, -1), covers)
                shape = choose_tile(sequence.tokens, shared > 0, full, tokens, const)
                counts = Counts(
                    _add_gap(lists, counts.gaps, covered, sequence.token),
                    _add_work(lists, counts.queues, shape, work, const),
                )
            covered = tl.maximum(covered, sequence.token + sequence.tokens)

    if job == COUNT:
        store_counts(slice_counts, counts, const)
    elif tl.program_id(0) == slices:
        store_record(plan.gaps, (counts.gaps, covered))
        for each in tl.static_range(len(const.tiles)):
            store_wide_record(queue_at(plan.queues, capacity, each), counts.queues[each])


@triton.jit
def _sum_up(batch: Batch, const: tl.constexpr) -> tl.tuple:
    """The token after those of all rows, and the room that they want."""
    covered = 0
    wanted = 0
    for block in range(0, batch.rows, BLOCK):
        rows = load_sequence(batch, block, const, BLOCK)
        queries = rows.tokens.to(tl.float32)
        ends = tl.where(queries > 0.0, rows.token.to(tl.float32) + queries, 0.0)
        covered = tl.maximum(covered, tl.max(ends, 0).to(tl.int32))
        wanted += tl.sum(room_wanted(queries, batch.tokens, const), 0).to(tl.int32)
    return covered, wanted


@triton.jit
def _share(
    lists: Lists,
    counts: Counts,
    group: groups.Group,
    slot: tl.tensor,
    sequence: Sequence,
    max_tokens: tl.tensor,
    const: tl.constexpr,
) -> Counts:
    """Enter a row in its group, if that pays. The first row lists the tasks of the prefix."""
    shape: tl.constexpr = const.prefix_shape
    if group.keys > 0:
        if lists.stores:
            task = Queue(*counts.queues[shape]).tasks
            groups.enter(lists.plan, group, slot, sequence, task, max_tokens, const)
        if slot == group.first_slot:
            token, end = max_tokens + slot, group.keys * const.mask.shard.ranks
            prefix = Sequence(token, group.tokens, end, group.keys, sequence.source, sequence.row)
            work = Work(prefix, 0, slot, SHARED_KEYS)
            counts = Counts(counts.gaps, _add_work(lists, counts.queues, shape, work, const))
    return counts


@triton.jit
def _add_gap(lists: Lists, gaps: tl.tensor, first: tl.tensor, end: tl.tensor) -> tl.tensor:
    if first < end:
        gaps += 1
        if lists.stores:
            store_record(lists.plan.gaps + gaps * RECORD, (first, end))
    return gaps


@triton.jit
def _add_work(
    lists: Lists, queues: tl.tuple, chosen: tl.tensor, work: Work, const: tl.constexpr
) -> tl.tuple:
    longer: tl.tuple = ()
    for shape in tl.static_range(len(const.tiles)):
        queue = Queue(*queues[shape])
        if chosen == shape:
            # A loop for each case, or the compiler would leave all of a store's work inside it.
            if lists.stores:
                at = queue_at(lists.plan.queues, lists.capacity, shape)
                queue = _add_tasks(at, queue, work, lists.tensors, shape, const)
            else:
                queue = _add_tasks(None, queue, work, lists.tensors, shape, const)
        longer += (queue,)
    return longer


@triton.jit
def _add_tasks(
    at: tl.tensor,
    queue: Queue,
    work: Work,
    tensors: tl.tuple,
    shape: tl.constexpr,
    const: tl.constexpr,
) -> Queue:
    """Cut the queries into tiles, and append a task for each. With `at` None, only count them."""
    tile: tl.constexpr = const.tiles[shape]
    sequence, skipped_keys, workspace, covers = work
    for done in range(0, sequence.tokens, tile.tokens):
        tokens = tl.minimum(sequence.tokens - done, tile.tokens)
        position = sequence.position + done
        first, _ = visible_keys(position, sequence.keys, sequence.row, tensors, const)
        _, last = visible_keys(position + tokens - 1, sequence.keys, sequence.row, tensors, const)
        if const.mask.key_bounds is not None:  # a task has one step at least, on a key that exists
            first = tl.minimum(first, sequence.keys - 1)
        first_tile = tl.maximum(first, skipped_keys) // const.keys
        steps = tl.maximum(last // const.keys - first_tile + 1, 1) * tile.visits
        offset = queue.steps + (1 if tile.tall else 0)
        if at is not None:
            task = Task(
                offset,
                steps,
                sequence.token + done,
                tokens,
                position,
                sequence.source,
                sequence.keys,
                first_tile,
                tl.where(workspace < 0, -1, (workspace + done) * const.q_heads),
                covers,
                sequence.row,
                0,
                0,
            )
            store_wide_record(task_at(at, queue.tasks), task)
        queue = Queue(
            offset + steps, queue.tasks + 1, tl.where(workspace < 0, queue.uses_workspace, 1)
        )
    return queue
