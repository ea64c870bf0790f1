"""Reads a plan back to the host, to see what each core will do. Not for use while serving."""

from collections.abc import Iterator
from typing import NamedTuple

from ascend_attn.device.plan.records import Portion, Task, read_wide_record
from ascend_attn.planning.plan import Plan


class Piece(NamedTuple):
    core: int
    tokens: tuple[int, ...]  # of q
    heads: range  # of q
    source: int  # the row of the block table, or the first key where keys are not paged
    kv_heads: range
    keys: range  # the first key of each tile of keys that its task needs
    steps: range  # its part of those tiles
    visits: int  # steps for each of those tiles, which divide the KV heads between them

    @property
    def reads(self) -> tuple[tuple[int, int], ...]:
        """The KV head and the first key of each tile that its steps read."""
        return tuple(
            (head, self.keys[step // self.visits])
            for step in self.steps
            for head in self.kv_heads[step % self.visits :: self.visits]
        )


def pieces(plan: Plan) -> Iterator[Piece]:
    const, buffers = plan.constants, plan.buffers
    members = buffers.members[:: const.packed_heads].tolist()
    for core, records in enumerate(buffers.portions.tolist()):
        for tile, record, queue in zip(const.tiles, records, buffers.queues, strict=True):
            portion = read_wide_record(Portion, record)
            for number in range(portion.first_task, portion.end_task):
                block, index = divmod(number, portion.tasks)
                task = read_wide_record(Task, queue[1 + index].tolist())
                begin = portion.begin if number == portion.first_task else 0
                end = portion.end if number == portion.end_task - 1 else task.steps
                head = block * tile.heads
                kv_heads = range(head // const.group, head // const.group + tile.kv_heads)
                first, count = task.first_tile, task.steps // tile.visits
                keys = range(first * const.keys, (first + count) * const.keys, const.keys)
                tokens = tuple(members[task.token : task.token + task.tokens])
                heads = range(head, head + tile.heads)
                steps = range(begin, end)
                yield Piece(core, tokens, heads, task.source, kv_heads, keys, steps, tile.visits)
