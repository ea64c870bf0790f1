"""Cuts each queue into even portions: every core finds the tasks of its own."""

import triton
import triton.language as tl

from ascend_attn.device.plan.records import (
    Buffers,
    Portion,
    Queue,
    last_step,
    load_queue,
    load_task,
    portion_at,
    portion_start,
    queue_at,
    store_wide_record,
)
from ascend_attn.launch import profiled_as


@triton.jit(repr=profiled_as("plan_portions"), do_not_specialize=("capacity",))
def portion_kernel(plan: Buffers, capacity: int, const: tl.constexpr) -> None:
    # Each queue's longer portions go to the cores after those that got the previous queue's.
    order = tl.program_id(0)
    for shape in tl.static_range(len(const.tiles)):
        total = _cut(plan, capacity, order, shape, const)
        order = (order + const.cores - (total % const.cores).to(tl.int32)) % const.cores


@triton.jit
def _cut(
    plan: Buffers, capacity: tl.tensor, order: tl.tensor, shape: tl.constexpr, const: tl.constexpr
) -> tl.tensor:
    """Store this core's portion of a queue, and return the steps of the whole queue."""
    tile: tl.constexpr = const.tiles[shape]
    at = queue_at(plan.queues, capacity, shape)
    queue = load_queue(at)
    total = queue.steps * tile.blocks
    start = portion_start(order, total, const.cores)
    end = portion_start(order + 1, total, const.cores)
    first_task = _tasks_before(at, queue, start, True, tile)
    end_task = tl.where(end > start, _tasks_before(at, queue, end, False, tile), first_task)
    begin = 0
    stop = 0
    if first_task < end_task:
        begin = tl.maximum(start - load_task(at, queue, first_task, tile).start, 0).to(tl.int32)
        last = load_task(at, queue, end_task - 1, tile)
        stop = tl.minimum(end - last.start, last.steps).to(tl.int32)
        stop = tl.where(last.uncut != 0, last.steps, stop)
    portion = Portion(
        queue.steps, queue.tasks, queue.uses_workspace, first_task, end_task, begin, stop, order
    )
    store_wide_record(portion_at(plan.portions, tl.program_id(0), shape, const), portion)
    return total


@triton.jit
def _tasks_before(
    at: tl.tensor, queue: Queue, step: tl.tensor, wholly: tl.constexpr, tile: tl.constexpr
) -> tl.tensor:
    """How many tasks end, or else start, before a step. A binary search."""
    low = 0
    high = queue.tasks * tile.blocks
    while low < high:
        middle = (low + high) // 2
        task = load_task(at, queue, middle, tile)
        before = (last_step(task) if wholly else task.start) < step
        low = tl.where(before, middle + 1, low)
        high = tl.where(before, high, middle)
    return low
