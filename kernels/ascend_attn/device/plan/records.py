"""The records of a plan, and the arithmetic by which its readers agree on who does what.

A *task* is one tile of queries with the key tiles that it needs, and a *step* is one of those key
tiles for one KV head. The tasks of each tile shape stand in a *queue*, which is cut into one
*portion* of steps for each core. The part of a task inside one portion is a *piece*.

A queue stores only the tasks of the first block of heads. Those of each further block follow them,
and differ only in their heads.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ascend_attn.device.blocks import put

RECORD = tl.constexpr(16)  # int32 fields: one cache line, so no two cores ever write the same
LSE_LANES = tl.constexpr(8)  # a log-sum-exp is stored this wide, so that no store is narrow
_WORD = tl.constexpr(1 << 30)
_STORED = tl.constexpr(11)  # fields of a Task, the longest record
# Which keys of its sequence a task covers
ALL_KEYS, OWN_KEYS, SHARED_KEYS = tl.constexpr(0), tl.constexpr(1), tl.constexpr(-1)


class Buffers(NamedTuple):
    """The device memory that the planner leaves for the layers, and their workspace."""

    queues: Any  # records [tiles, 1 + capacity]: a Queue, then its Tasks
    portions: Any  # records [cores, tiles]
    gaps: Any  # records [1 + rows]: (count, start of the tail), then ranges of unowned tokens
    # int32 [members, packed_heads]: the tokens that packed tiles gather. First come all those of q
    # in order, and then those of each group that shares a prefix.
    members: Any
    positions: Any  # the same shape: the positions of the latter in their sequences
    requests: Any  # and their rows of the batch
    # records [rows]: the first row of a sharing row's group, the group's tokens before its own,
    # and, in that first row, the first task of the prefix
    prefixes: Any
    ramp: Any  # float32 [keys]: 0, 1, 2...
    partial: Any  # float32 [workspace rows, v_head_dim]: outputs of pieces, to be joined
    partial_lse: Any  # float32 [workspace rows, LSE_LANES]


class Queue(NamedTuple):
    """The counts are for one block of heads."""

    steps: Any  # int64
    tasks: Any
    uses_workspace: Any  # whether any task has a `workspace_row`


class Task(NamedTuple):
    start: Any  # int64: of its first step in the queue
    steps: Any
    token: Any  # its first token; in a packed tile, an index into `members`
    tokens: Any
    position: Any  # of its first token in the sequence
    source: Any  # its row of the block table, or its first key where keys are not paged
    keys: Any  # of the sequence, as far as this rank holds them
    first_tile: Any  # the key tile of its first step
    workspace_row: Any  # of its result, or -1 to go straight to the output
    covers: Any  # ALL_KEYS, OWN_KEYS or SHARED_KEYS
    request: Any  # its row of the batch
    # The rest is not stored.
    block: Any  # of heads
    uncut: Any  # 1 if it is never cut between cores


class Portion(NamedTuple):
    steps: Any  # the fields of the Queue, copied here to save a cache miss
    tasks: Any
    uses_workspace: Any
    first_task: Any
    end_task: Any
    begin: Any  # the step of the first task at which it begins
    end: Any  # and that of the last task before which it ends
    order: Any  # how many portions come before it


class Piece(NamedTuple):
    task: Task
    begin: Any  # its steps of that task
    end: Any
    order: Any  # of its portion


@triton.constexpr_function
def record_size(fields: int) -> int:
    return max(1 << (fields - 1).bit_length(), RECORD.value)


@triton.jit
def store_record(pointer: tl.tensor, record: tl.tuple) -> None:
    """In one DMA. Each scalar store would be one of its own, and wait for the one before."""
    vector = tl.zeros([record_size(len(record))], tl.int32)
    for field in tl.static_range(len(record)):
        vector = put(vector, field, record[field])
    tl.store(pointer + tl.arange(0, vector.shape[0]), vector)


@triton.jit
def store_wide_record(pointer: tl.tensor, record: tl.tuple) -> None:
    """A Queue, a Task or a Portion: its first field takes two words."""
    words: tl.tuple = ((record[0] % _WORD).to(tl.int32), (record[0] // _WORD).to(tl.int32))
    for field in tl.static_range(1, min(len(record), _STORED)):
        words += (record[field],)
    store_record(pointer, words)


@triton.jit
def _load_wide_record(at: tl.tensor, count: tl.constexpr) -> tl.tuple:
    fields: tl.tuple = (tl.load(at).to(tl.int64) + tl.load(at + 1).to(tl.int64) * _WORD,)
    for field in tl.static_range(2, count + 1):
        fields += (tl.load(at + field),)
    return fields


def read_wide_record(kind: Any, words: list[int]) -> Any:
    """The same, on the host."""
    return kind(words[0] + words[1] * _WORD.value, *words[2 : len(kind._fields) + 1])


@triton.jit
def queue_at(queues: tl.tensor, capacity: tl.tensor, shape: tl.tensor) -> tl.tensor:
    return queues + shape * (capacity + 1) * RECORD


@triton.jit
def task_at(queue: tl.tensor, index: tl.tensor) -> tl.tensor:
    return queue + (index + 1) * RECORD


@triton.jit
def portion_at(
    portions: tl.tensor, core: tl.tensor, shape: tl.tensor, const: tl.constexpr
) -> tl.tensor:
    return portions + (core * len(const.tiles) + shape) * RECORD


@triton.jit
def load_queue(at: tl.tensor) -> Queue:
    return Queue(*_load_wide_record(at, 3))


@triton.jit
def load_portion(at: tl.tensor) -> Portion:
    return Portion(*_load_wide_record(at, 8))


@triton.jit
def tasks_of(portion: tl.tensor) -> tl.tuple:
    """`first_task` and `end_task`: all that a core needs to read of an empty Portion."""
    return tl.load(portion + 4), tl.load(portion + 5)


@triton.jit
def load_task(at: tl.tensor, queue: Queue | Portion, index: tl.tensor, tile: tl.constexpr) -> Task:
    return load_task_of_block(at, queue.steps, index % queue.tasks, index // queue.tasks, tile)


@triton.jit
def load_task_of_block(
    at: tl.tensor, queue_steps: tl.tensor, index: tl.tensor, block: tl.tensor, tile: tl.constexpr
) -> Task:
    start, steps, token, tokens, position, source, keys, first_tile, row, covers, request = (
        _load_wide_record(task_at(at, index), _STORED)
    )
    uncut = tl.where(steps <= tile.uncut_steps, 1, 0) if tile.uncut_steps > 0 else 0
    start += block * queue_steps
    return Task(
        start, steps, token, tokens, position, source, keys, first_tile, row, covers, request,
        block, uncut,
    )  # fmt: skip


@triton.jit
def load_piece(queue: tl.tensor, at: tl.tensor, index: tl.tensor, tile: tl.constexpr) -> Piece:
    """What the portion `at` holds of task `index`."""
    portion = load_portion(at)
    task = load_task(queue, portion, index, tile)
    begin = tl.where(index == portion.first_task, portion.begin, 0)
    end = tl.where(index == portion.end_task - 1, portion.end, task.steps)
    return Piece(task, begin, end, portion.order)


@triton.jit
def portion_start(order: tl.tensor, total: tl.tensor, cores: tl.constexpr) -> tl.tensor:
    """Portions differ by at most one step, and the longer ones come first."""
    return order * (total // cores) + tl.minimum(order, total % cores)


@triton.jit
def portion_holding(step: tl.tensor, total: tl.tensor, cores: tl.constexpr) -> tl.tensor:
    """The inverse of `portion_start`."""
    short = total // cores
    longer = total % cores
    return tl.maximum(step // (short + 1), (step - longer) // tl.maximum(short, 1)).to(tl.int32)


@triton.jit
def last_step(task: Task) -> tl.tensor:
    """The step that decides the last portion of a task. An uncut task follows its first step."""
    return task.start + (task.steps - 1) * (1 - task.uncut)


@triton.jit
def piece_row(
    task: Task, order: tl.tensor, first: tl.tensor, tile: tl.constexpr, const: tl.constexpr
) -> tl.tensor:
    """The workspace row for the piece of a task in portion `order`.

    A task's own rows, if it has any, take its first piece. Only the first and the last task of a
    portion can be cut, so two more tiles of rows for each portion suffice.
    """
    own = const.portion_rows + task.workspace_row + task.block * task.tokens * tile.heads
    portions = tile.portion_row + (2 * order + tl.where(first, 1, 0)) * tile.rows
    return tl.where(first & (task.workspace_row >= 0), own, portions)


@triton.jit
def tile_origin(task: Task, tokens: tl.tensor, tile: tl.constexpr) -> tl.tensor:
    """The token in a tile's first row. A prefill tile may slide back to stay inside q."""
    origin = task.token
    if tile.slides:
        origin = tl.maximum(tl.minimum(origin, tokens - tile.tokens), 0)
    return origin


@triton.jit
def live_rows(task: Task, row: tl.tensor, tokens: tl.tensor, tile: tl.constexpr) -> tl.tensor:
    """A mask [rows, 1] of the rows of a tile that belong to its task."""
    first = task.token - tile_origin(task, tokens, tile)
    live = row[:, None] < first + task.tokens * tile.heads
    if tile.slides:  # otherwise the compiler must see that a store starts at the first row
        live &= row[:, None] >= first
    return live
