"""The launch after attention: joins pieces by log-sum-exp, and zeroes the rows of no sequence.

Each vector unit revisits the pieces of its own core. All the cores that hold a piece of a task
divide its rows between them, so the more a task was cut, the more cores join it.
"""

import triton
import triton.language as tl

from ascend_attn.device import softmax
from ascend_attn.device.blocks import lanes, side
from ascend_attn.device.plan import records
from ascend_attn.device.plan.records import (
    ALL_KEYS,
    LSE_LANES,
    OWN_KEYS,
    RECORD,
    SHARED_KEYS,
    Buffers,
    Portion,
    Task,
)
from ascend_attn.device.softmax import Softmax
from ascend_attn.device.tensors import Output, Rows, store_output, store_tokens
from ascend_attn.launch import profiled_as


@triton.jit(
    repr=profiled_as("join"),
    do_not_specialize=("out", "out_token", "out_head", "lse", "tokens", "capacity"),
)
def join_kernel(
    out: tl.tensor, out_token: int, out_head: int, lse: tl.tensor, tokens: int,
    plan: Buffers, capacity: int, const: tl.constexpr,
) -> None:  # fmt: skip
    output = Output(Rows(out, out_token, out_head), lse, tokens)
    for shape in tl.static_range(len(const.tiles)):
        portion = records.portion_at(plan.portions, tl.program_id(0) // 2, shape, const)
        first_task, end_task = records.tasks_of(portion)
        if first_task < end_task:
            _join_portion(output, plan, capacity, records.load_portion(portion), shape, const)
    gaps = tl.load(plan.gaps)
    for gap in range(1, gaps + 1):
        at = plan.gaps + gap * RECORD
        _zero(output, tl.load(at), tl.load(at + 1), const)
    _zero(output, tl.load(plan.gaps + 1), tokens, const)


@triton.jit
def _join_portion(
    output: Output,
    plan: Buffers,
    capacity: tl.tensor,
    portion: Portion,
    shape: tl.constexpr,
    const: tl.constexpr,
) -> None:
    tile: tl.constexpr = const.tiles[shape]
    queue = records.queue_at(plan.queues, capacity, shape)
    # Where no task has a workspace row, all but the first and the last are finished already.
    stride = tl.where(
        portion.uses_workspace != 0, 1, tl.maximum(portion.end_task - portion.first_task - 1, 1)
    )
    for index in range(portion.first_task, portion.end_task, stride):
        task = records.load_task(queue, portion, index, tile)
        holders = _holders(task, portion.steps, tile, const)
        if (task.covers != SHARED_KEYS) & ((task.workspace_row >= 0) | (holders[1] > holders[0])):
            worker = 2 * (portion.order - holders[0]) + tl.program_id(0) % 2
            workers = 2 * (holders[1] - holders[0] + 1)
            jobs = task.tokens * (tile.heads // const.join_heads)
            if tile.joined > 0 and (tile.kind == "prefill" or task.covers == ALL_KEYS):
                for token in range(worker * tile.joined, tile.tokens, workers * tile.joined):
                    _join_tokens(output, plan, task, holders, token, tile, const)
            elif const.joins_rows and (task.covers == ALL_KEYS) & _many(task, workers, tile):
                for row in range(worker, task.tokens * tile.heads, workers):
                    _join_row(output, plan, task, holders, row, tile, const)
            elif not tile.direct and (workers == 2) & (task.covers == ALL_KEYS):
                for job in range(worker, jobs, 2):
                    _copy_heads(output, plan, task, job * const.join_heads, tile, const)
            else:
                for job in range(worker, jobs, workers):
                    first = job * const.join_heads
                    _join_heads(output, plan, capacity, task, holders, first, tile, const)


@triton.jit
def _many(task: Task, workers: tl.tensor, tile: tl.constexpr) -> tl.tensor:
    """Whether joining row by row is quicker. A row takes about as long as four pieces."""
    return 8 * tl.cdiv(task.tokens * tile.heads, workers) < workers


@triton.jit
def _join_tokens(
    output: Output,
    plan: Buffers,
    task: Task,
    holders: tl.tuple,
    first: tl.tensor,
    tile: tl.constexpr,
    const: tl.constexpr,
) -> None:
    """Some tokens of a tall tile."""
    row = first * tile.heads + lanes(tile.joined * tile.heads, const.upstream)
    live = records.live_rows(task, row, output.tokens, tile)
    state = softmax.start(row.shape[0], const.v_head_dim, const.upstream)
    values, lse = softmax.finish(_add_pieces(state, plan, task, holders, row, live, tile, const))
    if not tile.slides:
        store_tokens(output, task, first * tile.heads, values, lse, tile, const)
    else:
        token = records.tile_origin(task, output.tokens, tile) + row
        store_output(output, token, task.block, values, lse, live, const)


@triton.jit
def _join_heads(
    output: Output,
    plan: Buffers,
    capacity: tl.tensor,
    task: Task,
    holders: tl.tuple,
    first_row: tl.tensor,
    tile: tl.constexpr,
    const: tl.constexpr,
) -> None:
    """Some heads of one token, and their part of a shared prefix."""
    lane = lanes(const.join_heads, const.upstream)
    token, head = _token_and_head(task, first_row, output.tokens, tile)
    state = softmax.start(lane.shape[0], const.v_head_dim, const.upstream)
    state = _add_pieces(state, plan, task, holders, first_row + lane, None, tile, const)
    if task.covers == OWN_KEYS:
        shape: tl.constexpr = const.prefix_shape
        tall: tl.constexpr = const.tiles[shape]
        steps = records.load_portion(
            records.portion_at(plan.portions, tl.program_id(0) // 2, shape, const)
        ).steps
        member = tl.load(plan.prefixes + task.source * RECORD + 1) + first_row // tile.heads
        first = tl.load(plan.prefixes + task.source * RECORD)
        index = tl.load(plan.prefixes + first * RECORD + 2) + member // tall.tokens
        prefix = records.load_task_of_block(
            records.queue_at(plan.queues, capacity, shape), steps, index, head // tall.heads, tall
        )
        row = member % tall.tokens * tall.heads + head % tall.heads + lane
        prefix_holders = _holders(prefix, steps, tall, const)
        state = _add_pieces(state, plan, prefix, prefix_holders, row, None, tall, const)
    values, lse = softmax.finish(state)
    store_output(output, token, head + lane, values, lse, None, const)


@triton.jit
def _join_row(
    output: Output, plan: Buffers, task: Task, holders: tl.tuple, row: tl.tensor,
    tile: tl.constexpr, const: tl.constexpr,
) -> None:  # fmt: skip
    """One row of a task that was cut into many pieces, all at once."""
    lane = tl.arange(0, 1)
    own, own_lse = _load_partial(
        plan, records.piece_row(task, holders[0], True, tile, const) + row + lane, None, const
    )
    second = records.piece_row(task, holders[0] + 1, False, tile, const) + row
    count = holders[1] - holders[0]
    values = _load_pieces(plan.partial, second, count, const.v_head_dim, tile, const)
    lse = softmax.row_max(
        _load_pieces(plan.partial_lse, second, count, LSE_LANES, tile, const), False
    )
    lse = tl.where(
        tl.arange(0, const.cores).to(tl.float32) < count.to(tl.float32), lse, float("-inf")
    )
    state = softmax.add_result(softmax.combine(values, lse), own, own_lse)
    values, lse = softmax.finish(state)
    token, head = _token_and_head(task, row, output.tokens, tile)
    store_output(output, token, head + lane, values, lse, None, const)


@triton.jit
def _copy_heads(
    output: Output,
    plan: Buffers,
    task: Task,
    first_row: tl.tensor,
    tile: tl.constexpr,
    const: tl.constexpr,
) -> None:
    """Some heads of one token, of a task that is finished but for being in the workspace."""
    lane = lanes(const.join_heads, const.upstream)
    rows = records.piece_row(task, 0, True, tile, const) + first_row + lane
    values, lse = _load_partial(plan, rows, None, const)
    token, head = _token_and_head(task, first_row, output.tokens, tile)
    store_output(output, token, head + lane, values, lse, None, const)


@triton.jit
def _token_and_head(task: Task, row: tl.tensor, tokens: tl.tensor, tile: tl.constexpr) -> tl.tuple:
    token = tl.minimum(task.token + row // tile.heads, tokens - 1)
    return token, task.block * tile.heads + row % tile.heads


@triton.jit
def _holders(task: Task, steps: tl.tensor, tile: tl.constexpr, const: tl.constexpr) -> tl.tuple:
    """The first and the last portion that hold a piece of a task."""
    total = steps * tile.blocks
    first = records.portion_holding(task.start, total, const.cores)
    return first, records.portion_holding(records.last_step(task), total, const.cores)


@triton.jit
def _add_pieces(
    state: Softmax,
    plan: Buffers,
    task: Task,
    holders: tl.tuple,
    row: tl.tensor,
    live: tl.tensor,
    tile: tl.constexpr,
    const: tl.constexpr,
) -> Softmax:
    for order in range(holders[0], holders[1] + 1):
        rows = records.piece_row(task, order, order == holders[0], tile, const) + row
        values, lse = _load_partial(plan, rows, live, const)
        state = softmax.add_result(state, values, lse)
    return state


@triton.jit
def _load_pieces(
    part: tl.tensor, row: tl.tensor, count: tl.tensor,
    dim: tl.constexpr, tile: tl.constexpr, const: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """One row of each piece but the first, which lie evenly apart, and then zeros."""
    sizes: tl.constexpr = (const.cores, dim)
    strides = (2 * tile.rows * dim, 1)
    block = tl.make_block_ptr(part + row * dim, (count, dim), strides, (0, 0), sizes, (1, 0))
    return tl.load(block, boundary_check=(0,), padding_option="zero")


@triton.jit
def _load_partial(plan: Buffers, rows: tl.tensor, live: tl.tensor, const: tl.constexpr) -> tl.tuple:
    columns = lanes(const.v_head_dim, const.upstream)[None, :]
    values = tl.load(plan.partial + rows[:, None] * const.v_head_dim + columns, mask=live)
    at = plan.partial_lse + rows[:, None] * LSE_LANES + tl.arange(0, LSE_LANES)[None, :]
    return values, softmax.row_max(tl.load(at, mask=live), const.upstream)


@triton.jit
def _zero(output: Output, first: tl.tensor, end: tl.tensor, const: tl.constexpr) -> None:
    for token in range(first + tl.program_id(0), tl.minimum(end, output.tokens), 2 * const.cores):
        lane = lanes(const.zeroed_heads, const.upstream)
        zeros = tl.zeros([lane.shape[0], side(const.v_head_dim, const.upstream)], tl.float32)
        nothing = tl.full(lane.shape, float("-inf"), tl.float32)
        for head in range(0, const.q_heads, const.zeroed_heads):
            store_output(output, token, head + lane, zeros, nothing, None, const)
