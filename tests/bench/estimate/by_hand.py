"""A schedule written by hand, whose cube and vector units count their turns in different loops."""

import torch

from ascend_attn.launch import Launch
from tests.bench.compiler.sample_kernels import meta
from tests.bench.simulator.faulty_kernels import BY_HAND

# isort: split
import triton
import triton.language as tl
import triton.language.extra.cann.extension as al

SIDE, SPAN, SLOTS = tl.constexpr(128), tl.constexpr(4), tl.constexpr(2)
SCORED, TAKEN = tl.constexpr(0), tl.constexpr(1)
PAGE = SIDE.value**2 * 2  # bytes of keys. Their scores take twice as many.


@triton.jit
def _tile(start, index, rows: tl.constexpr = SIDE):
    return start + (index * rows + tl.arange(0, rows)[:, None]) * SIDE + tl.arange(0, SIDE)[None, :]


@triton.jit(do_not_specialize=["items"])
def _sum_scores(q, k, ring, out, starts, ends, turns, items):
    core = tl.program_id(0)
    with al.scope(core_mode="cube"):
        queries = tl.load(_tile(q, 0))
        item, done = core * items, 0
        for turn in range(tl.load(turns + core)):
            first = tl.load(starts + item) + done
            left = tl.load(ends + item) - first
            al.sync_block_wait("vector", "cube", TAKEN, al.PIPE.PIPE_MTE2, al.PIPE.PIPE_S)
            for j in range(tl.minimum(left, SPAN)):
                scores = tl.dot(queries, tl.load(_tile(k, first + j)))
                tl.store(_tile(ring, (core * SLOTS + turn % SLOTS) * SPAN + j), scores)
            al.sync_block_set("cube", "vector", SCORED, al.PIPE.PIPE_FIX, al.PIPE.PIPE_S)
            item, done = item + (left <= SPAN), tl.where(left <= SPAN, 0, done + SPAN)
        for _ in range(SLOTS):
            al.sync_block_wait("vector", "cube", TAKEN, al.PIPE.PIPE_MTE2, al.PIPE.PIPE_S)
    with al.scope(core_mode="vector"):
        half, taken = al.sub_vec_id().to(tl.int32), 0
        for _ in range(SLOTS):
            al.sync_block_set("vector", "cube", TAKEN, al.PIPE.PIPE_MTE2, al.PIPE.PIPE_S)
        for own in range(core * items, (core + 1) * items):
            total, end = tl.zeros([SIDE // 2, SIDE], tl.float32), tl.load(ends + own)
            for page in range(tl.load(starts + own), end, SPAN):
                al.sync_block_wait("cube", "vector", SCORED, al.PIPE.PIPE_FIX, al.PIPE.PIPE_S)
                for i in range(tl.minimum(end - page, SPAN)):
                    slot = (core * SLOTS + taken % SLOTS) * SPAN + i
                    total += tl.load(_tile(ring, 2 * slot + half, SIDE // 2))
                al.sync_block_set("vector", "cube", TAKEN, al.PIPE.PIPE_MTE2, al.PIPE.PIPE_S)
                taken += 1
            tl.store(_tile(out, 2 * own + half, SIDE // 2), total)


def sum_scores(work, pages=4096):
    """`work` has equally many items for each core. An item is a range of the cache's `pages`."""
    items = [item for core in work for item in core]
    starts, ends = [item.start for item in items], [item.stop for item in items]
    turns = [sum(len(item[:: SPAN.value]) for item in core) for core in work]
    lists = [torch.tensor(each, dtype=torch.int32) for each in (starts, ends, turns)]
    ring, out = (meta(count, 128, 128, dtype=torch.float32) for count in (960, len(items)))
    args = meta(128, 128), meta(pages, 128, 128), ring, out, *lists, len(work[0])
    return Launch(_sum_scores, (len(work),), args, BY_HAND)
