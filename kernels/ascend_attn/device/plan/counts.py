"""What each slice of rows adds to the lists, so that later slices know where their entries go."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ascend_attn.device.blocks import pick
from ascend_attn.device.plan.records import Queue, record_size, store_record

SLICES = tl.constexpr(64)  # at most
_WORD = tl.constexpr(1 << 24)  # steps take two words, and each can be summed over all slices


class Counts(NamedTuple):
    gaps: Any
    queues: Any  # a Queue for each tile shape


@triton.constexpr_function
def counts_size(shapes: int) -> int:
    return record_size(1 + 4 * shapes)


@triton.jit
def no_counts(const: tl.constexpr) -> Counts:
    zero = tl.cast(0, tl.int32)
    queues: tl.tuple = ()
    for _ in tl.static_range(len(const.tiles)):
        queues += (Queue(zero.to(tl.int64), zero, zero),)
    return Counts(zero, queues)


@triton.jit
def store_counts(at: tl.tensor, counts: Counts, const: tl.constexpr) -> None:
    """Those of this program's slice."""
    words: tl.tuple = (counts.gaps,)
    for shape in tl.static_range(len(const.tiles)):
        steps, tasks, uses_workspace = counts.queues[shape]
        words += ((steps % _WORD).to(tl.int32), (steps // _WORD).to(tl.int32))
        words += (tasks, uses_workspace)
    store_record(at + tl.program_id(0) * counts_size(len(const.tiles)), words)


@triton.jit
def load_counts(at: tl.tensor, const: tl.constexpr) -> Counts:
    """The sums over the slices before this program's."""
    size: tl.constexpr = counts_size(len(const.tiles))
    earlier = tl.arange(0, SLICES)[:, None]
    at += earlier * size + tl.arange(0, size)[None, :]
    words = tl.sum(tl.load(at, mask=earlier < tl.program_id(0), other=0), 0)
    queues: tl.tuple = ()
    for word in tl.static_range(1, 1 + 4 * len(const.tiles), 4):
        steps = pick(words, word).to(tl.int64) + pick(words, word + 1).to(tl.int64) * _WORD
        queues += (Queue(steps, pick(words, word + 2), tl.minimum(pick(words, word + 3), 1)),)
    return Counts(pick(words, 0), queues)
